"""Weight sources: a loaded transformers model, or a checkpoint's files, which are read one tensor at a time."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.models.loader.errors import load_errors
from tiltlm_engine.models.loader.weights import WeightSource

IGNORABLE_TENSORS = re.compile(
    r"vision|visual|image|audio|projector|pooler|mtp|nextn"  # parts that text generation never runs
    r"|\.(attn|attention)\.(masked_)?bias$|causal_mask$|rotary_emb\.|_float_tensor$|\.version$"  # old, constant buffers
    r"|\.(k|v|kv|input)_scale$|activation_scale$|_extra_state$"  # for quantised activations, which we do not use
)


@dataclass(frozen=True)
class Checkpoint:
    """Where a transformers model's weights come from. A model that was loaded by name has one, as `checkpoint`."""

    source: WeightSource  # by `canonical_name`, in the layouts that transformers has in memory
    file_stamps: list[Any] | None = None  # they change whenever the files do. Without them, nothing is cached
    is_quantised: bool = False  # the files hold matrices in 8 bits or fewer


def checkpoint_of(model: Any) -> Checkpoint:
    checkpoint = getattr(model, "checkpoint", None)
    return checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(loaded_tensors(model))


def loaded_tensors(model: Any) -> WeightSource:
    """Returns a reader for each parameter and persistent buffer that text generation uses."""
    return {name: x.detach for name, x in named_tensors(model).items()}


def named_tensors(model: Any) -> dict[str, Tensor]:
    tensors = model.state_dict(keep_vars=True).items()  # a detached one would keep the memory that its parameter left
    return {canonical_name(name, model): x for name, x in tensors if not IGNORABLE_TENSORS.search(name)}


def match_tensors(model: Any, readers: WeightSource) -> WeightSource:
    """Returns the source for a model on the meta device, from a reader for each tensor in its files.

    It raises if a tensor is missing or would be ignored. Shapes are checked as the tensors are read.
    """
    keys, source = {canonical_name(key, model): key for key in readers}, {}
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    has_head = "lm_head.weight" in keys
    for path, tensor in model.state_dict(keep_vars=True).items():
        name = canonical_name(path, model)
        if IGNORABLE_TENSORS.search(path) or (name == "lm_head.weight" and tensor is embedding.weight and not has_head):
            continue
        if tensor is embedding.weight and tensor is head.weight and name not in keys and has_head:
            keys[name], has_head = keys.pop("lm_head.weight"), False  # a tied matrix may be saved under either name
        if not (key := keys.pop(name, None)):
            raise TiltError(f"its files lack the weight {path}")
        source[name] = partial(_read_checked, model.name_or_path, path, tensor.shape, readers[key])
    check_unused(model, keys.values())
    if has_head:  # untied, since it may differ from the embedding whatever the config says
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
    return source


def tie_equal_head(model: Any, source: WeightSource) -> None:
    """Ties the LM head again if the config asks for that, and the files' head is only a copy of the embedding."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if "lm_head.weight" in source and getattr(model.config, "tie_word_embeddings", False):
        path = next(path for path, module in model.named_modules() if module is embedding)
        if source["lm_head.weight"]().equal(source[canonical_name(f"{path}.weight", model)]()):
            head.weight = embedding.weight


def _read_checked(model_name: str, path: str, shape: torch.Size, read: Callable[[], Tensor]) -> Tensor:
    with load_errors(model_name):
        if (tensor := read()).shape != shape:
            raise TiltError(f"its weight {path} has shape {list(tensor.shape)}, and not {list(shape)}")
    return tensor


def check_unused(model: Any, keys: Iterable[str]) -> None:
    """Raises if the model needs any of the checkpoint's unused `keys`. An extra head, such as a value head, is fine."""
    config = model.config.get_text_config()
    buffers = {canonical_name(name, model) for name, _ in model.named_buffers()}
    roots = {canonical_name(name, model).partition(".")[0] for name in model.state_dict()}
    # Multi-token prediction is often stored as further layers.
    mtp_count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
    mtp_layers = tuple(f"layers.{config.num_hidden_layers + number}." for number in range(mtp_count))
    # Such as K and V in those layers of Gemma 4 that read another layer's.
    spare = [x for module in model.modules() for x in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()]

    def is_needed(key: str) -> bool:
        name = canonical_name(key, model)
        inside = name != key or name.partition(".")[0] in roots
        is_spare = IGNORABLE_TENSORS.search(key) or any(re.search(pattern, key) for pattern in spare)
        return inside and not (is_spare or name in buffers or name.startswith(mtp_layers))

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
