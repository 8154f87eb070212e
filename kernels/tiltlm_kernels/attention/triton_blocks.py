"""Triton device functions that read a block of keys and values, from pages or from a pass's own tokens."""

import triton
import triton.language as tl
from triton.language import tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in bits, for `exp2`


@triton.jit
def dot(a: tensor, b: tensor, EXACT: tl.constexpr) -> tensor:
    """Float32 operands are rounded to tf32, unless the model itself is float32."""
    if INTERPRETED:  # its bfloat16 arithmetic is wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision="ieee" if EXACT else "tf32")


@triton.jit
def in_bits(products: tensor, scale: tensor, CAP: tl.constexpr) -> tuple[tensor, tensor]:
    """The scores of some q . k, softly capped unless CAP is 0; and their slopes, in nats."""
    if CAP > 0:
        share = 1 - 2 / (1 + tl.exp2(products * (scale * (2 * LOG2_E / CAP))))  # a tanh
        scores, slopes = share * (CAP * LOG2_E), (1 - share * share) * scale
    else:
        scores, slopes = products * (scale * LOG2_E), scale
    return scores, slopes


@triton.jit
def kv_tile(
    pages: tensor,  # the row's part of the table
    kv_head: tensor,
    start: tensor,
    oldest: tensor,  # the first position in the sliding window
    end: tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIMS: tl.constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """The offsets and the mask of keys [DIMS, COLUMNS] from position `start`, and those of values [COLUMNS, DIMS].

    Blocks before `oldest` may have been freed, and anything may lie past `end`. Keys are read by whole blocks, which
    keeps the loads wide.
    """
    columns, dims = tl.arange(0, COLUMNS), tl.arange(0, DIMS)
    places = start // BLOCK_SIZE + columns // BLOCK_SIZE
    held = (places * BLOCK_SIZE < end) & (places * BLOCK_SIZE + BLOCK_SIZE > oldest)
    firsts = (tl.load(pages + places, mask=held, other=0) * KV_HEADS + kv_head) * (DIM * BLOCK_SIZE)
    key_at = (firsts + columns % BLOCK_SIZE)[None, :] + dims[:, None] * BLOCK_SIZE
    value_at = (firsts + columns % BLOCK_SIZE * DIM)[:, None] + dims[None, :]
    return (
        key_at,
        held[None, :] & (dims < DIM)[:, None],
        value_at,
        (held & (start + columns < end))[:, None] & (dims < DIM)[None, :],
    )


@triton.jit
def load_rows(x: tensor, starts: tensor, real: tensor, DIM: tl.constexpr, DIMS: tl.constexpr) -> tensor:
    """[len(starts), DIMS], and zero where a row is not `real`."""
    dims = tl.arange(0, DIMS)[None, :]
    return tl.load(x + starts[:, None] + dims, mask=real[:, None] & (dims < DIM), other=0)


@triton.jit
def store_rows(x: tensor, starts: tensor, real: tensor, rows: tensor, DIM: tl.constexpr, DIMS: tl.constexpr) -> None:
    dims = tl.arange(0, DIMS)[None, :]
    tl.store(x + starts[:, None] + dims, rows, mask=real[:, None] & (dims < DIM))
