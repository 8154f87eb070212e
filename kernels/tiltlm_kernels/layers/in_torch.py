"""A layer's work as separate operations: each in C where that takes it, and otherwise in torch.

For the C loops, weights are contiguous and of x's type, and gradients are float32.
"""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.layers import Backward, KVWrite, Norm, NormBackward, QKVLayout, Rope, SteeringArgs, torch_blocks


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32


def add_norm(x: Tensor, added: Tensor | None, norm: Norm, shift: SteeringArgs | None = None) -> tuple[Tensor, Tensor]:
    if added is not None and native.takes(x) and x.is_contiguous():
        out = x.new_empty(x.shape)
        if not shift:
            return x, _by_row("add_norm", x, out, norm, added)
        directions, terms, count, owners, positions = shift
        tensors = [x, norm.weight, norm.bias, added.contiguous(), out, directions, terms, owners, positions]
        native.call("add_shift_norm", tensors, [*x.shape, directions.stride(0), terms.shape[1], count], norm.eps)
        return x, out
    if added is not None:
        x += added
    if shift:
        x = torch_blocks.apply_steering(x, shift)
    return x, _by_row("norm", x, x.new_empty(x.shape), norm) if native.takes(x) else torch_blocks.norm(x, *norm)


def add_norm_vjp(
    x: Tensor, added: Tensor | None, norm: Norm, shift: SteeringArgs | None = None
) -> tuple[Tensor, Tensor, NormBackward]:
    x = x if added is None else x + added
    x = torch_blocks.apply_steering(x, shift) if shift else x
    normed, norm_back = _traced_norm(x, norm)

    def back(grad: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor]:
        total = norm_back(grad) if carried is None else carried.add_(norm_back(grad))
        return total, total

    return x, normed, back


def gelu_vjp(x: Tensor) -> tuple[Tensor, Backward]:
    if not native.takes(x):
        return torch_blocks.gelu_vjp(x)
    out = _by_row("gelu", x, x.new_empty(x.shape))
    return out, lambda grad: _by_row("gelu_back", x, x.new_empty(x.shape), second=grad)  # in the next product's type


def gated_activation(x: Tensor, gelu: bool = False) -> Tensor:
    if not native.takes(x):
        return torch_blocks.gated_activation(x, gelu)
    return _by_row("gelu_gated" if gelu else "gated", x, x.new_empty(len(x), x.shape[1] // 2))


gated_activation_vjp = torch_blocks.gated_activation_vjp


def apply_rope(qkv: Tensor, heads: QKVLayout, target: KVWrite | None) -> tuple[Tensor, ...]:
    q, k, v = heads.split(qkv)
    if heads.norms:
        q, k = (add_norm(x, None, norm)[1] for x, norm in zip((q, k), heads.norms, strict=True))
    if heads.rotation:
        q, k = _rotated(q, heads.rotation), _rotated(k, heads.rotation)
    if target:
        kept, size = target.places >= 0, target.keys.shape[3]
        pages, offsets = target.places[kept] // size, target.places[kept] % size
        target.keys[pages, :, :, offsets] = k[kept].to(target.keys.dtype)
        target.values[pages, :, offsets] = v[kept].to(target.values.dtype)
    return q, k, v


def apply_rope_vjp(qkv: Tensor, heads: QKVLayout) -> tuple[tuple[Tensor, ...], Backward]:
    q, k, v = heads.split(qkv)
    if heads.norms:
        (q, q_back), (k, k_back) = map(_traced_norm, (q, k), heads.norms)
    if heads.rotation:
        q, k = _rotated(q, heads.rotation), _rotated(k, heads.rotation)

    def back(grads: Tensor) -> Tensor:
        if not (heads.rotation or heads.norms):
            return grads.flatten(1)
        q_grad, k_grad, v_grad = heads.split(grads)
        if heads.rotation:
            q_grad, k_grad = (torch_blocks.rotated(x, *heads.rotation.factors, sign=-1) for x in (q_grad, k_grad))
        if heads.norms:
            q_grad, k_grad = q_back(q_grad), k_back(k_grad)
        return torch.cat([q_grad, k_grad, v_grad], 1).flatten(1)

    return (q, k, v), back


def _rotated(x: Tensor, rotation: Rope) -> Tensor:
    if not native.takes(x):
        return torch_blocks.rotated(x, *rotation.factors)
    (tokens, heads, dim), out = x.shape, x.new_empty(x.shape)
    x = x if x.stride()[1:] == (dim, 1) else x.contiguous()
    native.call("rotated", [x, *rotation.factors, None, out], [tokens, heads * dim, x.stride(0), dim], 0)
    return out


def _traced_norm(x: Tensor, norm: Norm) -> tuple[Tensor, Backward]:
    if native.takes(x):
        out = _by_row("norm", x, x.new_empty(x.shape), norm)
        return out, lambda grad: _by_row("norm_back", x, x.new_empty(x.shape, dtype=torch.float32), norm, grad)
    if norm.bias is None:
        return torch_blocks.traced_rms_norm(x, norm.weight, norm.eps)
    return torch_blocks.traced_layer_norm(x, norm.weight, norm.bias, norm.eps)


def _by_row(name: str, x: Tensor, out: Tensor, norm: Norm | None = None, second: Tensor | None = None) -> Tensor:
    """Fills `out` by that loop of layers.c. `second` is the output's gradient, or what is added to x in place."""
    (weight, bias, eps), width = norm or (None, None, 0), out.shape[-1]
    tensors = [x.contiguous(), weight, bias, None if second is None else second.contiguous(), out]
    native.call(name, tensors, [out.numel() // width, width, x.shape[-1], 0], eps)
    return out
