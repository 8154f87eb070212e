"""The engine's resolved options, and the choice of device and precision."""

import re
from dataclasses import dataclass

import torch

from tiltlm_engine.base.errors import TiltError
from tiltlm_kernels.matmul import cpu_has_bfloat16

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
KV_CACHE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
CPU_CACHE_MEMORY = 4 << 30
GPU_CACHE_SHARE = 0.5  # of the free memory, on the general path, whose cache is copied as it grows


@dataclass(frozen=True)
class EngineConfig:
    device: torch.device
    dtype: torch.dtype
    backend: str
    max_batch: int
    cache_memory: int | None
    allow_paths: bool
    cuda_graphs: bool
    prefix_cache: bool = True
    weights: str | None = None
    speculate: bool = True
    kv_cache_dtype: torch.dtype | None = None


def choose_device(device: str | torch.device | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise TiltError(f"device must be cpu, cuda or cuda:N, not {device!r}")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise TiltError(f"device {chosen} is not available: torch sees {torch.cuda.device_count()} CUDA devices")
    return chosen


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is None and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if dtype is None:
        return torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise TiltError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return DTYPES[name]


def cache_budget(config: EngineConfig) -> int:
    """The KV cache's size in bytes, where no peak is measured. On a GPU, call it after loading the weights."""
    if config.cache_memory or config.device.type != "cuda":
        return config.cache_memory or CPU_CACHE_MEMORY
    return int(torch.cuda.mem_get_info(config.device)[0] * GPU_CACHE_SHARE)


def parse_memory(size: int | float | str) -> int:
    """Bytes, from a number or from text such as "512MB" or "2 GiB"."""
    parts = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not parts or not float(parts[1]):
        raise TiltError(f"cache_memory must be a number of bytes or a size such as '2GiB', not {size!r}")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " "))
