"""Loads and calls the C kernels for CPUs, and controls their OpenMP threads. An install may lack them."""

import ctypes
import importlib.util
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _load_library(name: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"tiltlm_kernels.{name}")
    return ctypes.CDLL(spec.origin) if spec else None


OPENMP = ctypes.CDLL(None) if sys.platform == "linux" else None  # the process's symbols, with torch's OpenMP runtime
LIBRARY = _load_library("_native") if hasattr(OPENMP, "GOMP_parallel") else None
QUANTISED_LIBRARY = _load_library("_quantised")  # on macOS, where the other kernels would have one thread
TAPE_RECORDERS: dict[int, Callable[[Any, bytes], None]] = {}  # by thread id; each receives the calls for a `Tape`
OMP_PAUSE_SOFT = 1


def supports(tensor: Tensor) -> bool:
    return LIBRARY is not None and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def call(name: str, tensors: list[Any], sizes: list[int], *floats: float) -> None:
    """Calls a C kernel on a struct: the addresses, `sizes`, whether `tensors[0]` is bfloat16, threads, `floats`."""
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    integers = [*addresses, *sizes, tensors[0].dtype == torch.bfloat16, torch.get_num_threads()]
    function = getattr(LIBRARY or QUANTISED_LIBRARY, name)  # macOS builds only the quantised kernels
    function(packed := struct.pack(f"{len(integers)}q{len(floats)}d", *integers, *floats))
    if TAPE_RECORDERS and (record := TAPE_RECORDERS.get(threading.get_ident())):
        record(function, packed)


def release_omp_threads() -> None:
    """Ends this thread's OpenMP team. Its next parallel operation starts another.

    Each calling thread gets a team. Once their threads outnumber the cores, they sleep between operations instead of
    spinning, which slows decoding by a seventh. So only the decode thread should keep one.
    """
    if pause := getattr(OPENMP, "omp_pause_resource_all", None):
        pause(OMP_PAUSE_SOFT)


def disable_omp_threads() -> None:
    """Makes torch single-threaded in the calling thread only, unlike `torch.set_num_threads`."""
    torch.get_num_threads()  # triggers torch's lazy per-thread setup now, which would later undo the 1
    if set_num_threads := getattr(OPENMP, "omp_set_num_threads", None):
        set_num_threads(1)
