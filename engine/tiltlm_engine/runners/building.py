"""Chooses the way to run a model, and sizes its cache."""

import copy
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tiltlm_engine.kv_cache.pages import PagedCache, PageTable, page_bytes, pages_for
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.assembling import DecoderBuilder
from tiltlm_engine.models.attention import TextAttention
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.models.families import fits_fast_path
from tiltlm_engine.models.graphs import CudaRecorder, Graphs, Recorder, TapeRecorder
from tiltlm_engine.models.linear import BITS, Placing, TransposeCache, pack_products
from tiltlm_engine.models.loading import Settings, model_positions, refuse_to_quantise
from tiltlm_engine.models.output_head import OutputHead
from tiltlm_engine.models.steering import SlotVectors
from tiltlm_engine.models.unused_weights import check_quantisation
from tiltlm_engine.runners.fast import FastRunner
from tiltlm_engine.runners.general import GeneralRunner
from tiltlm_kernels.backends import backend_name
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.transfer import upload

CPU_CACHE_MEMORY = 4 << 30
GPU_CACHE_SHARE = 0.5  # of the memory that is free once the weights are in; model controls take theirs from the rest
MOST_BYTES_A_NUMBER = 16  # that a row may count for, with what a model control keeps beside its pages
CALIBRATION_ROWS, CALIBRATION_TOKENS = 2, 128
Runner = FastRunner | GeneralRunner


def build_runner(model: Any, vocab: int, eos: frozenset[int], slots: int, settings: Settings) -> Runner:
    """The model itself is only read."""
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    check_quantisation(model)
    positions, device, dtype, memory = model_positions(model), settings.device, settings.dtype, settings.cache_memory
    if not fits_fast_path(model):
        if settings.weights:
            refuse_to_quantise(model.name_or_path or type(model).__name__)
        own = _own_copy(model, device, dtype)
        if own.config.is_encoder_decoder and device.type == "cpu":
            _speed_decoder(own)
        return GeneralRunner(own, vocab, positions, memory or _default_memory(device))

    backend = backend_name(settings.backend, device)
    place = Placing(device, dtype, backend, BITS.get(settings.weights or ""), TransposeCache(memory), HugePages())
    decoder = DecoderBuilder(model, place).build()
    seen = _calibrate(decoder, vocab, positions) if place.bits else None
    weight = decoder.embedding if decoder.tied else place.embedding(model.get_output_embeddings().weight)
    weight = weight if decoder.logit_scale == 1 else weight * decoder.logit_scale
    head = OutputHead(weight, vocab, decoder.tied, place, seen, decoder.logit_cap)
    del weight  # before the free memory is measured
    if backend == "triton":
        graphs = Graphs(_recorder(device) if settings.cuda_graphs else None, device)
    else:
        graphs = Graphs(TapeRecorder() if device.type == "cpu" else None, device)
    shape = len(decoder.layers), decoder.kv_heads, decoder.head_dim, dtype
    most_pages = settings.max_batch * (MOST_BYTES_A_NUMBER // dtype.itemsize * pages_for(positions) + 1)
    with torch.inference_mode():
        cache = PagedCache(min((memory or _default_memory(device)) // page_bytes(*shape), most_pages), *shape, device)
        pooled = torch.zeros(slots, decoder.embedding.shape[1], dtype=torch.float32, device=device)
        rows = 2 * (slots + 1)  # see ModelAccess
        table = PageTable(rows, min(pages_for(positions), cache.pages), device) if backend == "triton" else None
        vectors = SlotVectors(rows, len(decoder.layers), decoder.embedding.shape[1], device)
        return FastRunner(ModelAccess(decoder, head, cache, table, graphs, eos, pooled, vectors))


@torch.inference_mode()
def _calibrate(decoder: Decoder, vocab: int, positions: int) -> torch.Tensor:
    """A quantised model's first pass, which reads and rounds each matrix as it reaches it. Gives the final states.

    The inputs that are large are much the same for any text, so it needs none. Its tokens are drawn at random, with
    the low ids likelier, as they are in a text.
    """
    lengths, device = [min(CALIBRATION_TOKENS, positions)] * CALIBRATION_ROWS, decoder.embedding.device
    tokens = (vocab ** np.random.default_rng(0).random(sum(lengths))).astype(np.int64)
    return decoder.hidden_states(upload(tokens, device), TextAttention(lengths, device), slice(None))


def _recorder(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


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
    held = tree_leaves([vars(module) for module in model.modules()])  # also tensors in autograd, which cannot be copied
    weights: dict[int, Any] = {id(tensor): tensor for tensor in held if isinstance(tensor, torch.Tensor)}
    if model.dtype != dtype or model.device != torch.empty(0, device=device).device:
        for key, tensor in weights.items():
            if isinstance(tensor, torch.nn.Parameter):
                cast = dtype if model.dtype != dtype and tensor.is_floating_point() else tensor.dtype
                weights[key] = torch.nn.Parameter(tensor.detach().to(device, cast), requires_grad=False)
            else:  # buffers, such as rotary frequencies, keep their precision
                weights[key] = tensor.to(device)
    own = copy.deepcopy(model, weights).eval()  # `weights` now maps each module to its copy too
    for module in model.modules():  # a compiled `forward` is not copied, and would run the caller's modules
        method = getattr(module.forward, "_torchdynamo_orig_callable", None)
        if getattr(method, "__self__", None) is module:
            weights[id(module)].forward = copy.deepcopy(method, weights)
    return own
