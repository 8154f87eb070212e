"""Triton device functions that the attention kernels share: dot products, scores, and addressing of the KV cache."""

import triton
import triton.language as tl
from triton.language import tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2, for `exp2`


@triton.jit
def dot(a: tensor, b: tensor, IEEE: tl.constexpr) -> tensor:
    """Returns a @ b. Float32 operands are rounded to tf32, unless IEEE is set, as it is for a float32 model."""
    if INTERPRETED:  # Triton's interpreter gets bfloat16 arithmetic wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision="ieee" if IEEE else "tf32")


@triton.jit
def log2_scores(qk: tensor, scale: tensor, SOFTCAP: tl.constexpr) -> tuple[tensor, tensor]:
    """Returns scaled, soft-capped scores in base 2, and the derivative of the natural-log scores by `qk`."""
    if SOFTCAP > 0:
        tanh = 1 - 2 / (1 + tl.exp2(qk * (scale * (2 * LOG2_E / SOFTCAP))))
        scores, derivative = tanh * (SOFTCAP * LOG2_E), (1 - tanh * tanh) * scale
    else:
        scores, derivative = qk * (scale * LOG2_E), scale
    return scores, derivative


@triton.jit
def kv_offsets(
    block_table: tensor,  # the sequence's row of the block tables
    kv_head: tensor,
    start: tensor,
    window_start: tensor,  # the first position in the sliding window
    end: tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns the offsets and mask of keys [BLOCK_D, BLOCK_N] from position `start`, and of values [BLOCK_N, BLOCK_D].

    Blocks before the window may have been freed, and anything may lie past `end`. Keys are read by whole blocks, which
    keeps the loads wide.
    """
    columns, dims = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    blocks = start // BLOCK_SIZE + columns // BLOCK_SIZE
    in_use = (blocks * BLOCK_SIZE < end) & (blocks * BLOCK_SIZE + BLOCK_SIZE > window_start)
    starts = tl.load(block_table + blocks, mask=in_use, other=0) * BLOCK_STRIDE + kv_head * (HEAD_DIM * BLOCK_SIZE)
    key_offsets = (starts + columns % BLOCK_SIZE)[None, :] + dims[:, None] * BLOCK_SIZE
    value_offsets = (starts + columns % BLOCK_SIZE * HEAD_DIM)[:, None] + dims[None, :]
    key_mask = in_use[None, :] & (dims < HEAD_DIM)[:, None]
    value_mask = (in_use & (start + columns < end))[:, None] & (dims < HEAD_DIM)[None, :]
    return key_offsets, key_mask, value_offsets, value_mask


@triton.jit
def load_rows(x: tensor, starts: tensor, mask: tensor, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tensor:
    """Loads a head at each of `starts`, as [len(starts), BLOCK_D]. Masked rows are zero."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(x + starts[:, None] + dims, mask=mask[:, None] & (dims < HEAD_DIM), other=0)


@triton.jit
def store_rows(x: tensor, starts: tensor, mask: tensor, rows: tensor, HEAD_DIM: tl.constexpr) -> None:
    dims = tl.arange(0, rows.shape[1])[None, :]
    tl.store(x + starts[:, None] + dims, rows, mask=mask[:, None] & (dims < HEAD_DIM))
