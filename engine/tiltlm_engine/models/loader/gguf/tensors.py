"""Reads a GGUF model's tensors under transformers' names, and undoes what llama.cpp's converter did to them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.models.loader.gguf.file import GGUFFile, StoredTensor
from tiltlm_engine.models.loader.weights import WeightSource

INTERLEAVED_ROPE = "llama", "mistral3", "smollm3", "granite"  # they rotate adjacent pairs, and not a head's halves
NORMS_PLUS_ONE = "gemma2", "gemma3", "qwen35", "qwen35moe"  # they store a norm's 1 + weight
LAYER_TENSORS = {  # the names that the gguf package does not map, by the end of transformers' name
    "linear_attn.A_log": ["ssm_a"],
    "linear_attn.dt_bias": ["ssm_dt.bias"],
    "router.scale": ["ffn_gate_inp.scale"],
    "router.per_expert_scale": ["ffn_down_exps.scale"],
    "experts.gate_up_proj": ["ffn_gate_exps.weight", "ffn_up_exps.weight"],
    "experts.gate_up_proj_bias": ["ffn_gate_exps.bias", "ffn_up_exps.bias"],
    "experts.down_proj": ["ffn_down_exps.weight"],
    "experts.down_proj_bias": ["ffn_down_exps.bias"],
}
FUSED_TENSORS = {  # a file may hold the rows of these parts as one tensor
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def open_tensors(file: GGUFFile, model: Any) -> WeightSource:
    """Returns a reader for each tensor of a meta-device `model`. Raises if any is missing or left over."""
    import gguf

    architecture, config = file.metadata["general.architecture"], model.config
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(key, config.num_hidden_layers)
    shapes = {path: tensor.shape for path, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    names = {path: _stored_names(path, name_map, file.tensors) for path in shapes}
    stored = _split_fused(file.tensors, {names[path][0]: shape[0] for path, shape in shapes.items()})
    wanted = {name for parts in names.values() for name in parts}
    if missing := sorted(wanted - stored.keys()):
        raise TiltError(f"it lacks the tensors {preview(missing)}")
    if unused := sorted(name for name in stored.keys() - wanted if not _is_spare(name, file, config)):
        raise TiltError(f"{type(model).__name__} would ignore its tensors {preview(unused)}, and so give wrong output")
    restore = partial(_restore, architecture, config)
    return {path: partial(_read, [stored[x] for x in names[path]], path, shapes[path], restore) for path in shapes}


def _stored_names(path: str, name_map: Any, stored: Mapping[str, StoredTensor]) -> list[str]:
    """Returns the name of the file's tensor that holds this one; or two, for experts' gate and up projections."""
    if ends := LAYER_TENSORS.get(".".join(path.split(".")[-2:])):
        block = f"blk.{path.split('.')[2]}"
        fused = f"{block}.ffn_gate_up_exps.weight"
        return [fused] if path.endswith("gate_up_proj") and fused in stored else [f"{block}.{end}" for end in ends]
    path = path if path.endswith((".weight", ".bias")) else f"{path}.weight"
    return [name_map.get_name(path, try_suffixes=(".weight", ".bias")) or path]


def _split_fused(tensors: Mapping[str, StoredTensor], wanted_rows: Mapping[str, int]) -> dict[str, StoredTensor]:
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name in wanted_rows or not (match := re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", name)):
            continue
        parts, start = [f"{match[1]}.{part}.{match[3]}" for part in FUSED_TENSORS.get(match[2], ())], 0
        if all(part in wanted_rows for part in parts) and sum(wanted_rows[x] for x in parts) == tensor.shape[0]:
            del result[name]
            for part in parts:
                result[part], start = tensor.rows(start, wanted_rows[part]), start + wanted_rows[part]
    return result


def _is_spare(name: str, file: GGUFFile, config: Any) -> bool:
    """Whether the tensor is for multi-token prediction, or is K or V in a layer that reads another layer's."""
    if not (match := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return False
    layer, layers = int(match[1]), config.num_hidden_layers
    if layer >= layers:
        return layer < file.metadata[f"{file.metadata['general.architecture']}.block_count"]
    return layer >= layers - getattr(config, "num_kv_shared_layers", 0) and match[2].startswith(("attn_k", "attn_v"))


def _read(parts: Sequence[StoredTensor], path: str, shape: torch.Size, restore: Callable[..., Tensor]) -> Tensor:
    tensor = restore(path, *(part.read() for part in parts))
    return tensor.reshape(shape) if tensor.squeeze().shape == tuple(x for x in shape if x != 1) else tensor


def _restore(architecture: str, config: Any, path: str, x: Tensor, up: Tensor | None = None) -> Tensor:
    """Returns a stored tensor as transformers has it. With `up`, x is the gate that belongs to it."""
    if architecture == "gpt-oss" and ".experts." in path:  # gate and up alternate, and matrices are [inputs, outputs]
        x = x if up is None else torch.stack([x, up], 2).flatten(1, 2)
        return x.mT if x.ndim == 3 else x
    if up is not None:
        return torch.cat([x, up], 1)
    if architecture == "gpt2" and ".c_" in path and x.ndim == 2:
        return x.T
    if architecture in INTERLEAVED_ROPE and re.search(r"\.[qk]_proj\.", path):
        return x.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if ".linear_attn." in path:
        return _restore_gated_delta(config, path.partition(".linear_attn.")[2].removesuffix(".weight"), x)
    return x.float() - 1 if architecture in NORMS_PLUS_ONE and path.endswith("norm.weight") else x


def _restore_gated_delta(config: Any, name: str, x: Tensor) -> Tensor:
    """The file takes one value head from each key head in turn, and transformers groups them by key head."""
    key_heads, group = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads

    def regroup(x: Tensor, dim: int = 0) -> Tensor:
        return x.unflatten(dim, (group, key_heads, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)

    if name in ("in_proj_qkv", "conv1d"):
        qk_rows = 2 * key_heads * config.linear_key_head_dim
        return torch.cat([x[:qk_rows], regroup(x[qk_rows:])])
    if name == "A_log":  # stored as -exp(A_log)
        return regroup(x.float().neg().log())
    return x if name == "norm" else regroup(x, int(name == "out_proj"))
