"""Norms, activations and RoPE without Triton: in C where that is supported, and otherwise in torch operations.

For the C kernels, weights are contiguous and of x's dtype, and gradients are float32.
"""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.layers import Backward, KVWrite, Norm, NormBackward, QKVLayout, Rope, SteeringArgs, torch_ops


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32  # this backend's backward passes take float32 gradients, whatever the model's `dtype`


def add_norm(
    x: Tensor, branch: Tensor | None, norm: Norm, steering: SteeringArgs | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the residual x + branch, plus any steering vectors, and its LayerNorm or RMSNorm. It may overwrite x."""
    if branch is not None and native.supports(x) and x.is_contiguous():
        out = x.new_empty(x.shape)
        if not steering:
            return x, _run_in_c("add_norm", x, out, norm, branch)
        directions, terms, num_terms, slots, positions, conditions = steering
        *probes, layer = conditions or (None, None, None, 0)
        tensors = [x, norm.weight, norm.bias, branch.contiguous(), out, directions, terms, slots, positions, *probes]
        sizes = [*x.shape, directions.stride(0), terms.shape[1], num_terms, layer]
        native.call("add_steer_norm", tensors, sizes, norm.eps)
        return x, out
    if branch is not None:
        x += branch
    if steering:
        torch_ops.read_probes(x, steering)
        x = torch_ops.apply_steering(x, steering)
    return x, _run_in_c("norm", x, x.new_empty(x.shape), norm) if native.supports(x) else torch_ops.norm(x, *norm)


def add_norm_vjp(
    x: Tensor, branch: Tensor | None, norm: Norm, steering: SteeringArgs | None = None
) -> tuple[Tensor, Tensor, NormBackward]:
    """Returns the residual x + branch after steering, its norm, and a backward pass from the norm to that sum."""
    x = x if branch is None else x + branch
    x = torch_ops.apply_steering(x, steering) if steering else x
    normed, norm_backward = _norm_vjp(x, norm)

    def backward(grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor, Tensor]:
        total = norm_backward(grad) if residual_grad is None else residual_grad.add_(norm_backward(grad))
        return total, total  # in float32 and in the matmuls' gradient dtype, which here is float32 too

    return x, normed, backward


def gelu_vjp(x: Tensor) -> tuple[Tensor, Backward]:
    if not native.supports(x):
        return torch_ops.gelu_vjp(x)
    out = _run_in_c("gelu", x, x.new_empty(x.shape))
    # The gradient comes out in x's dtype, since a matmul reads it next.
    return out, lambda grad: _run_in_c("gelu_backward", x, x.new_empty(x.shape), operand=grad)


def gated_activation(x: Tensor, gelu: bool = False) -> Tensor:
    if not native.supports(x):
        return torch_ops.gated_activation(x, gelu)
    return _run_in_c("gelu_and_mul" if gelu else "silu_and_mul", x, x.new_empty(len(x), x.shape[1] // 2))


gated_activation_vjp = torch_ops.gated_activation_vjp


def apply_rope(qkv: Tensor, layout: QKVLayout, kv_write: KVWrite | None) -> tuple[Tensor, ...]:
    """Splits qkv into q, k and v, applies the QK norms and RoPE, and stores k and v if there is a `kv_write`."""
    q, k, v = layout.split(qkv)
    if layout.qk_norms:
        q, k = (add_norm(x, None, norm)[1] for x, norm in zip((q, k), layout.qk_norms, strict=True))
    if layout.rope:
        q, k = _rotate(q, layout.rope), _rotate(k, layout.rope)
    if kv_write:
        stored, size = kv_write.slot_mapping >= 0, kv_write.keys.shape[3]
        blocks, offsets = kv_write.slot_mapping[stored] // size, kv_write.slot_mapping[stored] % size
        kv_write.keys[blocks, :, :, offsets] = k[stored].to(kv_write.keys.dtype)
        kv_write.values[blocks, :, offsets] = v[stored].to(kv_write.values.dtype)
    return q, k, v


def apply_rope_vjp(qkv: Tensor, layout: QKVLayout) -> tuple[tuple[Tensor, ...], Backward]:
    q, k, v = layout.split(qkv)
    if layout.qk_norms:
        (q, q_backward), (k, k_backward) = map(_norm_vjp, (q, k), layout.qk_norms)
    if layout.rope:
        q, k = _rotate(q, layout.rope), _rotate(k, layout.rope)

    def backward(grads: Tensor) -> Tensor:
        if not (layout.rope or layout.qk_norms):
            return grads.flatten(1)
        dq, dk, dv = layout.split(grads)
        if layout.rope:
            dq, dk = (torch_ops.rotate(x, *layout.rope.full_cos_sin, sign=-1) for x in (dq, dk))
        if layout.qk_norms:
            dq, dk = q_backward(dq), k_backward(dk)
        return torch.cat([dq, dk, dv], 1).flatten(1)

    return (q, k, v), backward


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    if not native.supports(x):
        return torch_ops.rotate(x, *rope.full_cos_sin)
    (tokens, heads, dim), out = x.shape, x.new_empty(x.shape)
    x = x if x.stride()[1:] == (dim, 1) else x.contiguous()
    native.call("rope", [x, *rope.full_cos_sin, None, out], [tokens, heads * dim, x.stride(0), dim], 0)
    return out


def _norm_vjp(x: Tensor, norm: Norm) -> tuple[Tensor, Backward]:
    if native.supports(x):
        out = _run_in_c("norm", x, x.new_empty(x.shape), norm)
        return out, lambda grad: _run_in_c("norm_backward", x, x.new_empty(x.shape, dtype=torch.float32), norm, grad)
    if norm.bias is None:
        return torch_ops.rms_norm_vjp(x, norm.weight, norm.eps)
    return torch_ops.layer_norm_vjp(x, norm.weight, norm.bias, norm.eps)


def _run_in_c(name: str, x: Tensor, out: Tensor, norm: Norm | None = None, operand: Tensor | None = None) -> Tensor:
    """Fills `out` with that kernel of layers.c. `operand` is the output's gradient, or a branch to add to x."""
    (weight, bias, eps), width = norm or (None, None, 0), out.shape[-1]
    tensors = [x.contiguous(), weight, bias, None if operand is None else operand.contiguous(), out]
    native.call(name, tensors, [out.numel() // width, width, x.shape[-1], 0], eps)
    return out
