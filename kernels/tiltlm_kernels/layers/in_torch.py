"""A layer's work as separate operations: each in C where that takes it, and otherwise in torch."""

from functools import partial

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.layers import Heads, Norm, NormBack, Pullback, Shift, Target, in_c, torch_blocks


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32


def add_norm(x: Tensor, added: Tensor | None, norm: Norm, shift: Shift | None = None) -> tuple[Tensor, Tensor]:
    if added is not None and native.takes(x) and x.is_contiguous():
        return x, in_c.add_shift_norm_(x, added, norm, shift) if shift else in_c.add_norm_(x, added, *norm)
    if added is not None:
        x += added
    if shift:
        x = torch_blocks.shifted(x, shift)
    return x, (in_c if native.takes(x) else torch_blocks).norm(x, *norm)


def traced_add_norm(
    x: Tensor, added: Tensor | None, norm: Norm, shift: Shift | None = None
) -> tuple[Tensor, Tensor, NormBack]:
    x = x if added is None else x + added
    x = torch_blocks.shifted(x, shift) if shift else x
    normed, norm_back = _traced_norm(x, norm)

    def back(grad: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor]:
        total = norm_back(grad) if carried is None else carried.add_(norm_back(grad))
        return total, total

    return x, normed, back


def traced_gelu(x: Tensor) -> tuple[Tensor, Pullback]:
    return (in_c.gelu(x), partial(in_c.gelu_back, x)) if native.takes(x) else torch_blocks.traced_gelu(x)


def gated(x: Tensor, gelu: bool = False) -> Tensor:
    return (in_c if native.takes(x) else torch_blocks).gated(x, gelu)


traced_gated = torch_blocks.traced_gated


def turned(qkv: Tensor, heads: Heads, target: Target | None) -> tuple[Tensor, ...]:
    q, k, v = heads.split(qkv)
    if heads.norms:
        q, k = (add_norm(x, None, norm)[1] for x, norm in zip((q, k), heads.norms, strict=True))
    q, k = _rotated(q, k, heads)
    if target:
        kept, size = target.places >= 0, target.keys.shape[3]
        pages, offsets = target.places[kept] // size, target.places[kept] % size
        target.keys[pages, :, :, offsets] = k[kept].to(target.keys.dtype)
        target.values[pages, :, offsets] = v[kept].to(target.values.dtype)
    return q, k, v


def traced_turned(qkv: Tensor, heads: Heads) -> tuple[tuple[Tensor, ...], Pullback]:
    q, k, v = heads.split(qkv)
    if heads.norms:
        (q, q_back), (k, k_back) = map(_traced_norm, (q, k), heads.norms)

    def back(grads: Tensor) -> Tensor:
        if not (heads.rotation or heads.norms):
            return grads.flatten(1)
        q_grad, k_grad, v_grad = heads.split(grads)
        if heads.rotation:
            q_grad, k_grad = (torch_blocks.rotated_back(x, *heads.rotation.factors) for x in (q_grad, k_grad))
        if heads.norms:
            q_grad, k_grad = q_back(q_grad), k_back(k_grad)
        return torch.cat([q_grad, k_grad, v_grad], 1).flatten(1)

    return (*_rotated(q, k, heads), v), back


def _rotated(q: Tensor, k: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    if not heads.rotation:
        return q, k
    rotated, factors = (in_c if native.takes(q) else torch_blocks).rotated, heads.rotation.factors
    return rotated(q, *factors), rotated(k, *factors)


def _traced_norm(x: Tensor, norm: Norm) -> tuple[Tensor, Pullback]:
    if native.takes(x):
        return in_c.norm(x, *norm), partial(in_c.norm_back, x, *norm)
    if norm.bias is None:
        return torch_blocks.traced_rms_norm(x, norm.weight, norm.eps)
    return torch_blocks.traced_layer_norm(x, norm.weight, norm.bias, norm.eps)
