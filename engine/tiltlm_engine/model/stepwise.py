"""Turns transformers' `generate` inside out, so that the engine's loop can take it one token at a time."""

import math
import threading
import weakref
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.threads import release_team

# The request decides these. The checkpoint's other settings, such as its suppressed tokens, still hold.
# fmt: off
NEUTRAL_SETTINGS = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "temperature": 1.0, "top_k": 50, "top_p": 1.0,
    "repetition_penalty": 1.0, "min_length": 0, "min_new_tokens": None, "max_length": None, "max_time": None,
    "eos_token_id": None, "forced_eos_token_id": None, "stop_strings": None, "penalty_alpha": None,
    "prompt_lookup_num_tokens": None, "use_cache": True,
}
# fmt: on


class _Closed(Exception):
    pass


class StepwiseGenerate:
    """`generate` runs on a thread of its own, and waits inside a logits processor. The two never work at once."""

    def __init__(self, model: Any, ids: Tensor, mask: Tensor, steps: int) -> None:
        self._logits: SimpleQueue[Tensor | Exception] = SimpleQueue()
        self._tokens: SimpleQueue[list[int] | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_generate, args=(model, ids, mask, steps, self._logits, self._tokens), daemon=True
        )
        self.close = weakref.finalize(self, _stop, self._thread, self._tokens)

    def step(self, tokens: list[int] | None) -> Tensor:
        """The logits [B, V] after each row's token; the first call has none."""
        release_team()
        if tokens is None:
            self._thread.start()
        else:
            self._tokens.put(tokens)
        result = self._logits.get()
        if isinstance(result, Exception):
            raise result
        return result


def _stop(thread: threading.Thread, tokens: SimpleQueue[list[int] | None]) -> None:
    tokens.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()


def _generate(model: Any, ids: Tensor, mask: Tensor, steps: int, logits: SimpleQueue, tokens: SimpleQueue) -> None:
    def hand_over(_: Tensor, scores: Tensor) -> Tensor:
        logits.put(scores)
        drawn = tokens.get()
        if drawn is None:
            raise _Closed
        return torch.full_like(scores, -math.inf).scatter_(1, torch.tensor(drawn, device=scores.device)[:, None], 0)

    try:
        model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=steps, logits_processor=[hand_over])
        logits.put(RuntimeError("generate ended before its rows did"))
    except _Closed:
        pass
    except Exception as error:
        logits.put(error)
