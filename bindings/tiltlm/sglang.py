"""The bias controls inside SGLang, as a `CustomLogitProcessor`."""

import functools
import importlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
from torch import Tensor

from tiltlm.hosts.remote import Followed, operators_bias, read_arguments
from tiltlm_engine.base.errors import TiltError

__all__ = ["SteeringLogitProcessor"]
DRAFTS = "__uncommitted_output_ids__"  # SGLang's key for tokens that the request's own list does not have yet
_bias = functools.cache(operators_bias)  # SGLang makes a new processor for each batch


class SteeringLogitProcessor(CustomLogitProcessor):
    """Send `to_str()` as a request's `custom_logit_processor`, and `params(controls)` as its `custom_params`."""

    supports_uncommitted_output_ids = True

    @staticmethod
    def params(controls: Sequence[Mapping[str, Any]], *, chat: bool | None = None) -> dict[str, Any]:
        """Checks the controls, which are JSON objects, and flattens them."""
        flat = {"controls": json.dumps(controls), "chat": chat}
        read_arguments(flat)
        return flat

    def __call__(self, logits: Tensor, custom_param_list: list[dict[str, Any] | None] | None = None) -> Tensor:
        states, bias = {}, None
        for row, params in enumerate(custom_param_list or ()):
            if not params or params.get("controls") is None:
                continue
            request = params["__req__"]
            try:
                bias = _bias(request.tokenizer)
            except TiltError as error:
                _abort(request, str(error))
                continue
            if not hasattr(request, "tiltlm"):  # there, it lives just as long as the request
                request.tiltlm = Followed(bias, params, request.origin_input_ids)
            if request.tiltlm.error is None:
                states[row] = request.tiltlm.after(request.output_ids[request.tiltlm.seen :], params.get(DRAFTS) or ())
            else:
                _abort(request, request.tiltlm.error)
        return bias.add_(logits, states) if bias else logits


def _abort(request: Any, message: str) -> None:
    """Raising would stop the scheduler."""
    reasons = importlib.import_module(request.__class__.__module__)  # releases differ in where they keep both
    request.to_finish = reasons.FINISH_ABORT(f"tiltlm: {message}", 400, "BadRequestError")
