"""`Tape`, a CPU's counterpart to a CUDA graph: it records operations as they run, and replays them on the same memory.

Consecutive calls of C kernels are replayed in one call, with no Python between them.
"""

import ctypes
import itertools
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tiltlm_kernels import native


class NotReplayable(RuntimeError):
    """The function ran to its end, but did something that a tape cannot repeat."""


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Any] = []  # to replay: a callable for a torch operation, or a C kernel and its struct
        self._keep_alive: list[Any] = []  # the memory that the steps point to
        self._host_read: Any = None  # an operation that gave Python a tensor's value
        self._is_out_of_range = ctypes.c_int64()  # set by a gather in C

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first recording would import dynamo, which takes seconds

    def record(self, function: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Runs `function` once, and records its operations."""
        try:
            native.TAPE_RECORDERS[threading.get_ident()] = lambda kernel, args: self._steps.append((kernel, args))
            with self:
                results = function()
        finally:
            native.TAPE_RECORDERS.pop(threading.get_ident(), None)
        if self._host_read:
            raise NotReplayable(f"a tape cannot hold {self._host_read}, which reads a tensor")
        self._keep_alive.append(self._steps)
        runs = itertools.groupby(self._steps, callable)
        self._steps = [step for is_torch, run in runs for step in (run if is_torch else [_fuse_c_calls(list(run))])]
        return results

    def replay(self) -> None:
        for step in self._steps:
            step()
        if self._is_out_of_range:
            self._is_out_of_range.value = 0
            raise IndexError("index out of range in index_select")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs a torch operation and records a step that repeats it, unless it only allocates or makes a view."""
        step = partial(func, *args, **kwargs or {})
        self._keep_alive.append(result := step())
        first = result[0] if isinstance(result, list | tuple) else result
        if not isinstance(first, Tensor):
            self._host_read = func
        elif func._schema.is_mutable:
            self._steps.append(step)
        elif func is torch.ops.aten.index_select.default and _gathers_rows(*args):
            # With caches that the weights have just flushed, torch's dispatch takes far longer than the copy.
            source, _, indices = args
            self._keep_alive.append(args)
            addresses = (
                result.data_ptr(),
                source.data_ptr(),
                indices.data_ptr(),
                ctypes.addressof(self._is_out_of_range),
            )
            sizes = len(indices), len(source), source.stride(0) * source.itemsize, source[0].nbytes
            self._steps.append((native.LIBRARY and native.LIBRARY.gather_rows, struct.pack("8q", *addresses, *sizes)))
        elif "empty" not in func.name() and not _is_view(first, args[0]):
            self._steps.append(lambda: result.copy_(step()))
        return result


def _gathers_rows(source: Tensor, dim: int, indices: Tensor) -> bool:
    """Whether this `index_select` copies contiguous rows, which C can do."""
    has_rows = dim == 0 and source.ndim > 0 and len(source) > 0 and source[0].is_contiguous()
    return bool(native.LIBRARY) and has_rows and indices.dtype == torch.int64 and indices.stride() == (1,)


def _is_view(result: Tensor, source: Any) -> bool:
    return isinstance(source, Tensor) and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _fuse_c_calls(calls: list[Any]) -> Callable[[], object]:
    """Returns one callable that runs these (C function, argument struct) pairs in order, with no Python between."""
    assert native.LIBRARY
    pointers = (ctypes.c_void_p * (2 * len(calls)))(*(ctypes.cast(x, ctypes.c_void_p) for call in calls for x in call))
    return partial(native.LIBRARY.run_calls, pointers, len(calls))
