"""Turns transformers' `generate` inside out, so that the engine can take it one token at a time."""

import math
import threading
import weakref
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.threads import release_team

# The request decides these. An encoder-decoder's other settings, such as its forced tokens, still hold.
# fmt: off
NEUTRAL_SETTINGS = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "temperature": 1.0, "top_k": 50, "top_p": 1.0,
    "repetition_penalty": 1.0, "min_length": 0, "min_new_tokens": None, "max_length": None, "max_time": None,
    "eos_token_id": None, "forced_eos_token_id": None, "stop_strings": None, "penalty_alpha": None,
    "prompt_lookup_num_tokens": None, "length_penalty": None, "early_stopping": None, "use_cache": True,
}
# fmt: on
Move = tuple[list[int], list[int]]  # each row's next token, and the row whose past it continues


class _Closed(Exception):
    pass


class StepwiseGenerate:
    """`generate` runs on a thread of its own, and waits inside a logits processor. The two never work at once."""

    def __init__(self, model: Any, inputs: dict[str, Any], steps: int) -> None:
        self._logits: SimpleQueue[Tensor | Exception] = SimpleQueue()
        self._tokens: SimpleQueue[Move | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_generate, args=(model, inputs, steps, self._logits, self._tokens), daemon=True
        )
        self._finalizer = weakref.finalize(self, _stop, self._thread, self._tokens)

    def close(self) -> None:
        """Safe to call again, if an interrupt has cut it short."""
        _stop(self._thread, self._tokens)
        self._finalizer.detach()

    def step(self, move: Move | None) -> Tensor:
        """The logits [B, V] after each row's token; the first call has none."""
        release_team()
        if move is None:
            self._thread.start()
        else:
            self._tokens.put(move)
        result = self._logits.get()
        if isinstance(result, Exception):
            raise result
        return result


def _stop(thread: threading.Thread, tokens: SimpleQueue[Move | None]) -> None:
    tokens.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()


def _generate(model: Any, inputs: dict[str, Any], steps: int, logits: SimpleQueue, tokens: SimpleQueue) -> None:
    from transformers import GenerationMixin

    caches: list[Any] = []

    def note_cache(_module: Any, _inputs: Any, output: Any) -> None:
        caches[:] = [value for value in output.values() if hasattr(value, "reorder_cache")]

    def hand_over(ids: Tensor, scores: Tensor) -> Tensor:
        logits.put(scores)
        if (move := tokens.get()) is None:
            raise _Closed
        drawn, parents = torch.tensor(move, device=scores.device)
        if move[1] != list(range(len(ids))):
            ids.copy_(ids[parents])  # `generate`'s own, which the checkpoint's rules read
            _reorder(caches, parents)
        return torch.full_like(scores, -math.inf).scatter_(1, drawn[:, None], 0)

    try:
        inner = next(x for x in model.modules() if isinstance(x, GenerationMixin))  # inside any wrapper, as peft's
        with torch.inference_mode(), inner.register_forward_hook(note_cache):
            model.generate(**inputs, max_new_tokens=steps, logits_processor=[hand_over])
        logits.put(RuntimeError("generate ended before its rows did"))
    except _Closed:
        pass
    except Exception as error:
        logits.put(error)


def _reorder(caches: list[Any], parents: Tensor) -> None:
    if not caches:
        raise RuntimeError("this model's cache cannot be reordered, which num_beams needs")
    for cache in caches:  # a search's beams all attend to one source, so that larger half can stay
        getattr(cache, "self_attention_cache", cache).reorder_cache(parents)
