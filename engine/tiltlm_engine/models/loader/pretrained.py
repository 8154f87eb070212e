"""Loads a transformers model and its tokenizer from the Hub, a folder or a GGUF file."""

import os
from functools import partial
from typing import Any, NoReturn

import torch

from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.models.families import slow_path_reason
from tiltlm_engine.models.loader import lora, safetensors_files
from tiltlm_engine.models.loader.cache import file_stamps
from tiltlm_engine.models.loader.errors import load_errors
from tiltlm_engine.models.loader.gguf import config as gguf_config
from tiltlm_engine.models.loader.gguf import tensors as gguf_tensors
from tiltlm_engine.models.loader.gguf import tokenizer as gguf_tokenizer
from tiltlm_engine.models.loader.gguf.file import GGUFFile, is_gguf
from tiltlm_engine.models.loader.lora import ModelName
from tiltlm_engine.models.loader.sources import (
    Checkpoint,
    canonical_name,
    check_unused,
    loaded_tensors,
    match_tensors,
    tie_equal_head,
)

UNLIMITED_POSITIONS = 1 << 20
ENCODER_POSITIONS = 4096  # for one such as T5's, which has no limit but memory that grows with the square


def load_tokenizer(name: ModelName, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    if is_gguf(name):
        with load_errors(name):
            return gguf_tokenizer.read_tokenizer(GGUFFile.open(name, revision).metadata, os.fspath(name))
    if (base := _adapter_base(name, revision)) and not lora.has_tokenizer(name, revision):
        name, revision = base
    tokenizer = from_pretrained(AutoTokenizer, name, revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no tokenizer
        raise TiltError(f"cannot load {name}: it has no tokenizer files")
    return tokenizer


def load_model(name: ModelName, dtype: torch.dtype, causal_only: bool = True, revision: str | None = None) -> Any:
    """Loads a transformers model on the CPU. If `name` is a LoRA adapter, it is merged into its base model."""
    from transformers import AutoConfig

    if is_gguf(name):
        return _with_weights(_open_gguf(name, revision), dtype)
    checkpoint = (base := _adapter_base(name, revision)) or (name, revision)
    config = from_pretrained(AutoConfig, *checkpoint)
    if causal_only:
        check_causal(config)
    with load_errors(name):
        shapes = lora.tensor_shapes(name, revision) if base else {}
    model = load_weights(_auto_class(config, any(".language_model." in key for key in shapes)), *checkpoint, dtype)
    if base:
        num_tokens = len(load_tokenizer(name, revision)) if lora.has_tokenizer(name, revision) else 0
        with load_errors(name):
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
    with load_errors(name):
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


def load_for_engine(name: ModelName, engine_config: EngineConfig, revision: str | None = None) -> Any:
    """Returns a model for `Core`. On the fast path it stays on the meta device, and its `checkpoint` has the weights.

    transformers loads the others whole, as it does an adapter, or weights that are not in safetensors.
    """
    from transformers import AutoConfig

    if is_gguf(name):
        if reason := slow_path_reason(model := _open_gguf(name, revision)):
            raise TiltError(f"cannot load {name}: a GGUF model must fit the fast path, and {reason}")
        return model
    base = _adapter_base(name, revision)
    config = from_pretrained(AutoConfig, *(base or (name, revision)))
    with load_errors(name):
        quantisation = vars(config).pop("quantization_config", None) or {}
        model = _meta_model(config)
        model.name_or_path = os.fspath(name)  # the text part of a multimodal config has no name
        model.generation_config = _generation_config(*(base or (name, revision)))
        reason, method = slow_path_reason(model), quantisation.get("quant_method")
        if quantisation and method not in safetensors_files.QUANT_METHODS:
            reason = f"it is already quantised with {method or 'another library'}"
        if not base and lora.has_adapter(name, revision):  # transformers applies one that lies beside a whole model
            reason = "it has an adapter that is not merged"
        files = [] if reason else safetensors_files.find_files(*(base or (name, revision)))
        stamps = file_stamps([*files, *(lora.find_files(name, revision) if base else ())]) if files else None
    if reason and engine_config.weights:
        refuse_to_quantise(name, reason)
    if base or not files:
        model = load_model(name, engine_config.dtype, False, revision)
        model.checkpoint = Checkpoint(loaded_tensors(model), stamps) if stamps and engine_config.weights else None
        return model
    with load_errors(name):
        source = match_tensors(model, safetensors_files.open_tensors(files, quantisation))
    if not (engine_config.weights or quantisation):  # a quantised head is a copy in any case
        tie_equal_head(model, source)
    model.checkpoint = Checkpoint(source, stamps, bool(quantisation))
    return model


def _open_gguf(name: ModelName, revision: str | None) -> Any:
    """Returns a model on the meta device, whose `checkpoint` reads the file."""
    with load_errors(name):
        file = GGUFFile.open(name, revision)
        stamps, config = file_stamps(file.paths), gguf_config.read_config(file)
        config.name_or_path = os.fspath(name)
        model = _meta_model(config)
        model.generation_config = gguf_tokenizer.read_generation_config(file.metadata)
        source = match_tensors(model, gguf_tensors.open_tensors(file, model))
    model.checkpoint = Checkpoint(source, stamps, any(x.is_quantised for x in file.tensors.values()))
    return model


def _with_weights(model: Any, dtype: torch.dtype) -> Any:
    """Returns a transformers model that holds all the weights of a meta-device model's `checkpoint`."""
    source, paths = model.checkpoint.source, {canonical_name(path, model): path for path in model.state_dict()}
    tensors = {paths[name]: read().to(dtype).contiguous() for name, read in source.items()}
    loaded = type(model).from_pretrained(None, config=model.config, state_dict=tensors, dtype=dtype)
    loaded.name_or_path = loaded.config.name_or_path = model.name_or_path
    loaded.generation_config = model.generation_config
    return loaded


def _meta_model(config: Any) -> Any:
    with torch.device("meta"):
        return _auto_class(config).from_config(config, trust_remote_code=False).eval()


def _generation_config(name: ModelName, revision: str | None) -> Any:
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(name, revision=revision)
    except OSError:  # an older checkpoint has these settings in config.json
        return GenerationConfig.from_pretrained(name, "config.json", revision=revision, _from_model_config=True)


def refuse_to_quantise(name: ModelName, reason: str) -> NoReturn:
    raise TiltError(f"cannot quantise {name}: weights applies only to models on the fast path, and {reason}")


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
    with load_errors(name):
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
    with load_errors(name):
        return lora.base_model(name, revision)
