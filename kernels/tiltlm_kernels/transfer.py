"""Between host and device. A plain copy in either direction makes the host wait for all that the GPU has queued."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Numbers, an array or a tensor, on the device, without waiting for it."""
    return _pinned(torch.as_tensor(data, dtype=dtype), device).to(device, non_blocking=device.type != "cpu")


def upload_into(target: Tensor, data: np.ndarray | Tensor) -> None:
    target.copy_(_pinned(torch.as_tensor(data), target.device), non_blocking=True)


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Gives the wait for the tensors as they are now, and not for any later work. Integers must be below 2**53."""
    if all(tensor.is_cpu for tensor in tensors):
        arrays = [tensor.numpy().copy() for tensor in tensors]
        return lambda: arrays
    packed = torch.cat([tensor.flatten().double() for tensor in tensors]) if tensors[1:] else tensors[0].flatten()
    parts = packed.to("cpu", non_blocking=True).split([tensor.numel() for tensor in tensors])
    copied = torch.cuda.current_stream(packed.device).record_event() if packed.is_cuda else None

    def wait() -> list[np.ndarray]:
        if copied:
            copied.synchronize()
        return [part.view(like.shape).to(like.dtype).numpy() for part, like in zip(parts, tensors, strict=True)]

    return wait


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return start_download(tensors)()


def _pinned(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.contiguous().pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor
