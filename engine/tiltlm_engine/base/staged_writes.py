"""Writes from the host to many small places on a GPU, gathered into one upload and one multi-tensor copy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_kernels.transfer import upload, upload_into

ALIGNMENT = 16  # bytes. Triton compiles a kernel again for a pointer that is less aligned


def byte_offsets(arrays: Sequence[np.ndarray]) -> list[int]:
    """Where each array starts in one aligned buffer, and then that buffer's size."""
    offsets = [0]
    for array in arrays:
        offsets.append(offsets[-1] + array.nbytes + -array.nbytes % ALIGNMENT)
    return offsets


def pack(arrays: Sequence[np.ndarray], offsets: list[int], device: torch.device) -> Tensor:
    """The arrays' bytes in one host buffer, which `device` can copy without making the host wait."""
    packed = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    as_numpy = packed.numpy()
    for array, offset in zip(arrays, offsets, strict=False):
        np.ndarray(array.shape, array.dtype, as_numpy, offset)[...] = array
    return packed


class StagedWrites:
    def __init__(self, is_deferred: bool) -> None:
        """If `is_deferred`, a write takes effect at the next `flush`, and no two before that may overlap."""
        self._is_deferred, self._targets, self._values = is_deferred, list[Tensor](), list[np.ndarray]()

    def write(self, target: Tensor, values: Any) -> None:
        """target[...] = values, for a contiguous target of their shape."""
        if self._is_deferred:
            self._stage(target, torch.tensor(values, dtype=target.dtype))
        else:
            upload_into(target, values)

    def write_rows(self, tensor: Tensor, rows: Sequence[int] | np.ndarray, values: Any) -> None:
        """tensor[rows] = values, for a contiguous tensor. `values` has a row for each, or is one number."""
        order = np.argsort(rows)
        rows, values = np.asarray(rows)[order], np.broadcast_to(values, (len(order), *tensor.shape[1:]))[order]
        if not self._is_deferred:
            tensor[upload(rows, tensor.device)] = upload(values, tensor.device, tensor.dtype)
            return
        ends = [*(np.flatnonzero(np.diff(rows) > 1) + 1).tolist(), len(rows)]  # of each run of adjacent rows
        for start, end in zip([0, *ends], ends, strict=False):
            self.write(tensor[rows[start] : rows[end - 1] + 1], values[start:end])

    def fill(self, target: Tensor, write: Callable[[Tensor], object]) -> None:
        """Has `write` fill the zeroed, contiguous target, or a stand-in for it on the host."""
        if self._is_deferred:
            write(values := torch.zeros(target.shape, dtype=target.dtype))
            self._stage(target, values)
        else:
            write(target.zero_())

    def flush(self) -> None:
        if targets := self._targets:
            offsets, device = byte_offsets(self._values), targets[0].device
            packed = pack(self._values, offsets, device).to(device, non_blocking=True)
            sources = [packed[offset : offset + len(x)] for x, offset in zip(targets, offsets, strict=False)]
            self._targets, self._values = [], []
            torch._foreach_copy_(targets, sources)

    def _stage(self, target: Tensor, values: Tensor) -> None:
        self._targets.append(target.view(-1).view(torch.uint8))  # as bytes, since one launch copies one dtype
        self._values.append(values.numpy())


IMMEDIATE = StagedWrites(is_deferred=False)
