"""A checkpoint in safetensors: its files, and a reader for each tensor as transformers has it in memory."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.loader.weights import WeightSource

Reader = Callable[[], Tensor]
QUANT_METHODS = "fp8", "mxfp4"  # the values of `quant_method` whose weights are read here
EXPERT_WEIGHT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
EXPERT_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's names
E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # the magnitudes of a 4-bit float. Its top bit is the sign


def find_files(name: str | os.PathLike[str], revision: str | None) -> list[str]:
    """Returns the paths of a model's safetensors files, after any download. There are none in an older format."""
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    find = partial(cached_file, os.fspath(name), revision=revision, _raise_exceptions_for_missing_entries=False)
    if single := find("model.safetensors"):
        return [single]
    index = find("model.safetensors.index.json")
    return get_checkpoint_shard_files(os.fspath(name), index, revision=revision)[0] if index else []


def open_tensors(paths: Sequence[str], quantisation: Mapping[str, Any]) -> WeightSource:
    """Returns the readers. `quantisation` is the config's `quantization_config`, which may be empty."""
    files = [safe_open(path, "pt", backend="pread") for path in paths]  # mapped pages would count as used memory
    readers: dict[str, Reader] = {
        key.replace(".block_sparse_moe.", ".mlp."): partial(_read_tensor, file, key)
        for file in files
        for key in file.keys()  # noqa: SIM118 (it is not a dict)
    }
    method = quantisation.get("quant_method")
    for key in list(readers):
        if method == "fp8" and (scales := readers.pop(f"{key}_scale_inv", None)):
            readers[key] = partial(_read_fp8, readers[key], scales, quantisation.get("weight_block_size"))
        elif method == "mxfp4" and key.endswith("_blocks") and f"{key[:-7]}_scales" in readers:
            readers[key[:-7]] = partial(_read_mxfp4, readers.pop(key), readers.pop(f"{key[:-7]}_scales"))
    return _stack_experts(readers)


def _read_tensor(file: Any, key: str) -> Tensor:
    return file.get_tensor(key)


def _read_fp8(read_weight: Reader, read_scales: Reader, block_size: Sequence[int] | None) -> Tensor:
    """Multiplies an FP8 weight [..., outputs, inputs] by its one scale, or by the scale of each 2-D block."""
    weight, scales = read_weight(), read_scales()
    if not (weight.is_floating_point() and scales.is_floating_point()):
        raise TiltError(f"it has {weight.dtype} weights with {scales.dtype} scales, which is not plain FP8")
    matrices = weight.view(-1, *weight.shape[-2:])
    grids = scales.float().view(len(matrices), *(scales.shape[-2:] if scales.numel() > len(matrices) else (1, 1)))
    out = torch.empty_like(matrices, dtype=torch.float16)
    for matrix, grid, result in zip(matrices, grids, out, strict=True):
        if block_size and grid.numel() > 1:
            grid = grid.repeat_interleave(block_size[1], 1)[:, : matrix.shape[1]]
            grid = grid.repeat_interleave(block_size[0], 0)[: len(matrix)]
        result.copy_(matrix.float().mul_(grid))
    return out.view(weight.shape)


def _read_mxfp4(read_blocks: Reader, read_scales: Reader) -> Tensor:
    """Returns [E, inputs, outputs], from bytes [E, outputs, blocks, 16] (low nibble first) and blocks' exponents."""
    blocks, scales = read_blocks(), read_scales()
    values = torch.tensor([*E2M1, *(-x for x in E2M1)], dtype=torch.bfloat16)
    pairs = torch.cartesian_prod(values, values).flip(1).contiguous().view(torch.int32).flatten()  # by byte
    out = torch.empty(*blocks.shape[:-1], 2 * blocks.shape[-1], dtype=torch.bfloat16)
    for packed, exponents, result in zip(blocks, scales, out, strict=True):
        torch.index_select(pairs, 0, packed.flatten().int(), out=result.view(torch.int32).view(-1))
        result.mul_((exponents.float() - 127).exp2().bfloat16()[..., None])
    return out.flatten(2).mT


def _stack_experts(readers: Mapping[str, Reader]) -> WeightSource:
    """Replaces each layer's tensors for single experts with `gate_up_proj` [E, 2 I, H] and `down_proj` [E, H, I]."""
    result: dict[str, Reader] = {}
    layers: dict[str, dict[tuple[int, str], Reader]] = {}
    for key, read in readers.items():
        if match := EXPERT_WEIGHT.fullmatch(key):
            layers.setdefault(match[1], {})[int(match[2]), EXPERT_PARTS.get(match[3], match[3])] = read
        else:
            result[key] = read
    for prefix, weights in layers.items():
        experts = range(max(weights)[0] + 1)
        for name, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            wanted = [(expert, part) for expert in experts for part in parts]
            if missing := [key for key in wanted if key not in weights]:
                raise TiltError("its files lack the weight {}.{}.{}.weight".format(prefix, *missing[0]))
            result[f"{prefix}.{name}"] = partial(_read_experts, [weights[key] for key in wanted], len(experts))
    return result


def _read_experts(readers: Sequence[Reader], num_experts: int) -> Tensor:
    first = readers[0]()
    out = first.new_empty(len(readers), *first.shape)  # filled in place, since `torch.stack` would hold all twice
    for i, read in enumerate(readers):
        out[i] = read() if i else first
    return out.view(num_experts, -1, first.shape[1])
