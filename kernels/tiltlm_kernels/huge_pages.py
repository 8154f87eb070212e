"""Stores weights in Linux's huge pages, from which a CPU streams them about a tenth faster."""

import contextlib
import ctypes
import mmap
import sys
from dataclasses import replace

import torch
from torch import Tensor

from tiltlm_kernels.quantised import QuantisedWeight

ARENA_BYTES, CACHE_LINE = 1 << 26, 64  # the unwritten part of an arena takes no memory


class HugePages:
    """A bump allocator. Most matrices are smaller than one huge page, so they share an arena."""

    def __init__(self) -> None:
        self._free_bytes = torch.empty(0, dtype=torch.uint8)  # the rest of the mmap that copies are carved from

    def copy_quantised(self, weight: QuantisedWeight) -> QuantisedWeight:
        return replace(weight, **{name: self.copy(x) for name, x in weight.tensors.items()})  # type: ignore[arg-type]

    @torch.inference_mode()
    def copy(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous copy in huge pages, or just a contiguous tensor where there are none."""
        if not (tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE")):
            return tensor.contiguous()
        return self.allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def allocate(self, nbytes: int) -> Tensor:
        """Returns uninitialised bytes on the CPU, in huge pages where there are any."""
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(nbytes, dtype=torch.uint8)
        size = nbytes + -nbytes % CACHE_LINE
        if size > len(self._free_bytes):
            memory = mmap.mmap(-1, max(size, ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # Linux may be built without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free_bytes = torch.frombuffer(memory, dtype=torch.uint8)
        allocation, self._free_bytes = self._free_bytes[:nbytes], self._free_bytes[size:]
        return allocation


def release_memory(tensor: Tensor) -> None:
    """Returns the whole memory pages inside a contiguous tensor to Linux. They then read as zeros."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if tensor.is_cpu and size > 0 and sys.platform == "linux":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Returns to Linux the memory that has been freed, but that glibc's allocator still holds."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
