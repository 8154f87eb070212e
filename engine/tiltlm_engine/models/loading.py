"""Loads checkpoints, and chooses the device, the precision and the way to run a model."""

import copy
import itertools
import os
import re
from dataclasses import dataclass
from typing import Any

import torch

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.controls.pplm.caches import pplm_copies
from tiltlm_engine.kv_cache.pages import pages_for
from tiltlm_engine.models.families import build_decoder, fits_fast_path
from tiltlm_engine.models.output_head import OutputHead
from tiltlm_engine.models.packing import pack_products
from tiltlm_engine.runners.base import Runner
from tiltlm_engine.runners.fast import FastPath
from tiltlm_engine.runners.general import GeneralPath
from tiltlm_engine.runners.graphs import Graphs, cuda_recorder
from tiltlm_kernels.backends import backend_name
from tiltlm_kernels.matmul import cpu_has_bfloat16

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CPU_CACHE_MEMORY = 4 << 30
GPU_CACHE_SHARE = 0.5  # of the memory that is free once the weights are in; PPLM's copies take theirs from the rest
UNLIMITED_POSITIONS = 1 << 20
ENCODER_POSITIONS = 4096  # for one such as T5's, which has no limit but memory that grows with the square


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    backend: str | None
    max_batch: int
    cache_memory: int | None
    allow_paths: bool
    cuda_graphs: bool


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


def parse_memory(size: int | float | str) -> int:
    """Bytes, from a number or from text such as "512MB" or "2 GiB"."""
    parts = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not parts or not float(parts[1]):
        raise TiltError(f"cache_memory must be a number of bytes or a size such as '2GiB', not {size!r}")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index(parts[2] or " "))


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    from transformers import AutoTokenizer

    tokenizer = from_pretrained(AutoTokenizer, name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no tokenizer
        raise TiltError(f"cannot load {name}: it has no tokenizer files")
    return tokenizer


def load_model(name: str | os.PathLike[str], dtype: torch.dtype, causal_only: bool = True) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    config = from_pretrained(AutoConfig, name)
    if causal_only:
        check_causal(config)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = from_pretrained(kind, name, dtype=dtype)
    # The fast path packs the matrices anew. These it keeps, and they would hold the whole file mapped in memory.
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 1 or isinstance(module, torch.nn.Embedding):
                parameter.data = parameter.data.clone()
    return model


def check_causal(config: Any) -> None:
    if config.is_encoder_decoder:
        name = config.name_or_path or config.model_type
        raise TiltError(f"{name} is an encoder-decoder model, and this needs a causal one")


def model_positions(model: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions and positions > 0:
        return positions
    return ENCODER_POSITIONS if model.config.is_encoder_decoder else UNLIMITED_POSITIONS


def build_runner(model: Any, vocab: int, settings: Settings) -> Runner:
    """The model itself is only read."""
    positions, device, dtype, memory = model_positions(model), settings.device, settings.dtype, settings.cache_memory
    if not fits_fast_path(model):
        own = _own_copy(model, device, dtype)
        if own.config.is_encoder_decoder and device.type == "cpu":
            _speed_decoder(own)
        return GeneralPath(own, vocab, positions, memory or _default_memory(device))

    def place(parameter: torch.Tensor) -> torch.Tensor:
        return parameter.detach().to(device, dtype)

    decoder = build_decoder(model, place)
    weight = decoder.embedding if decoder.tied else place(model.get_output_embeddings().weight)
    head = OutputHead(weight, vocab, kept=decoder.tied)
    most_pages = settings.max_batch * (pplm_copies(dtype) * pages_for(positions) + 1)
    backend = backend_name(settings.backend, device)
    graphs = Graphs(
        cuda_recorder(device) if settings.cuda_graphs and (device.type, backend) == ("cuda", "triton") else None
    )
    return FastPath(decoder, head, memory or _default_memory(device), most_pages, graphs, backend)


def from_pretrained(auto: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    try:
        return auto.from_pretrained(os.fspath(name), trust_remote_code=False, **options)
    except Exception as error:  # the hub, the file system and each format raise their own kinds
        raise TiltError(f"cannot load {name}: {str(error).strip().partition(chr(10))[0]}") from error


def _default_memory(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0] * GPU_CACHE_SHARE) if device.type == "cuda" else CPU_CACHE_MEMORY


def _speed_decoder(own: Any) -> None:
    """More than twice as fast for BART in bfloat16, where torch's fused attention is slow for a single query."""
    pack_products(own.get_decoder())
    pack_products(own.get_output_embeddings())
    if own.dtype != torch.float32:
        own.set_attn_implementation("eager")


def _own_copy(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """New modules, in eval mode, around the same weights wherever those need no move."""
    weights = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    if model.dtype != dtype or model.device != torch.empty(0, device=device).device:
        for key, tensor in weights.items():
            if isinstance(tensor, torch.nn.Parameter):
                cast = dtype if model.dtype != dtype and tensor.is_floating_point() else tensor.dtype
                weights[key] = torch.nn.Parameter(tensor.detach().to(device, cast), requires_grad=False)
            else:  # buffers, such as rotary frequencies, keep their precision
                weights[key] = tensor.to(device)
    return copy.deepcopy(model, weights).eval()
