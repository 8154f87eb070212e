"""An SGLang `CustomLogitProcessor` for the bias controls."""

import functools
import importlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
from torch import Tensor

from tiltlm.adapters.servers import TrackedSequence, create_server_biaser, parse_arguments
from tiltlm_engine.base.errors import TiltError

__all__ = ["SteeringLogitProcessor"]
DRAFT_IDS_KEY = "__uncommitted_output_ids__"  # SGLang's key for tokens that are not yet in `output_ids`
_cached_biaser = functools.cache(create_server_biaser)  # SGLang makes a new processor for each batch


class SteeringLogitProcessor(CustomLogitProcessor):
    """Send `to_str()` as a request's `custom_logit_processor`, and `params(controls)` as its `custom_params`."""

    supports_uncommitted_output_ids = True

    @staticmethod
    def params(controls: Sequence[Mapping[str, Any]], *, chat: bool | None = None) -> dict[str, Any]:
        """Validates the controls, which are JSON objects, and returns them as an SGLang request's `custom_params`."""
        params = {"controls": json.dumps(controls), "chat": chat}
        parse_arguments(params)
        return params

    def __call__(self, logits: Tensor, custom_param_list: list[dict[str, Any] | None] | None = None) -> Tensor:
        """Biases `logits` in place, and aborts any request whose controls are invalid."""
        states, biaser = {}, None
        for row, params in enumerate(custom_param_list or ()):
            if not params or params.get("controls") is None:
                continue
            request = params["__req__"]
            try:
                biaser = _cached_biaser(request.tokenizer)
            except TiltError as error:
                _abort(request, str(error))
                continue
            if not hasattr(request, "tiltlm"):  # stored on the request, so that it is freed with it
                request.tiltlm = TrackedSequence(biaser, params, request.origin_input_ids)
            if request.tiltlm.error is None:
                new_ids = request.output_ids[request.tiltlm.num_output_tokens :]
                states[row] = request.tiltlm.advance(new_ids, params.get(DRAFT_IDS_KEY) or ())
            else:
                _abort(request, request.tiltlm.error)
        return biaser.add_(logits, states) if biaser else logits


def _abort(request: Any, message: str) -> None:
    """Makes SGLang finish the request with status 400. Raising would stop its scheduler."""
    module = importlib.import_module(request.__class__.__module__)  # which module has both classes varies by release
    request.to_finish = module.FINISH_ABORT(f"tiltlm: {message}", 400, "BadRequestError")
