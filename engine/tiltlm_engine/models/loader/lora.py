"""Reads a LoRA adapter, and merges it into its base model."""

import json
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from tiltlm_engine.base.errors import TiltError

ModelName = str | os.PathLike[str]  # on the Hub, or a folder


def base_model(name: ModelName, revision: str | None) -> tuple[str, str | None] | None:
    """Returns the base model's name and revision if `name` is an adapter, or None if it is a whole model."""
    if _find_file(name, revision, "config.json") or not (file := _find_file(name, revision, "adapter_config.json")):
        return None
    config = json.loads(Path(file).read_bytes())
    if config.get("peft_type") != "LORA":
        raise TiltError(f"it is an adapter of the kind {config.get('peft_type')}, and only LoRA can be merged")
    if not (base := config.get("base_model_name_or_path")):
        raise TiltError("its adapter_config.json has no base_model_name_or_path")
    return base, config.get("revision")


def has_adapter(name: ModelName, revision: str | None) -> bool:
    return bool(_find_file(name, revision, "adapter_config.json"))


def has_tokenizer(name: ModelName, revision: str | None) -> bool:
    return bool(_find_file(name, revision, "tokenizer_config.json"))


def find_files(name: ModelName, revision: str | None) -> list[str]:
    """Returns the paths of the adapter's config and weights, after any download."""
    weights = _find_file(name, revision, "adapter_model.safetensors") or _find_file(name, revision, "adapter_model.bin")
    return list(filter(None, [_find_file(name, revision, "adapter_config.json"), weights]))


def tensor_shapes(name: ModelName, revision: str | None) -> dict[str, torch.Size]:
    try:
        from peft import load_peft_weights
    except ModuleNotFoundError:
        raise TiltError("an adapter needs peft; install tiltlm with its `adapters` extra") from None
    return {key: tensor.shape for key, tensor in load_peft_weights(os.fspath(name), "cpu", revision=revision).items()}


def merge(model: Any, name: ModelName, revision: str | None, shapes: dict[str, torch.Size], num_tokens: int) -> Any:
    """Merges the adapter into `model`. `shapes` are its tensors', and `num_tokens` is its tokenizer's size, or 0."""
    from peft import PeftModel

    # Training may have resized the embeddings. Their saved size counts, since it may be padded past the tokenizer's.
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    paths = tuple(f"base_model.model.{path}." for path, module in model.named_modules() if module in embeddings)
    weights = [key for key in shapes if key.startswith(paths) and key.endswith("weight") and "lora_" not in key]
    saved = [shapes[key][0] for key in weights]
    if (rows := max(saved or [num_tokens, len(embeddings[0].weight)])) != len(embeddings[0].weight):
        model.resize_token_embeddings(rows, mean_resizing=not saved)
    with warnings.catch_warnings():
        # peft saves a tied or wrapped weight under two names, and then warns of the spare copy as it loads.
        warnings.filterwarnings("ignore", "(?s).*(tie_word_embeddings|unexpected adapter keys)")
        warnings.filterwarnings("error", ".*(missing adapter keys|unexpected adapter keys.*lora_)")  # peft would go on
        adapted = PeftModel.from_pretrained(model, os.fspath(name), torch_device="cpu", revision=revision)
        # A merge into a tied matrix would also change the other layers that share it.
        uses = Counter(id(parameter) for _, parameter in adapted.named_parameters(remove_duplicate=False))
        for layer in [module.base_layer for module in adapted.modules() if hasattr(module, "base_layer")]:
            if uses[id(getattr(layer, "weight", None))] > 1:
                layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
        merged = adapted.merge_and_unload(safe_merge=True)
    merged.name_or_path = merged.config.name_or_path = os.fspath(name)
    return merged


def _find_file(name: ModelName, revision: str | None, file: str) -> str | None:
    from transformers.utils import cached_file

    quiet = {f"_raise_exceptions_for_{x}": False for x in ("missing_entries", "connection_errors", "gated_repo")}
    return None if os.path.isfile(name) else cached_file(os.fspath(name), file, revision=revision, **quiet)
