"""The Triton backend for norms, activations and RoPE: one launch between each two matmuls, in float32 arithmetic."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels.backends import cdiv, launch, next_power_of_2
from tiltlm_kernels.layers import Backward, KVWrite, Norm, NormBackward, QKVLayout, SteeringArgs, torch_ops
from tiltlm_kernels.layers.triton_norm import load_f32, norm_backward_kernel, norm_kernel
from tiltlm_kernels.layers.triton_rope import rope_backward_kernel, rope_kernel

MIN_PROGRAM_ELEMENTS = 1024  # a program takes as many rows as reach this
ACTIVATION_BLOCK = tl.constexpr(1024)
GELU_A, GELU_B = tl.constexpr(torch_ops.GELU_A), tl.constexpr(torch_ops.GELU_B)


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns bfloat16 for a bfloat16 model, since that has float32's range, and otherwise float32."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def add_norm(
    x: Tensor, branch: Tensor | None, norm: Norm, steering: SteeringArgs | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the residual x + branch, plus any steering vectors, and its LayerNorm or RMSNorm, in one launch."""
    total, out = None if branch is None else torch.empty_like(x), torch.empty_like(x)
    strides = (steering.directions.stride(0), steering.terms.shape[1]) if steering else (0, 0)
    *terms, conditions = steering or (None, None, 0, None, None, None)
    steering_args = *terms, *(conditions or (None, None, None, 0)), *strides
    _launch_rows(norm_kernel, x, *x.shape, x, branch, *norm, total, out, *steering_args)
    return x if total is None else total, out


def add_norm_vjp(
    x: Tensor, branch: Tensor | None, norm: Norm, steering: SteeringArgs | None = None
) -> tuple[Tensor, Tensor, NormBackward]:
    x, normed = add_norm(x, branch, norm, steering)

    def backward(grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor, Tensor]:
        total = torch.empty_like(x, dtype=torch.float32)
        total_cast = torch.empty_like(x) if gradient_dtype(x.dtype) != total.dtype else None
        _launch_rows(norm_backward_kernel, x, *x.shape, x, *norm, grad, residual_grad, total, total_cast)
        return total, total if total_cast is None else total_cast  # for the residual stream, and for the next matmul

    return x, normed, backward


def gelu_vjp(x: Tensor) -> tuple[Tensor, Backward]:
    return _activation(x, gated=False, gelu=True, grad=None), partial(_activation, x, False, True)


def gated_activation(x: Tensor, gelu: bool = False) -> Tensor:
    return _activation(x, gated=True, gelu=gelu, grad=None)


def gated_activation_vjp(x: Tensor, gelu: bool = False) -> tuple[Tensor, Backward]:
    return gated_activation(x, gelu), partial(_activation, x, True, gelu)


def apply_rope(qkv: Tensor, layout: QKVLayout, kv_write: KVWrite | None) -> tuple[Tensor, ...]:
    """Returns q, k and v after any QK norms and RoPE. The same launch stores k and v if there is a `kv_write`."""
    out = torch.empty_like(qkv) if layout.rope or layout.qk_norms else None
    if kv_write or out is not None:
        size, stride = (kv_write.keys.shape[3], kv_write.keys.stride(0)) if kv_write else (0, 0)
        _launch_heads(rope_kernel, qkv, layout, out, *kv_write or [None] * 3, BLOCK_SIZE=size, BLOCK_STRIDE=stride)
    return layout.split(qkv if out is None else out)


def apply_rope_vjp(qkv: Tensor, layout: QKVLayout) -> tuple[tuple[Tensor, ...], Backward]:
    def backward(grads: Tensor) -> Tensor:
        if not (layout.rope or layout.qk_norms):
            return grads.flatten(1)
        _launch_heads(rope_backward_kernel, qkv, layout, grads, out := grads.new_empty(qkv.shape))
        return out

    return apply_rope(qkv, layout, None), backward


def _activation(x: Tensor, gated: bool, gelu: bool, grad: Tensor | None) -> Tensor:
    """Runs the activation's forward pass, or its backward pass if `grad` is given."""
    width = x.shape[1] // (2 if gated else 1)
    out = x.new_empty(len(x), width) if grad is None else grad.new_empty(x.shape)
    grid = (cdiv(len(x) * width, ACTIVATION_BLOCK.value),)
    launch(activation_kernel, grid, x, x, grad, out, len(x), WIDTH=width, GATED=gated, GELU=gelu)
    return out


def _launch_heads(kernel: Any, qkv: Tensor, layout: QKVLayout, *arguments: Any, **constants: int) -> None:
    """Launches a RoPE kernel with one row for each head of each token."""
    (q_heads, kv_heads, _), qk_norms, rope = layout.num_heads, layout.qk_norms, layout.rope
    weights = (qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else (None, None, None)
    cos_sin = rope.cos_sin if rope else (None, None)
    constants |= {"HEADS": q_heads, "KV_HEADS": kv_heads}
    rows = len(qkv) * sum(layout.num_heads)
    _launch_rows(kernel, qkv, rows, layout.head_dim, qkv, *weights, *cos_sin, *arguments, **constants)


def _launch_rows(kernel: Any, x: Tensor, rows: int, width: int, *arguments: Any, **constants: int) -> None:
    """Launches a kernel over a [rows, width] matrix, with a tile of whole rows for each program."""
    block_n = next_power_of_2(width)
    block_m, warps = max(MIN_PROGRAM_ELEMENTS // block_n, 1), min(max(block_n // 256, 4), 16)
    constants |= {"BLOCK_M": block_m, "WIDTH": width, "BLOCK_N": block_n, "num_warps": warps}
    launch(kernel, (cdiv(rows, block_m),), x, *arguments, rows, **constants)


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    x: tensor,  # [rows, WIDTH], or twice as wide if it is gated
    grad: tensor,  # the output's gradient; None in the forward pass
    out: tensor,
    rows: tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    """Computes SiLU or the tanh GELU, plain or gated, or its input's gradient if `grad` is given."""
    out_offsets = tl.program_id(0).to(tl.int64) * ACTIVATION_BLOCK + tl.arange(0, ACTIVATION_BLOCK)
    mask, offsets, up = out_offsets < rows.to(tl.int64) * WIDTH, out_offsets, 1.0
    if GATED:
        offsets = out_offsets // WIDTH * (2 * WIDTH) + out_offsets % WIDTH
        up = load_f32(x + offsets + WIDTH, mask)
    z = load_f32(x + offsets, mask)
    # Either activation is z * sigmoid(f(z)). `derivative` is that of f.
    if GELU:
        sigmoid, derivative = tl.sigmoid(z * (GELU_A + GELU_B * z * z)), GELU_A + 3 * GELU_B * z * z
    else:
        sigmoid, derivative = tl.sigmoid(z), 1.0
    if grad is None:
        tl.store(out + out_offsets, z * sigmoid * up, mask=mask)
    else:
        dout = load_f32(grad + out_offsets, mask)
        tl.store(out + offsets, dout * up * sigmoid * (1 + (1 - sigmoid) * z * derivative), mask=mask)
        if GATED:
            tl.store(out + offsets + WIDTH, dout * z * sigmoid, mask=mask)
