"""Builds the native model from a checkpoint, and quantises it or takes its quantised weights from the cache."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import cache_lock
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.families import FAMILIES
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.loader.cache import CacheEntry
from tiltlm_engine.models.loader.pretrained import model_positions
from tiltlm_engine.models.loader.progress import progress_bar
from tiltlm_engine.models.loader.sharing import is_shareable
from tiltlm_engine.models.loader.sources import canonical_name, checkpoint_of, named_tensors
from tiltlm_engine.models.loader.weights import WeightLoader
from tiltlm_kernels.quantised import QuantisedWeight

CALIBRATION_ROWS, CALIBRATION_TOKENS = 2, 128


def build_native_model(model: Any, config: EngineConfig, vocab_size: int) -> CausalLM:
    """Builds our version of a transformers model that fits the fast path, on the engine's device and in its dtype."""
    native = _load(model, config, vocab_size)
    native.kv_cache_dtype = _kv_cache_dtype(native, config)
    return native


def _kv_cache_dtype(model: CausalLM, config: EngineConfig) -> torch.dtype:
    """Only the C attention kernels take a cache whose dtype is not the activations'."""
    if config.backend == "torch" and model.attends_in_c:
        is_quantised = isinstance(model.lm_head.projection.weight, QuantisedWeight)
        return config.kv_cache_dtype or (torch.bfloat16 if is_quantised else config.dtype)
    if config.kv_cache_dtype not in (None, config.dtype):
        raise TiltError(
            "a kv_cache_dtype that differs from dtype needs the C loops: a CPU with the torch backend, "
            "float32 or bfloat16, and a head size that is a multiple of 4"
        )
    return config.dtype


def _load(model: Any, config: EngineConfig, vocab_size: int) -> CausalLM:
    checkpoint = checkpoint_of(model)
    bits = {"int8": 8, "int4": 4}.get(config.weights or "", 8 if checkpoint.is_quantised else None)
    placement = config.device, config.dtype, config.backend
    keeps_int4 = checkpoint.is_quantised and config.weights != "int8"
    tensors = {} if bits or checkpoint is getattr(model, "checkpoint", None) else named_tensors(model)
    shared = {name: x for name, x in tensors.items() if is_shareable(x, config.device, config.dtype)}
    loader = WeightLoader(checkpoint.source, *placement, bits, keeps_int4=keeps_int4, shared=shared)
    if not (bits and checkpoint.file_stamps):
        return _build(model, loader, vocab_size)
    variant = [config.weights, str(config.dtype), config.device.type, config.backend]  # they affect the calibration
    inputs = [checkpoint.file_stamps, model.config.to_json_string(use_diff=False), vocab_size]
    entry = CacheEntry.of(model.name_or_path, variant, inputs)
    with cache_lock(entry.path, "waiting for another process that is loading the same weights"):
        loader.quantised.update(cached := entry.read(config.device, config.backend, loader.huge_pages))
        native = _build(model, loader, vocab_size)
        if not cached:
            entry.write(loader.quantised)
    return native


def _build(model: Any, loader: WeightLoader, vocab_size: int) -> CausalLM:
    if loader.quantised:  # from the cache
        native = FAMILIES[type(model).__name__](model, loader).build()
        native.lm_head, native.tied = loader.quantised_lm_head(vocab_size)
        return native
    sizes = {canonical_name(name, model): tensor.numel() for name, tensor in model.state_dict().items()}
    with progress_bar("Quantising" if loader.bits else "Loading", sum(sizes[x] for x in loader.source), "") as bar:

        def read_counted(name: str) -> torch.Tensor:
            bar.update(sizes[name])
            return loader.source[name]()

        counted = replace(loader, source={name: partial(read_counted, name) for name in loader.source})
        family, calibration = FAMILIES[type(model).__name__](model, counted), None
        native = family.build()
        if loader.bits:  # this pass quantises each layer as it reaches it
            # Outlier channels hardly depend on the text, so random tokens serve, with low ids likelier as in a text.
            shape = CALIBRATION_ROWS, min(CALIBRATION_TOKENS, model_positions(model))
            token_ids = (vocab_size ** np.random.default_rng(0).random(shape)).astype(np.int64)
            with torch.inference_mode():
                calibration = native.forward(ForwardBatch.without_cache(list(token_ids), loader.device))
        native.lm_head = loader.lm_head(*family.lm_head(native), vocab_size, native.tied, calibration)
    return native
