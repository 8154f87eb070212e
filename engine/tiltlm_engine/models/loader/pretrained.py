"""Loads a transformers model and its tokenizer from the Hub or a folder."""

import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.base.errors import TiltError, few
from tiltlm_engine.base.files import refuse_lfs_pointer
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.families import FAMILIES, FAST_MODELS, fits_fast_path
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.loader import lora
from tiltlm_engine.models.loader.sources import attach_safetensors, check_unused, weight_source
from tiltlm_engine.models.loader.weights import WeightLoader

CALIBRATION_ROWS, CALIBRATION_TOKENS = 2, 128
UNLIMITED_POSITIONS = 1 << 20
ENCODER_POSITIONS = 4096  # for one such as T5's, which has no limit but memory that grows with the square


def load_tokenizer(name: str | os.PathLike[str], revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    if (base := _base_of(name, revision)) and not lora.has_tokenizer(name, revision):
        name, revision = base
    tokenizer = from_pretrained(AutoTokenizer, name, revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no tokenizer
        raise TiltError(f"cannot load {name}: it has no tokenizer files")
    return tokenizer


def load_model(
    name: str | os.PathLike[str], dtype: torch.dtype, causal_only: bool = True, revision: str | None = None
) -> Any:
    from transformers import AutoConfig

    whole = (base := _base_of(name, revision)) or (name, revision)
    config = from_pretrained(AutoConfig, *whole)
    if causal_only:
        check_causal(config)
    with _naming(name):
        shapes = lora.tensor_shapes(name, revision) if base else {}
    model = load_weights(_auto_class(config, any(".language_model." in key for key in shapes)), *whole, dtype)
    if base:
        tokens = len(load_tokenizer(name, revision)) if lora.has_tokenizer(name, revision) else 0
        with _naming(name):
            model = lora.merged(model, name, revision, shapes, tokens)
    # The fast path packs the matrices anew. These it keeps, and they would hold the whole file mapped in memory.
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 1 or isinstance(module, torch.nn.Embedding):
                parameter.data = parameter.data.clone()
    return model


def load_weights(auto: Any, name: str | os.PathLike[str], revision: str | None, dtype: torch.dtype) -> Any:
    """transformers makes up the weights that the files lack, and drops those that it has no place for."""
    model, report = from_pretrained(auto, name, revision, dtype=dtype, output_loading_info=True)
    with _naming(name):
        if missing := sorted(filter(partial(_is_learned, model), report["missing_keys"])):
            raise TiltError(f"its files lack the weights {few(missing)}")
        check_unused(model, report["unexpected_keys"])
    return model


def _auto_class(config: Any, multimodal: bool = False) -> Any:
    """A multimodal model runs whole if it has no text-only class, or if an adapter's keys name the whole."""
    import transformers

    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    whole = multimodal or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if whole and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_lazily(name: str | os.PathLike[str], dtype: torch.dtype, revision: str | None = None) -> Any:
    """For quantising, tensor by tensor. An adapter's model must be read whole, in `dtype`."""
    from transformers import AutoConfig

    if _base_of(name, revision):
        return load_model(name, dtype, False, revision)
    config = from_pretrained(AutoConfig, name, revision)
    if config.is_encoder_decoder or getattr(config, "quantization_config", None):
        refuse_to_quantise(name)
    with _naming(name), torch.device("meta"):
        model = _auto_class(config).from_config(config, trust_remote_code=False).eval()
    if not fits_fast_path(model):
        refuse_to_quantise(name)
    with _naming(name):
        attach_safetensors(model, name, revision)
    return model


def build_native_model(model: Any, config: EngineConfig, vocab_size: int) -> CausalLM:
    """Our own version of a transformers model that `fits_fast_path`, on the engine's device and in its precision."""
    bits, calibration = {"int8": 8, "int4": 4}.get(config.weights or ""), None
    loader = WeightLoader(weight_source(model), config.device, config.dtype, config.backend, bits)
    family = FAMILIES[type(model).__name__](model, loader)
    native = family.build()
    if bits:  # this pass quantises each layer as it reaches it
        # Outlier channels hardly depend on the text, so random tokens serve, with low ids likelier as in a text.
        shape = CALIBRATION_ROWS, min(CALIBRATION_TOKENS, model_positions(model))
        texts = (vocab_size ** np.random.default_rng(0).random(shape)).astype(np.int64)
        with torch.inference_mode():
            calibration = native.forward(ForwardBatch.without_cache(list(texts), config.device))
    native.lm_head = loader.lm_head(*family.lm_head(native), vocab_size, native.tied, calibration)
    return native


def refuse_to_quantise(name: str | os.PathLike[str]) -> NoReturn:
    raise TiltError(f"cannot quantise {name}: weights applies only to {FAST_MODELS}")


def check_causal(config: Any) -> None:
    if config.is_encoder_decoder:
        name = config.name_or_path or config.model_type
        raise TiltError(f"{name} is an encoder-decoder model, and this needs a causal one")


def model_positions(model: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions and positions > 0:
        return positions
    return ENCODER_POSITIONS if model.config.is_encoder_decoder else UNLIMITED_POSITIONS


def from_pretrained(auto: Any, name: str | os.PathLike[str], revision: str | None = None, **options: Any) -> Any:
    with _naming(name):
        return auto.from_pretrained(os.fspath(name), trust_remote_code=False, revision=revision, **options)


def _is_learned(model: Any, name: str) -> bool:
    owner, _, own = name.rpartition(".")
    module = model.get_submodule(owner)
    return isinstance(getattr(module, own), torch.nn.Parameter) and "Sinusoidal" not in type(module).__name__


def pinned(name: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The name and the revision in `NAME@REVISION`, unless a folder has that whole name."""
    model, _, revision = os.fspath(name).partition("@")
    return (model, revision) if revision and not os.path.exists(name) else (os.fspath(name), None)


def _base_of(name: str | os.PathLike[str], revision: str | None) -> tuple[str, str | None] | None:
    with _naming(name):
        return lora.base_of(name, revision)


@contextlib.contextmanager
def _naming(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the file system and each format raise their own kinds
        cause = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]  # a heading keeps its first item
        try:  # only now, since a clone may well leave the files that are not needed unfetched
            for file in sorted(Path(name).glob("*")):
                refuse_lfs_pointer(file)
        except TiltError as pointer:
            cause = f"{pointer} (the loader said: {cause})"
        raise TiltError(f"cannot load {name}: {cause}") from error
