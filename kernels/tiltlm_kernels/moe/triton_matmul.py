"""The Triton kernel for the experts' products, with plain or quantised weights, forward and backward."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.attention.triton_common import dot
from tiltlm_kernels.quantised.in_triton import BLOCK, load_weights

TILE_GROUP = tl.constexpr(8)  # tiles of rows that run together, so that they find the same weights in the L2 cache


@triton.jit
def grouped_matmul_kernel(
    x: tensor,
    values: tensor,  # all experts' weights, plain or quantised
    scales: tensor,  # None if they are plain
    zero_points: tensor,  # None unless they have 4 bits
    bias: tensor,  # or None
    starts: tensor,
    tokens: tensor,  # None if x has the sorted rows
    out: tensor,
    EXPERTS: tl.constexpr,
    X_WIDTH: tl.constexpr,  # at most INPUTS
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,  # an expert's weight is then stored as [INPUTS, OUTPUTS]
    BLOCK_E: tl.constexpr,  # EXPERTS, rounded up to a power of two
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes one [BLOCK_M, BLOCK_N] tile of one expert's product. A program past the last tile does nothing."""
    tile, experts = tl.program_id(2) * TILE_GROUP + tl.program_id(0), tl.arange(0, BLOCK_E)
    firsts = tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    tile_counts = tl.cdiv(tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0) - firsts, BLOCK_M)
    passed = tl.cumsum(tile_counts, 0) <= tile  # the experts whose tiles all come before this one
    expert = tl.sum(passed.to(tl.int64))
    if expert >= EXPERTS:
        return
    first_row = tl.load(starts + expert) + (tile - tl.sum(tl.where(passed, tile_counts, 0))) * BLOCK_M
    rows = (first_row.to(tl.int64) + tl.arange(0, BLOCK_M))[:, None]
    in_expert = rows < tl.load(starts + expert + 1)
    x += (rows if tokens is None else tl.load(tokens + rows, mask=in_expert, other=0).to(tl.int64)) * X_WIDTH
    if scales is None:
        values += expert * OUTPUTS * INPUTS
    else:
        first_scale = expert * (INPUTS if TRANSPOSED else OUTPUTS) * tl.cdiv(OUTPUTS if TRANSPOSED else INPUTS, BLOCK)
        values += first_scale * (BLOCK if zero_points is None else BLOCK // 2)
        scales += first_scale
        if zero_points is not None:
            zero_points += first_scale
    dtype: tl.constexpr = out.dtype.element_ty
    columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(X_WIDTH, BLOCK_K)):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)
        if scales is None:  # 32 bits hold an offset within one expert
            offsets = k[:, None] * OUTPUTS + columns if TRANSPOSED else k[:, None] + columns * INPUTS
            weights = tl.load(values + offsets, mask=(k[:, None] < INPUTS) & (columns < OUTPUTS), other=0).to(dtype)
        else:
            weights = load_weights(
                values,
                scales,
                zero_points,
                step,
                tl.program_id(1),
                INPUTS,
                OUTPUTS,
                BLOCK_K,
                BLOCK_N,
                TRANSPOSED,
                dtype,
            )
        x_tile = tl.load(x + k[None, :], mask=in_expert & (k[None, :] < X_WIDTH), other=0)
        acc += dot(x_tile, weights, dtype == tl.float32)
    if bias is not None:
        acc += tl.load(bias + expert * OUTPUTS + columns, mask=columns < OUTPUTS, other=0).to(tl.float32)
    tl.store(out + rows * OUTPUTS + columns, acc, mask=in_expert & (columns < OUTPUTS))
