"""A layer's work in Triton: one launch between each two products. Arithmetic is float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.backends import cdiv, launch, power_of_two
from tiltlm_kernels.layers import Backward, KVWrite, Norm, NormBackward, QKVLayout, SteeringArgs
from tiltlm_kernels.layers.triton_activation import BLOCK, activation_kernel
from tiltlm_kernels.layers.triton_norm import norm_back_kernel, norm_kernel
from tiltlm_kernels.layers.triton_rotary import rotary_back_kernel, rotary_kernel

FEWEST_NUMBERS = 1024  # a program takes as many rows as make this many


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """bfloat16 has float32's range, so its gradients need no conversion around a product."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def add_norm(x: Tensor, added: Tensor | None, norm: Norm, shift: SteeringArgs | None = None) -> tuple[Tensor, Tensor]:
    total, out = None if added is None else torch.empty_like(x), torch.empty_like(x)
    strides = (shift.directions.stride(0), shift.terms.stride(0)) if shift else (0, 0)
    _by_rows(norm_kernel, x, *x.shape, x, added, *norm, total, out, *shift or (None, None, 0, None, None), *strides)
    return x if total is None else total, out


def add_norm_vjp(
    x: Tensor, added: Tensor | None, norm: Norm, shift: SteeringArgs | None = None
) -> tuple[Tensor, Tensor, NormBackward]:
    x, normed = add_norm(x, added, norm, shift)

    def back(grad: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor]:
        total = torch.empty_like(x, dtype=torch.float32)
        narrow = torch.empty_like(x) if gradient_dtype(x.dtype) != total.dtype else None
        _by_rows(norm_back_kernel, x, *x.shape, x, *norm, grad, carried, total, narrow)
        return total, total if narrow is None else narrow

    return x, normed, back


def gelu_vjp(x: Tensor) -> tuple[Tensor, Backward]:
    return _activation(x, False, True, None), partial(_activation, x, False, True)


def gated_activation(x: Tensor, gelu: bool = False) -> Tensor:
    return _activation(x, True, gelu, None)


def gated_activation_vjp(x: Tensor, gelu: bool = False) -> tuple[Tensor, Backward]:
    return gated_activation(x, gelu), partial(_activation, x, True, gelu)


def apply_rope(qkv: Tensor, heads: QKVLayout, target: KVWrite | None) -> tuple[Tensor, ...]:
    out = torch.empty_like(qkv) if heads.rotation or heads.norms else None
    if target or out is not None:
        _by_heads(rotary_kernel, qkv, heads, out, *target or [None] * 3, PAGE=target.keys.shape[3] if target else 0)
    return heads.split(qkv if out is None else out)


def apply_rope_vjp(qkv: Tensor, heads: QKVLayout) -> tuple[tuple[Tensor, ...], Backward]:
    def back(grads: Tensor) -> Tensor:
        if not (heads.rotation or heads.norms):
            return grads.flatten(1)
        _by_heads(rotary_back_kernel, qkv, heads, grads, out := grads.new_empty(qkv.shape))
        return out

    return apply_rope(qkv, heads, None), back


def _activation(x: Tensor, gate: bool, gelu: bool, grad: Tensor | None) -> Tensor:
    width = x.shape[1] // (2 if gate else 1)
    out = x.new_empty(len(x), width) if grad is None else grad.new_empty(x.shape)
    grid = (cdiv(len(x) * width, BLOCK.value),)
    launch(activation_kernel, grid, x, x, grad, out, len(x), WIDTH=width, GATED=gate, GELU=gelu)
    return out


def _by_heads(kernel: Any, qkv: Tensor, heads: QKVLayout, *arguments: Any, **constants: int) -> None:
    (q_heads, kv_heads, _), norms, rotation = heads.counts, heads.norms, heads.rotation
    weights = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, None)
    waves = (*rotation.waves, float(rotation.scale)) if rotation else (None, None, None)
    constants |= {"HEADS": q_heads, "KV_HEADS": kv_heads}
    _by_rows(kernel, qkv, len(qkv) * sum(heads.counts), heads.dim, qkv, *weights, *waves, *arguments, **constants)


def _by_rows(kernel: Any, like: Tensor, rows: int, width: int, *arguments: Any, **constants: int) -> None:
    columns = power_of_two(width)
    each, warps = max(FEWEST_NUMBERS // columns, 1), min(max(columns // 256, 4), 16)
    constants |= {"ROWS": each, "WIDTH": width, "COLUMNS": columns, "num_warps": warps}
    launch(kernel, (cdiv(rows, each),), like, *arguments, rows, **constants)
