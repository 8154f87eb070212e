"""Runs transformers' `generate` on a thread that pauses at each token, so that the engine can drive it step by step."""

import math
import threading
import weakref
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.native import release_omp_threads

# The request decides these. An encoder-decoder's other settings, such as its forced tokens, still hold.
# fmt: off
NEUTRAL_SETTINGS = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "temperature": 1.0, "top_k": 50, "top_p": 1.0,
    "repetition_penalty": 1.0, "min_length": 0, "min_new_tokens": None, "max_length": None, "max_time": None,
    "eos_token_id": None, "forced_eos_token_id": None, "stop_strings": None, "penalty_alpha": None,
    "prompt_lookup_num_tokens": None, "length_penalty": None, "early_stopping": None, "use_cache": True,
}
# fmt: on
StepInput = tuple[list[int], list[int]]  # each row's next token, and the row whose KV cache it continues


class _Closed(Exception):
    pass


class StepwiseGenerate:
    """`generate` waits inside a logits processor between steps, so its thread and the caller never run at once."""

    def __init__(self, model: Any, inputs: dict[str, Any], steps: int) -> None:
        self._logits: SimpleQueue[Tensor | Exception] = SimpleQueue()
        self._tokens: SimpleQueue[StepInput | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_generate, args=(model, inputs, steps, self._logits, self._tokens), daemon=True
        )
        self._finalizer = weakref.finalize(self, _stop, self._thread, self._tokens)

    def close(self) -> None:
        """Stops the thread. Safe to call again, if an interrupt has cut it short."""
        _stop(self._thread, self._tokens)
        self._finalizer.detach()

    def step(self, step_input: StepInput | None) -> Tensor:
        """Feeds each row's token, and returns the next logits [B, V]. The first call takes None, and prefills."""
        release_omp_threads()
        if step_input is None:
            self._thread.start()
        else:
            self._tokens.put(step_input)
        result = self._logits.get()
        if isinstance(result, Exception):
            raise result
        return result


def _stop(thread: threading.Thread, tokens: SimpleQueue[StepInput | None]) -> None:
    tokens.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join()


def _generate(model: Any, inputs: dict[str, Any], steps: int, logits: SimpleQueue, tokens: SimpleQueue) -> None:
    """The thread's body: puts each step's logits or an error on `logits`, and takes the chosen tokens from `tokens`."""
    from transformers import GenerationMixin

    caches: list[Any] = []

    def capture_cache(_module: Any, _inputs: Any, output: Any) -> None:
        caches[:] = [value for value in output.values() if hasattr(value, "reorder_cache")]

    def exchange_logits(ids: Tensor, scores: Tensor) -> Tensor:
        """Sends the logits, waits for the engine's tokens, and returns scores that force `generate` to pick those."""
        logits.put(scores)
        if (step_input := tokens.get()) is None:
            raise _Closed
        token_ids, parents = torch.tensor(step_input, device=scores.device)
        if step_input[1] != list(range(len(ids))):
            ids.copy_(ids[parents])  # in place, since the checkpoint's logits processors read them
            if not caches:
                raise RuntimeError("this model's cache cannot be reordered, which num_beams needs")
            for cache in caches:  # the beams share one encoder input, so the larger cross-attention cache can stay
                getattr(cache, "self_attention_cache", cache).reorder_cache(parents)
        return torch.full_like(scores, -math.inf).scatter_(1, token_ids[:, None], 0)

    try:
        inner = next(x for x in model.modules() if isinstance(x, GenerationMixin))  # inside any wrapper, as peft's
        with torch.inference_mode(), inner.register_forward_hook(capture_cache):
            model.generate(**inputs, max_new_tokens=steps, logits_processor=[exchange_logits])
        logits.put(RuntimeError("generate ended before its rows did"))
    except _Closed:
        pass
    except Exception as error:
        logits.put(error)
