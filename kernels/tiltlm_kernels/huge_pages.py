"""Keeps weights in Linux's huge pages, from which a CPU streams them about a tenth faster."""

import contextlib
import ctypes
import dataclasses
import mmap
import sys

import torch
from torch import Tensor

from tiltlm_kernels.quantised import Quantised

STRETCH, LINE = 1 << 26, 64  # bytes. What is never written of a stretch takes no memory


class HugePages:
    """Most matrices are smaller than one such page, so they are packed side by side."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, weight: Quantised) -> Quantised:
        offsets = None if weight.offsets is None else self.copy(weight.offsets)
        return dataclasses.replace(
            weight, values=self.copy(weight.values), scales=self.copy(weight.scales), offsets=offsets
        )

    @torch.inference_mode()
    def copy(self, tensor: Tensor) -> Tensor:
        """It is contiguous."""
        if not (tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE")):
            return tensor.contiguous()
        size = tensor.nbytes + -tensor.nbytes % LINE
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, STRETCH), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel that has none
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        own, self._free = self._free[: tensor.nbytes], self._free[size:]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def release_memory(tensor: Tensor) -> None:
    """Give Linux back the whole memory pages inside a contiguous tensor. They then read as zeros."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if tensor.is_cpu and size > 0 and sys.platform == "linux":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
