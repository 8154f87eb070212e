"""Weight sources: a loaded transformers model, or safetensors files that are read one tensor at a time."""

import contextlib
import os
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.models.loader.weights import WeightSource

IGNORABLE_TENSORS = re.compile(
    r"vision|visual|image|audio|projector|pooler|mtp|nextn"  # parts that text generation never runs
    r"|\.(attn|attention)\.(masked_)?bias$|causal_mask$|rotary_emb\.|_float_tensor$|\.version$"  # old, constant buffers
    r"|\.(k|v|kv|input)_scale$|_extra_state$"  # for quantised activations, which we keep in full precision
)


def weight_source(model: Any) -> WeightSource:
    """Returns a reader for each `canonical_name`: from the files of `attach_safetensors`, or else the parameters."""
    parameters = model.named_parameters(remove_duplicate=False)
    return getattr(model, "weight_source", None) or {canonical_name(name, model): x.detach for name, x in parameters}


def attach_safetensors(model: Any, name: str | os.PathLike[str], revision: str | None) -> None:
    """Gives a model on the meta device its checkpoint's files as a weight source, after checking names and shapes."""
    from transformers import GenerationConfig

    with contextlib.suppress(OSError):  # without that file, the settings in config.json stand
        model.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
    files, source = _files_by_tensor(os.fspath(name), revision), {}
    keys = {canonical_name(key, model): key for key in files}
    if "lm_head.weight" in keys:  # untied, since it may differ from the embedding whatever the config says
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
    for path, parameter in model.named_parameters():
        if ".vision_tower." in path:
            continue
        if not (key := keys.pop(canonical_name(path, model), None)):
            raise TiltError(f"its files lack the weight {path}")
        with safe_open(files[key], "pt") as file:
            if (shape := file.get_slice(key).get_shape()) != list(parameter.shape):
                raise TiltError(f"its weight {path} has shape {shape}, and not {list(parameter.shape)}")
        source[canonical_name(path, model)] = partial(_read_tensor, files[key], key)
    check_unused(model, keys.values())
    model.weight_source = source


def _files_by_tensor(name: str, revision: str | None) -> dict[str, str]:
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    find = partial(cached_file, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    if single := find("model.safetensors"):
        files = [single]
    elif index := find("model.safetensors.index.json"):
        files, _ = get_checkpoint_shard_files(name, index, revision=revision)
    else:
        raise TiltError("quantising while loading needs its weights as safetensors; Engine.from_model takes any")
    return {key: file for file in files for key in safe_open(file, "pt").keys()}  # noqa: SIM118 (it is not a dict)


def _read_tensor(path: str, key: str) -> Tensor:
    """Returns a copy of one tensor, since a file's pages count as used memory for as long as it is mapped."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()


def check_unused(model: Any, keys: Iterable[str]) -> None:
    """Raises if the model needs any of the checkpoint's unused `keys`. An extra head, such as a value head, is fine."""
    config = model.config.get_text_config()
    buffers = {canonical_name(name, model) for name, _ in model.named_buffers()}
    roots = {canonical_name(name, model).partition(".")[0] for name in model.state_dict()}
    # Multi-token prediction is often stored as further layers.
    mtp_count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
    mtp_layers = tuple(f"layers.{config.num_hidden_layers + number}." for number in range(mtp_count))

    def is_needed(key: str) -> bool:
        name = canonical_name(key, model)
        inside = name != key or name.partition(".")[0] in roots
        return inside and not (IGNORABLE_TENSORS.search(key) or name in buffers or name.startswith(mtp_layers))

    if unused := sorted(filter(is_needed, keys)):
        raise TiltError(f"{type(model).__name__} would ignore its tensors {preview(unused)}, and so give wrong output")


def check_quantisation(model: Any) -> None:
    """Raises if transformers did not know the quantisation scheme, which it then leaves in the config as a dict."""
    from transformers.quantizers import AutoHfQuantizer

    scheme = getattr(model.config, "quantization_config", None)
    if isinstance(scheme, dict) and not AutoHfQuantizer.supports_quant_method(scheme):
        raise TiltError(
            f"transformers does not know the quantisation {scheme['quant_method']!r}, and drops its scales; "
            "if the weights need none, remove quantization_config from the model's config"
        )


def canonical_name(name: str, model: Any) -> str:
    """Returns a weight's name without the prefixes that differ between files, and between versions of transformers."""
    wrappers = rf"^(({model.base_model_prefix}|model|language_model)\.)+"
    return re.sub(wrappers, "", name).replace("embed_out.", "lm_head.")
