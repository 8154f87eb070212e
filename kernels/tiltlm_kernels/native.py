"""The C loops, which do a CPU's commonest work in one call. An install with no compiler lacks them."""

import ctypes
import importlib.util
import struct
from typing import Any

import torch
from torch import Tensor

_spec = importlib.util.find_spec("tiltlm_kernels._native")
LIBRARY = ctypes.CDLL(_spec.origin) if _spec else None  # loaded after torch, so that both use one OpenMP


def takes(tensor: Tensor) -> bool:
    return LIBRARY is not None and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def call(name: str, tensors: list[Any], sizes: list[int], *numbers: float) -> None:
    """Fills the function's struct in order. After the sizes: whether the first tensor is 16-bit, and the threads."""
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    whole = [*addresses, *sizes, tensors[0].dtype == torch.bfloat16, torch.get_num_threads()]
    getattr(LIBRARY, name)(struct.pack(f"{len(whole)}q{len(numbers)}d", *whole, *numbers))
