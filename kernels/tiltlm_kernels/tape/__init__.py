"""`Tape`, a CPU's counterpart to a CUDA graph: it records operations as they run, and replays them on the same memory.

Consecutive calls of C kernels are replayed in one call, with no Python between them. As in a CUDA graph, a
tensor that is freed while the tape records leaves its memory to later ones, and the tapes of a pool share memory.
"""

import ctypes
import itertools
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tiltlm_kernels import native
from tiltlm_kernels.backends import next_power_of_2

MemoryPool = defaultdict[int, list[Tensor]]  # blocks of bytes, by their size


class NotReplayable(RuntimeError):
    """The function ran to its end, but did something that a tape cannot repeat."""


class Tape(TorchDispatchMode):
    def __init__(self, pool: MemoryPool | None = None) -> None:
        super().__init__()
        self._pool = MemoryPool(list) if pool is None else pool
        self._leases: dict[int, tuple[Tensor, Callable[[], object]]] = {}  # by address: a block, and its user, weakly
        self._steps: list[Any] = []  # to replay: a callable for a torch operation, or a C kernel and its struct
        self._keep_alive: dict[int, Any] = {}  # by address: the memory outside the pool that the steps point to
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
        self._keep_alive[id(self._steps)] = self._steps  # which has the C kernels' structs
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
        result = func(*args, **kwargs or {})
        first = result[0] if isinstance(result, list | tuple) else result
        if not isinstance(first, Tensor):
            self._host_read = func
        elif func._schema.is_mutable:
            self._steps.append(self._bind(func, args, kwargs))
        elif "empty" in func.name():
            return self._allocate(result)
        elif _is_view(first, args[0]):
            self._retain(first)
        else:
            result = self._allocate(result).copy_(result)
            if func is torch.ops.aten.index_select.default and _gathers_rows(*args):
                self._record_gather(self._retain(args[0]), self._retain(args[2]), result)
            else:
                out, step = self._retain(result), self._bind(func, args, kwargs)
                self._steps.append(lambda: out.copy_(step()))
        return result

    def _allocate(self, like: Tensor) -> Tensor:
        """Returns an uninitialised tensor in a block of the pool that no live tensor of this recording has."""
        if not (like.nbytes and like.is_contiguous()):
            return self._retain(like)
        blocks, leases = self._pool[size := next_power_of_2(like.nbytes)], self._leases
        block = next((x for x in blocks if x.data_ptr() not in leases or leases[x.data_ptr()][1]() is None), None)
        if block is None:
            blocks.append(block := like.new_empty(size, dtype=torch.uint8))
        array = block.numpy()[: like.nbytes]  # which lives as long as the tensor or any view of it
        leases[block.data_ptr()] = block, weakref.ref(array)
        return torch.from_numpy(array).view(like.dtype).view(like.shape)

    def _retain(self, x: Tensor) -> Tensor:
        """Keeps x's memory for the replays. Returns an alias of x that does not stop the pool from reusing it."""
        if x.is_mkldnn:  # a packed weight, which has no storage
            return x
        if lease := self._leases.get((storage := x.untyped_storage()).data_ptr()):
            return lease[0].view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
        self._keep_alive[storage.data_ptr()] = storage
        return x

    def _bind(self, func: Any, args: Any, kwargs: Any) -> Callable[[], Tensor]:
        args, kwargs = tree_map_only(Tensor, self._retain, (args, kwargs or {}))
        return partial(func, *args, **kwargs)

    def _record_gather(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        """With caches that the weights have just flushed, torch's dispatch would take far longer than the copy."""
        addresses = out.data_ptr(), source.data_ptr(), indices.data_ptr(), ctypes.addressof(self._is_out_of_range)
        sizes = len(indices), len(source), source.stride(0) * source.itemsize, source[0].nbytes
        self._steps.append((native.LIBRARY and native.LIBRARY.gather_rows, struct.pack("8q", *addresses, *sizes)))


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
