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
from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.base.files import refuse_lfs_pointer
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.families import FAMILIES, slow_path_reason
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.loader import lora
from tiltlm_engine.models.loader.lora import ModelName
from tiltlm_engine.models.loader.sources import attach_safetensors, check_unused, weight_source
from tiltlm_engine.models.loader.weights import WeightLoader

CALIBRATION_ROWS, CALIBRATION_TOKENS = 2, 128
UNLIMITED_POSITIONS = 1 << 20
ENCODER_POSITIONS = 4096  # for one such as T5's, which has no limit but memory that grows with the square


def load_tokenizer(name: ModelName, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    if (base := _adapter_base(name, revision)) and not lora.has_tokenizer(name, revision):
        name, revision = base
    tokenizer = from_pretrained(AutoTokenizer, name, revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no tokenizer
        raise TiltError(f"cannot load {name}: it has no tokenizer files")
    return tokenizer


def load_model(name: ModelName, dtype: torch.dtype, causal_only: bool = True, revision: str | None = None) -> Any:
    """Loads a transformers model on the CPU. If `name` is a LoRA adapter, it is merged into its base model."""
    from transformers import AutoConfig

    checkpoint = (base := _adapter_base(name, revision)) or (name, revision)
    config = from_pretrained(AutoConfig, *checkpoint)
    if causal_only:
        check_causal(config)
    with _load_errors(name):
        shapes = lora.tensor_shapes(name, revision) if base else {}
    model = load_weights(_auto_class(config, any(".language_model." in key for key in shapes)), *checkpoint, dtype)
    if base:
        num_tokens = len(load_tokenizer(name, revision)) if lora.has_tokenizer(name, revision) else 0
        with _load_errors(name):
            model = lora.merge(model, name, revision, shapes, num_tokens)
    # The native model repacks the matrices but keeps these, which would keep the whole file mapped in memory.
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 1 or isinstance(module, torch.nn.Embedding):
                parameter.data = parameter.data.clone()
    return model


def load_weights(auto: Any, name: ModelName, revision: str | None, dtype: torch.dtype) -> Any:
    """Loads a model, and raises if transformers had to initialise a missing weight or drop one that matters."""
    model, report = from_pretrained(auto, name, revision, dtype=dtype, output_loading_info=True)
    with _load_errors(name):
        if missing := sorted(filter(partial(_is_learned_parameter, model), report["missing_keys"])):
            raise TiltError(f"its files lack the weights {preview(missing)}")
        check_unused(model, report["unexpected_keys"])
    return model


def _auto_class(config: Any, multimodal: bool = False) -> Any:
    """Picks the AutoModel class: the multimodal one if there is no text-only one, or if `multimodal` is set."""
    import transformers

    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    needs_wrapper = multimodal or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if needs_wrapper and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_lazily(name: ModelName, dtype: torch.dtype, revision: str | None = None) -> Any:
    """Returns a meta-device model whose weights are read one by one to be quantised. An adapter's is loaded whole."""
    from transformers import AutoConfig

    if _adapter_base(name, revision):
        return load_model(name, dtype, False, revision)
    config = from_pretrained(AutoConfig, name, revision)
    if config.is_encoder_decoder or getattr(config, "quantization_config", None):
        refuse_to_quantise(name)
    with _load_errors(name), torch.device("meta"):
        model = _auto_class(config).from_config(config, trust_remote_code=False).eval()
    if slow_path_reason(model):
        refuse_to_quantise(name)
    with _load_errors(name):
        attach_safetensors(model, name, revision)
    return model


def build_native_model(model: Any, config: EngineConfig, vocab_size: int) -> CausalLM:
    """Builds our version of a transformers model that fits the fast path, on the engine's device and in its dtype."""
    bits, calibration = {"int8": 8, "int4": 4}.get(config.weights or ""), None
    loader = WeightLoader(weight_source(model), config.device, config.dtype, config.backend, bits)
    family = FAMILIES[type(model).__name__](model, loader)
    native = family.build()
    if bits:  # this pass quantises each layer as it reaches it
        # Outlier channels hardly depend on the text, so random tokens serve, with low ids likelier as in a text.
        shape = CALIBRATION_ROWS, min(CALIBRATION_TOKENS, model_positions(model))
        token_ids = (vocab_size ** np.random.default_rng(0).random(shape)).astype(np.int64)
        with torch.inference_mode():
            calibration = native.forward(ForwardBatch.without_cache(list(token_ids), config.device))
    native.lm_head = loader.lm_head(*family.lm_head(native), vocab_size, native.tied, calibration)
    return native


def refuse_to_quantise(name: ModelName) -> NoReturn:
    raise TiltError(f"cannot quantise {name}: weights applies only to models on the fast path")


def check_causal(config: Any) -> None:
    if config.is_encoder_decoder:
        name = config.name_or_path or config.model_type
        raise TiltError(f"{name} is an encoder-decoder model, and this needs a causal one")


def model_positions(model: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions and positions > 0:  # the context length; a model that states none gets a default
        return positions
    return ENCODER_POSITIONS if model.config.is_encoder_decoder else UNLIMITED_POSITIONS


def from_pretrained(auto: Any, name: ModelName, revision: str | None = None, **options: Any) -> Any:
    with _load_errors(name):
        return auto.from_pretrained(os.fspath(name), trust_remote_code=False, revision=revision, **options)


def _is_learned_parameter(model: Any, name: str) -> bool:
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    return isinstance(getattr(module, attribute), torch.nn.Parameter) and "Sinusoidal" not in type(module).__name__


def split_revision(name: ModelName) -> tuple[str, str | None]:
    """Splits `NAME@REVISION` into its parts, unless a folder has that whole name."""
    model, _, revision = os.fspath(name).partition("@")
    return (model, revision) if revision and not os.path.exists(name) else (os.fspath(name), None)


def _adapter_base(name: ModelName, revision: str | None) -> tuple[str, str | None] | None:
    with _load_errors(name):
        return lora.base_model(name, revision)


@contextlib.contextmanager
def _load_errors(name: ModelName) -> Iterator[None]:
    """Turns any error in the `with` body into a one-line `TiltError` that names the model."""
    try:
        yield
    except Exception as error:  # the hub, the file system and each format raise their own kinds
        cause = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]  # line 1, and the next after a ":"
        try:  # only now, since a clone may well leave the files that are not needed unfetched
            for file in sorted(Path(name).glob("*")):
                refuse_lfs_pointer(file)
        except TiltError as pointer:
            cause = f"{pointer} (the loader said: {cause})"
        raise TiltError(f"cannot load {name}: {cause}") from error
