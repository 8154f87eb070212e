"""Chooses an operation's backend, launches Triton kernels, and has the index arithmetic that lays out a launch."""

import functools
import importlib.util
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

BACKENDS = ("triton", "torch")


class GpuLimits(NamedTuple):
    capability: int  # 90 for sm_90
    shared_memory: int  # bytes, for one program


@functools.cache
def gpu_limits(device: torch.device) -> GpuLimits:
    """Describes a tensor's GPU. Triton's interpreter, and the meta device, get the smallest card from sm_80 on."""
    if device.type != "cuda":
        return GpuLimits(86, 99 << 10)
    card = torch.cuda.get_device_properties(device)
    return GpuLimits(10 * card.major + card.minor, getattr(card, "shared_memory_per_block_optin", 64 << 10))


def backend_name(backend: str | None, device: torch.device) -> str:
    """Validates the name. The default is Triton on CUDA, if it is installed, and otherwise torch."""
    if backend is None:
        return "triton" if device.type == "cuda" and importlib.util.find_spec("triton") else "torch"
    if backend not in BACKENDS:
        raise ValueError(f"backend must be 'triton' or 'torch', not {backend!r}")
    return backend


def load_backend(backend: str | None, device: torch.device, operation: str = "sampling") -> ModuleType:
    """Returns the module that implements `operation` on that backend. Triton is imported only if it is chosen."""
    backend = backend_name(backend, device)
    try:
        module = importlib.import_module(f"tiltlm_kernels.{operation}.in_{backend}")
    except ModuleNotFoundError as error:
        raise ValueError(f"backend {backend!r} needs the package {error.name}") from error
    compiled = device.type in ("cuda", "meta")  # tests use the meta device as a fake GPU
    if backend == "triton" and not compiled and not importlib.import_module("triton").knobs.runtime.interpret:
        raise ValueError(f"backend 'triton' runs on CUDA, or on {device.type} with TRITON_INTERPRET=1 set")
    return module


def launch(kernel: Any, grid: tuple[int, ...], on_device: Tensor, /, *arguments: Any, **options: Any) -> None:
    """Launches on the device of `on_device`. Triton itself would use the current one, wherever the tensors are."""
    with torch.cuda.device(on_device.device.index if on_device.is_cuda else -1):
        kernel[grid](*arguments, **{"enable_fp_fusion": True, **options})


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def flatten_ranges(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows of these lengths laid end to end: each item's row, and its offset in that row."""
    rows = np.arange(len(lengths)).repeat(lengths)
    return rows, np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
