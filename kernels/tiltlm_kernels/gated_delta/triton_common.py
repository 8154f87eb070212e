"""Triton device functions for a value head's work before and after the delta rule.

`conv` holds what the convolution reads: x at a first token and its row stride; the history in the state before that
token and its row stride; and how many earlier tokens exist. A `part` is a head's q, k or v, from `head_parts`.
"""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels import gated_delta

L2_EPS = tl.constexpr(gated_delta.L2_EPS)


@triton.jit
def head_parts(
    head: tensor, K_HEADS: tl.constexpr, V_HEADS: tl.constexpr, K_DIM: tl.constexpr, V_DIM: tl.constexpr
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """For a value head's q, k and v: its first column in x, its first column in the state's history, and its size."""
    q = head // (V_HEADS // K_HEADS) * K_DIM
    return (q, 0, K_DIM), (K_HEADS * K_DIM + q, K_DIM, K_DIM), (2 * K_HEADS * K_DIM + head * V_DIM, 2 * K_DIM, V_DIM)


@triton.jit
def find_state(cache: tl.tuple, row: tensor, head: tensor) -> tensor:
    """Returns a pointer to a head's state. For a row of -1 it is valid, but must not be used."""
    states, state_stride, indices, index_stride = cache
    return states + tl.load(indices + row * index_stride + head, mask=row >= 0, other=0) * state_stride


@triton.jit
def load_inputs(
    conv: tl.tuple, part: tl.tuple, offsets: tensor, mask: tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tensor:
    """Loads the convolution's inputs at `offsets` from the first token. Negative ones are in the state's history."""
    x, x_stride, history, history_stride, num_earlier = conv
    column, history_column, size = part
    dims, offsets = tl.arange(0, BLOCK)[None, :], offsets[:, None]
    mask = mask[:, None] & (dims < size)
    new = tl.load(x + offsets.to(tl.int64) * x_stride + column + dims, mask=mask & (offsets >= 0), other=0)
    history += (WIDTH - 1 + offsets) * history_stride + history_column + dims
    return new.to(tl.float32) + tl.load(history, mask=mask & (offsets < 0) & (offsets >= -num_earlier), other=0)


@triton.jit
def load_window(
    conv: tl.tuple, part: tl.tuple, last: tensor, WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK: tl.constexpr
) -> tensor:
    """Loads the WIDTH inputs that end at offset `last`, as [BLOCK_W, BLOCK]."""
    taps = tl.arange(0, BLOCK_W)
    return load_inputs(conv, part, taps + (last - WIDTH + 1), taps < WIDTH, WIDTH, BLOCK)


@triton.jit
def store_history(window: tensor, part: tl.tuple, history: tensor, stride: tensor, WIDTH: tl.constexpr) -> None:
    """Stores a window without its oldest row. If it came from this `history`, a barrier must lie between."""
    taps, dims = tl.arange(0, window.shape[0])[:, None], tl.arange(0, window.shape[1])[None, :]
    mask = (taps > 0) & (taps < WIDTH) & (dims < part[2])
    tl.store(history + (taps - 1) * stride + part[1] + dims, window, mask=mask)


@triton.jit
def silu(x: tensor) -> tensor:
    return x * tl.sigmoid(x)


@triton.jit
def l2_norm(x: tensor) -> tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + L2_EPS)[:, None]


@triton.jit
def load_gates(b: tensor, mask: tensor, A_log: tensor, dt_bias: tensor, V_HEADS: tl.constexpr) -> tuple[tensor, tensor]:
    """Returns the log decay and beta, from pointers to a head's b in x and to its parameters. Masked ones are 0."""
    a = tl.load(b + V_HEADS, mask=mask, other=0).to(tl.float32) + tl.load(dt_bias)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))  # log1p
    beta = tl.sigmoid(tl.load(b, mask=mask, other=0).to(tl.float32))
    return tl.where(mask, -tl.exp(tl.load(A_log)) * softplus, 0), tl.where(mask, beta, 0)


@triton.jit
def gated_norm(o: tensor, z: tensor, weight: tensor, eps: tensor, V_DIM: tl.constexpr) -> tensor:
    """Returns the RMSNorm of each row of `o`, times silu(z)."""
    dims, z = tl.arange(0, o.shape[1])[None, :], z.to(tl.float32)
    normed = o * tl.rsqrt(tl.sum(o * o, 1) / V_DIM + eps)[:, None]
    return normed * tl.load(weight + dims, mask=dims < V_DIM, other=0) * silu(z)
