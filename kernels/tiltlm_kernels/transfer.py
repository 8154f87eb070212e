"""Asynchronous copies between host and device. A plain copy would make the host wait for all queued GPU work."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies numbers, an array or a tensor to the device, without synchronising. The result is contiguous."""
    tensor = torch.as_tensor(data, dtype=dtype).contiguous()
    return _pin_for_cuda(tensor, device).to(device, non_blocking=device.type != "cpu")


def upload_into(target: Tensor, data: np.ndarray | Tensor) -> None:
    target.copy_(_pin_for_cuda(torch.as_tensor(data), target.device), non_blocking=True)


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
    """Starts a copy to the host, and returns a function that awaits it. Several go as float64, exact below 2**53."""
    if all(tensor.is_cpu for tensor in tensors):
        arrays = [tensor.numpy().copy() for tensor in tensors]
        return lambda: arrays
    flat = torch.cat([tensor.flatten().double() for tensor in tensors]) if tensors[1:] else tensors[0].flatten()
    parts = flat.to("cpu", non_blocking=True).split([tensor.numel() for tensor in tensors])
    copied = torch.cuda.current_stream(flat.device).record_event() if flat.is_cuda else None

    def wait() -> list[np.ndarray]:
        if copied:
            copied.synchronize()
        return [part.view(source.shape).to(source.dtype).numpy() for part, source in zip(parts, tensors, strict=True)]

    return wait


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return start_download(tensors)()


def _pin_for_cuda(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.contiguous().pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor
