"""The C loops, which do a CPU's commonest work in one call. An install with no compiler lacks them."""

import ctypes
import importlib.util
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _load(name: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"tiltlm_kernels.{name}")
    return ctypes.CDLL(spec.origin) if spec else None


LIBRARY = _load("_native")  # loaded after torch, so that both use one OpenMP
QUANTISED_ALONE = _load("_quantised")  # on macOS, where the other loops would have one thread
LISTENERS: dict[int, Callable[[Any, bytes], None]] = {}  # by thread; told of each call while a tape is recorded


def takes(tensor: Tensor) -> bool:
    return LIBRARY is not None and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def call(name: str, tensors: list[Any], sizes: list[int], *numbers: float) -> None:
    """Fills the function's struct in order. After the sizes: whether the first tensor is 16-bit, and the threads."""
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    whole = [*addresses, *sizes, tensors[0].dtype == torch.bfloat16, torch.get_num_threads()]
    function = getattr(LIBRARY or QUANTISED_ALONE, name)
    function(packed := struct.pack(f"{len(whole)}q{len(numbers)}d", *whole, *numbers))
    if LISTENERS and (listener := LISTENERS.get(threading.get_ident())):
        listener(function, packed)
