"""The C loops in c/, which do a CPU's commonest work in one call. An install with no compiler lacks them."""

import ctypes
import importlib.util
import struct

import torch
from torch import Tensor

_spec = importlib.util.find_spec("tiltlm_kernels._native")
LIBRARY = ctypes.CDLL(_spec.origin) if _spec else None  # loaded after torch, so that both use one OpenMP


def takes(tensor: Tensor) -> bool:
    return LIBRARY is not None and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def call(name: str, tensors: list[Tensor], sizes: list[int], *numbers: float) -> None:
    """Fills the function's struct in order. The sizes are followed by whether the data is 16-bit, and the threads."""
    whole = [*map(Tensor.data_ptr, tensors), *sizes, tensors[0].dtype == torch.bfloat16, torch.get_num_threads()]
    getattr(LIBRARY, name)(struct.pack(f"{len(whole)}q{len(numbers)}d", *whole, *numbers))
