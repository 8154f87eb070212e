"""Chooses between an operation's two forms, and launches a Triton kernel."""

import importlib.util
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

BACKENDS = ("triton", "torch")


def backend_name(backend: str | None, device: torch.device) -> str:
    if backend is None:
        return "triton" if device.type == "cuda" and importlib.util.find_spec("triton") else "torch"
    if backend not in BACKENDS:
        raise ValueError(f"backend must be 'triton' or 'torch', not {backend!r}")
    return backend


def load_backend(backend: str | None, device: torch.device, operation: str = "sampling") -> ModuleType:
    """The module with that form of an operation. Triton is imported only if it is chosen."""
    backend = backend_name(backend, device)
    try:
        module = importlib.import_module(f"tiltlm_kernels.{operation}.in_{backend}")
    except ModuleNotFoundError as error:
        raise ValueError(f"backend {backend!r} needs the package {error.name}") from error
    compiled = device.type in ("cuda", "meta")  # on the meta device, launches can be counted
    if backend == "triton" and not compiled and not importlib.import_module("triton").knobs.runtime.interpret:
        raise ValueError(f"backend 'triton' runs on CUDA, or on {device.type} with TRITON_INTERPRET=1 set")
    return module


def launch(kernel: Any, grid: tuple[int, ...], like: Tensor, /, *arguments: Any, **options: Any) -> None:
    """On the device of `like`. Triton itself launches on the current one, wherever the tensors are."""
    with torch.cuda.device(like.device.index if like.is_cuda else -1):
        kernel[grid](*arguments, **{"enable_fp_fusion": True, **options})


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
