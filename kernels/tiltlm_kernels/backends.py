"""Chooses between an operation's two forms."""

import importlib.util
from types import ModuleType

import torch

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
    if backend == "triton" and device.type != "cuda" and not importlib.import_module("triton").knobs.runtime.interpret:
        raise ValueError(f"backend 'triton' runs on CUDA, or on {device.type} with TRITON_INTERPRET=1 set")
    return module


def launching_on(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)
