"""Between host and device. A plain copy in either direction makes the host wait for all that the GPU has queued."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Numbers, an array or a tensor, on the device, without waiting for it."""
    tensor = torch.as_tensor(data, dtype=dtype)
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Each tensor as an array, with one wait for them all. Integers must be below 2**53."""
    if all(tensor.is_cpu for tensor in tensors):
        return [tensor.numpy() for tensor in tensors]
    packed = torch.cat([tensor.flatten().double() for tensor in tensors]).cpu()
    parts = packed.split([tensor.numel() for tensor in tensors])
    return [part.view(like.shape).to(like.dtype).numpy() for part, like in zip(parts, tensors, strict=True)]
