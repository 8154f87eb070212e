"""A CPU's counterpart to a CUDA graph. Work is recorded as it runs, and can then be run again on the same memory.

Calls of the C loops that follow one another are replayed in one call, with no Python between them.
"""

import ctypes
import itertools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tiltlm_kernels import native


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Any] = []  # torch's are callable, and the C's are a function and its struct
        self._kept: list[Any] = []  # all that the calls point to

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first recording would import it, which takes seconds

    def record(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        """The work must give the same results however often it is done."""
        try:
            native.LISTENERS[threading.get_ident()] = lambda function, packed: self._steps.append((function, packed))
            with self:
                results = work()
        finally:
            native.LISTENERS.pop(threading.get_ident(), None)
        self._kept.append(self._steps)
        runs = itertools.groupby(self._steps, callable)
        self._steps = [step for is_torch, run in runs for step in (run if is_torch else [_in_one_call(list(run))])]
        return results

    def replay(self) -> None:
        for step in self._steps:
            step()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step = partial(func, *args, **kwargs or {})
        self._kept.append(result := step())
        first = result[0] if isinstance(result, list | tuple) else result
        if not isinstance(first, Tensor):
            raise RuntimeError(f"a tape cannot hold {func}, which reads a tensor")
        if func._schema.is_mutable:
            self._steps.append(step)
        elif "empty" not in func.name() and not _is_view(first, args[0]):
            self._steps.append(lambda: result.copy_(step()))
        return result


def _is_view(result: Tensor, given: Any) -> bool:
    return isinstance(given, Tensor) and result.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()


def _in_one_call(calls: list[Any]) -> Callable[[], object]:
    assert native.LIBRARY
    pointers = (ctypes.c_void_p * (2 * len(calls)))(*(ctypes.cast(x, ctypes.c_void_p) for call in calls for x in call))
    return partial(native.LIBRARY.run_calls, pointers, len(calls))
