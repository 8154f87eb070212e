"""`EngineArgs` and `ServerLimits`. The CLI derives flags from them, so this imports neither torch nor FastAPI."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tiltlm_engine.base.fields import Flag, Index, Integer, Number, Params, param
from tiltlm_engine.base.files import MAX_LINE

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
    kv_cache_dtype: Annotated[
        Literal["float32", "bfloat16", "int8"] | None,
        param("Of K and V on a CPU. Left out: bfloat16 beside quantised weights, and otherwise `dtype`"),
    ] = None
    prefix_cache: Annotated[Flag, param("Keep finished requests' KV blocks for prompts that begin alike")] = True
    speculate: Annotated[Flag, param("Draft tokens from the text so far, and verify them in one pass")] = True
    cuda_graphs: Annotated[Flag, param("On CUDA with Triton, replay steps as graphs")] = True
    warm_up: Annotated[Flag, param("On CUDA with Triton, compile and capture before the first request")] = True
    allow_paths: Annotated[Flag, param("Let requests name files, and not only registered assets")] = True


@dataclass(frozen=True, kw_only=True)
class ServerLimits(Params):
    max_queue: Annotated[Index, param("Samples that may wait beyond a full batch. More get 429")] = 1024
    max_body: Annotated[Integer, param("Bytes in a body. More get 413", ge=1, le=MAX_LINE)] = MAX_LINE
    max_reply: Annotated[Integer, param("Bytes that a reply may come to, by an estimate", ge=1)] = 1 << 25
    max_work: Annotated[Integer | None, param("Token passes that one request may need. Left out: any", ge=1)] = None
    timeout: Annotated[Number, param("Seconds for a request, its wait included", gt=0, le=1e9)] = 600.0
    stall_timeout: Annotated[Number, param("Seconds for which a reader may take nothing", gt=0, le=1e9)] = 30.0
