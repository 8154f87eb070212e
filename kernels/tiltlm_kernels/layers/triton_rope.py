"""Triton kernels for the fused QK norm, RoPE and KV cache write, and their backward pass. A row is one token's head."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.layers.triton_norm import load_f32, normalise, normalise_backward, program_tile


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["slot_mapping"])
def rope_kernel(
    qkv: tensor,
    q_weight: tensor,  # this and the next two are None without QK norms
    k_weight: tensor,
    eps: tensor,
    cos: tensor,  # this and the next are None without RoPE
    sin: tensor,
    out: tensor,  # None with neither
    keys: tensor,  # this and the next two are a KVWrite, or None
    values: tensor,
    slot_mapping: tensor,
    num_rows: tensor,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,  # elements from one cache block to the next
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WIDTH: tl.constexpr,  # the head dimension
    BLOCK_N: tl.constexpr,
) -> None:
    """Applies RMSNorm and RoPE to the q and k heads of qkv, and writes the k and v heads to the KV cache."""
    rows, dims, mask = program_tile(num_rows, BLOCK_M, WIDTH, BLOCK_N)
    tokens, heads = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    original, is_qk = load_f32(qkv + rows * WIDTH + dims, mask), heads < HEADS + KV_HEADS
    x, paired_dims = original, _paired_dims(dims, WIDTH)
    if q_weight is not None:
        x_hat, rstd = normalise(original, mask, eps, False, WIDTH)
        x = x_hat * _norm_weights(q_weight, k_weight, heads < HEADS, dims, dims < WIDTH)
    if cos is not None:
        paired = load_f32(qkv + rows * WIDTH + paired_dims, mask)
        if q_weight is not None:
            paired *= rstd * _norm_weights(q_weight, k_weight, heads < HEADS, paired_dims, dims < WIDTH)
        x = _rotate(x, paired, cos, sin, tokens, dims, mask, WIDTH)
    x = tl.where(is_qk, x, original).to(qkv.dtype.element_ty)
    if out is not None:
        tl.store(out + rows * WIDTH + dims, x, mask=mask)
    if slot_mapping is not None:
        slot = tl.load(slot_mapping + tokens, mask=(rows < num_rows) & (heads >= HEADS), other=-1)
        stored, kv_head = mask & (slot >= 0), heads - tl.where(is_qk, HEADS, HEADS + KV_HEADS)
        start = slot // BLOCK_SIZE * BLOCK_STRIDE + kv_head * (WIDTH * BLOCK_SIZE)
        tl.store(keys + start + dims * BLOCK_SIZE + slot % BLOCK_SIZE, x, mask=stored & is_qk)
        tl.store(values + start + slot % BLOCK_SIZE * WIDTH + dims, x, mask=stored & (heads >= HEADS + KV_HEADS))


@triton.jit(do_not_specialize=["num_rows"])
def rope_backward_kernel(
    qkv: tensor,
    q_weight: tensor,
    k_weight: tensor,
    eps: tensor,
    cos: tensor,
    sin: tensor,
    grad: tensor,
    out: tensor,
    num_rows: tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WIDTH: tl.constexpr,  # the head dimension
    BLOCK_N: tl.constexpr,
) -> None:
    """Undoes the rotation on the q and k heads' gradients, then backpropagates through RMSNorm. v's pass through."""
    rows, dims, mask = program_tile(num_rows, BLOCK_M, WIDTH, BLOCK_N)
    tokens, heads = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    dout = load_f32(grad + rows * WIDTH + dims, mask)
    dx = dout
    if cos is not None:
        paired = load_f32(grad + rows * WIDTH + _paired_dims(dims, WIDTH), mask)
        dx = _rotate(dout, -paired, cos, sin, tokens, dims, mask, WIDTH)
    if q_weight is not None:
        x_hat, rstd = normalise(load_f32(qkv + rows * WIDTH + dims, mask), mask, eps, False, WIDTH)
        dx *= _norm_weights(q_weight, k_weight, heads < HEADS, dims, dims < WIDTH)
        dx = normalise_backward(dx, x_hat, rstd, False, WIDTH)
    tl.store(out + rows * WIDTH + dims, tl.where(heads < HEADS + KV_HEADS, dx, dout), mask=mask)


@triton.jit
def _paired_dims(dims: tensor, WIDTH: tl.constexpr) -> tensor:
    """Returns the dimension that RoPE rotates with each of `dims`, half a head away."""
    return dims + tl.where(dims < WIDTH // 2, WIDTH // 2, -(WIDTH // 2))


@triton.jit
def _rotate(
    x: tensor, paired: tensor, cos: tensor, sin: tensor, tokens: tensor, dims: tensor, mask: tensor, WIDTH: tl.constexpr
) -> tensor:
    """Returns x * cos + rotate_half(x) * sin. `paired` is x at the paired dimensions."""
    offsets = tokens * (WIDTH // 2) + dims % (WIDTH // 2)
    rotated_half = tl.where(dims < WIDTH // 2, -paired, paired)
    return x * load_f32(cos + offsets, mask) + rotated_half * load_f32(sin + offsets, mask)


@triton.jit
def _norm_weights(q_weight: tensor, k_weight: tensor, is_query: tensor, dims: tensor, mask: tensor) -> tensor:
    return tl.where(is_query, load_f32(q_weight + dims, mask), load_f32(k_weight + dims, mask))
