"""The Triton kernel for one step of the gated delta rule."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.gated_delta.triton_common import (
    find_state,
    gated_norm,
    head_parts,
    l2_norm,
    load_gates,
    load_window,
    silu,
    store_history,
)


@triton.jit
def convolve_window(
    window: tensor, part: tl.tuple, weight: tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr
) -> tensor:
    """Returns the SiLU of the convolution of one window, as [1, BLOCK]."""
    taps, dims = tl.arange(0, window.shape[0])[:, None], tl.arange(0, window.shape[1])[None, :]
    weights = tl.load(weight + taps * CHANNELS + part[0] + dims, mask=(taps < WIDTH) & (dims < part[2]), other=0)
    return silu(tl.sum(window * weights, 0))[None, :]


@triton.jit(
    do_not_specialize=["index_stride", "updates_state"],
    do_not_specialize_on_alignment=["indices", "rows", "positions"],
)
def delta_step_kernel(
    x: tensor,
    x_stride: tensor,
    states: tensor,
    state_stride: tensor,
    indices: tensor,
    index_stride: tensor,
    rows: tensor,
    positions: tensor,
    updates_state: tensor,
    weights: tl.tuple,  # the four tensors of `GatedDeltaParams`
    eps: tensor,
    out: tensor,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # of the convolution
    BLOCK_W: tl.constexpr,  # WIDTH, rounded up to a power of two
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program takes one token and one value head, whose whole state it holds in registers."""
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    k_dims, v_dims = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_V)[None, :]
    position = tl.load(positions + token)
    out += (token * V_HEADS + head) * V_DIM
    if position < 0:
        tl.store(out + v_dims, 0.0, mask=v_dims < V_DIM)
        return
    state = find_state((states, state_stride, indices, index_stride), tl.load(rows + token), head)
    offsets, mask = k_dims * V_DIM + v_dims, (k_dims < K_DIM) & (v_dims < V_DIM)
    S = tl.load(state + offsets, mask=mask & (k_dims < tl.where(position > 0, K_DIM, 0)), other=0)

    conv_weight, A_log, dt_bias, norm_weight = weights
    x += token * x_stride
    history, history_stride = state + K_DIM * V_DIM, 2 * K_DIM + V_DIM
    conv = x, x_stride, history, history_stride, position
    q_part, k_part, v_part = head_parts(head, K_HEADS, V_HEADS, K_DIM, V_DIM)
    q_window = load_window(conv, q_part, 0, WIDTH, BLOCK_W, BLOCK_K)
    k_window = load_window(conv, k_part, 0, WIDTH, BLOCK_W, BLOCK_K)
    v_window = load_window(conv, v_part, 0, WIDTH, BLOCK_W, BLOCK_V)
    q = l2_norm(convolve_window(q_window, q_part, conv_weight, CHANNELS, WIDTH)) * K_DIM**-0.5
    k = l2_norm(convolve_window(k_window, k_part, conv_weight, CHANNELS, WIDTH))
    v = convolve_window(v_window, v_part, conv_weight, CHANNELS, WIDTH)
    g, beta = load_gates(x + CHANNELS + V_HEADS * V_DIM + head, position >= 0, A_log + head, dt_bias + head, V_HEADS)
    z = tl.load(x + CHANNELS + head * V_DIM + v_dims, mask=v_dims < V_DIM, other=0)

    S *= tl.exp(g)
    S += tl.trans(k) * (beta * (v - tl.sum(tl.trans(k) * S, 0)[None, :]))
    o = tl.sum(tl.trans(q) * S, 0)[None, :]
    tl.store(out + v_dims, gated_norm(o, z, norm_weight, eps, V_DIM), mask=v_dims < V_DIM)
    if updates_state != 0:
        tl.debug_barrier()  # other threads may not yet have read what this overwrites
        tl.store(state + offsets, S, mask=mask)
        store_history(q_window, q_part, history, history_stride, WIDTH)
        store_history(k_window, k_part, history, history_stride, WIDTH)
        store_history(v_window, v_part, history, history_stride, WIDTH)
