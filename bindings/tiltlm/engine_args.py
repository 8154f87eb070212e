"""`EngineArgs`: the engine's options. It imports no torch, so that the CLI can derive its flags from it quickly."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tiltlm_engine.base.fields import Flag, Integer, Params, param

DEFAULT_MAX_BATCH = {"cpu": 64, "cuda": 256}


@dataclass(frozen=True, kw_only=True)
class EngineArgs(Params):
    device: Annotated[Any, param("`cpu`, `cuda` or `cuda:N`. Left out: CUDA if there is one")] = None
    dtype: Annotated[Any, param("`float32`, `bfloat16` or `float16`. Left out: the fastest that is native")] = None
    weights: Annotated[Literal["int8", "int4"] | None, param("Quantise the weights while loading")] = None
    backend: Annotated[Literal["triton", "torch"] | None, param("Which kernels run. Left out: Triton on CUDA")] = None
    max_batch: Annotated[
        Integer | None, param("The most samples decoded together. Left out: 64, or 256 on CUDA", ge=1)
    ] = None
    cache_memory: Annotated[Any, param("The KV cache's budget, in bytes or as text such as `2GiB`")] = None
    prefix_cache: Annotated[Flag, param("Keep finished requests' pages for prompts that begin alike")] = True
    cuda_graphs: Annotated[Flag, param("On CUDA with Triton, replay steps as graphs")] = True
    warm_up: Annotated[Flag, param("On CUDA with Triton, compile and capture before the first request")] = True
    allow_paths: Annotated[Flag, param("Let requests name files, and not only registered assets")] = True
