"""The attention kernel. A program takes a tile of one row's tokens and one key head, with all its query heads."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.attention.triton_blocks import dot, in_bits, kv_tile, load_rows, store_rows
from tiltlm_kernels.sampling.triton_scores import NEG_INF

LOWEST = tl.constexpr(-1e30)  # the peak of no scores. Being finite, it makes no NaN
MOST_SPLITS = tl.constexpr(32)


@triton.jit(
    do_not_specialize=["width", "window", "tried"], do_not_specialize_on_alignment=["rows", "positions", "tiles"]
)
def attention_kernel(
    qkv: tensor,  # [T, all heads, DIM]
    keys: tensor,
    values: tensor,
    table: tensor,
    width: tensor,
    rows: tensor,
    positions: tensor,
    tiles: tensor,  # None if each token is a tile
    tried: tensor,  # None if the tokens are in the pages; else, so many side by side may see each other
    scale: tensor,
    window: tensor,
    out: tensor,  # [T, heads, splits, DIM]
    masses: tensor,  # [T, heads, splits]: receives the log2 of each softmax's denominator, unless it is None
    GROUP: tl.constexpr,  # query heads to a key head
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAP: tl.constexpr,
    QUERIES: tl.constexpr,  # of a program
    COLUMNS: tl.constexpr,  # keys at a time
    DIMS: tl.constexpr,  # DIM, rounded up to a power of two
) -> None:
    EXACT: tl.constexpr = qkv.dtype.element_ty == tl.float32
    STRIDE: tl.constexpr = (GROUP + 2) * KV_HEADS * DIM
    first, kv_head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, QUERIES)
    count = 1
    if tiles is not None:
        count = tl.load(tiles + 2 * first + 1).to(tl.int32)
        first = tl.load(tiles + 2 * first)
    # A tile's tokens stand one after another, or if they are tried, all in one place.
    earliest = tl.load(positions + first).to(tl.int32)
    if tried is None:
        end = earliest + count
    else:
        ahead = (first % tried).to(tl.int32)  # its place among the tried tokens
        end = tl.where(count > 0, earliest - ahead, 0)
    oldest = tl.maximum(earliest - window + 1, 0)
    begin = oldest // COLUMNS * COLUMNS
    share = tl.cdiv(tl.maximum(end - begin, 1), tl.num_programs(2) * COLUMNS) * COLUMNS
    begin += tl.program_id(2) * share

    tokens, heads, real = lanes // GROUP, kv_head * GROUP + lanes % GROUP, lanes < count * GROUP
    before = first * (GROUP * KV_HEADS) * tl.num_programs(2)  # so that all other offsets fit 32 bits
    at = (tokens * (GROUP * KV_HEADS) + heads) * tl.num_programs(2) + tl.program_id(2)
    if masses is not None and tried is None:  # noqa: SIM102 (this is settled as it compiles)
        if (tl.program_id(2) > 0) & (begin >= end):  # a split with nothing to read
            tl.store(masses + before + at, NEG_INF, mask=real)
            return
    qkv += first * STRIDE
    q = load_rows(qkv, tokens * STRIDE + heads * DIM, real, DIM, DIMS).to(keys.dtype.element_ty)
    own = (earliest + (tokens if tried is None else 0 * tokens))[:, None]
    peak, mass = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total, columns = tl.zeros((QUERIES, DIMS), tl.float32), tl.arange(0, COLUMNS)

    if tried is not None:
        for earlier in range(tl.minimum(ahead + 1, window)):  # itself first. These lie in `qkv`, and not in the pages
            key = (tokens - earlier) * STRIDE + (GROUP * KV_HEADS + kv_head) * DIM
            product = tl.sum(q.to(tl.float32) * load_rows(qkv, key, real, DIM, DIMS).to(tl.float32), 1)
            score = in_bits(product, scale, CAP)[0]
            higher = tl.maximum(peak, score)
            weight, fade = tl.exp2(score - higher), tl.exp2(peak - higher)
            value = load_rows(qkv, key + KV_HEADS * DIM, real, DIM, DIMS).to(tl.float32)
            peak, mass, total = higher, mass * fade + weight, total * fade[:, None] + weight[:, None] * value

    pages = table + tl.load(rows + first) * width
    for start in range(begin, tl.minimum(begin + share, end), COLUMNS):
        key_at, key_mask, value_at, value_mask = kv_tile(
            pages, kv_head, start, oldest, end, KV_HEADS, DIM, BLOCK_SIZE, COLUMNS, DIMS
        )
        k, v = tl.load(keys + key_at, mask=key_mask, other=0), tl.load(values + value_at, mask=value_mask, other=0)
        place = (start + columns)[None, :]
        seen = (place <= tl.minimum(own, end - 1)) & (place > own - window)
        scores = tl.where(seen, in_bits(dot(q, k, EXACT), scale, CAP)[0], NEG_INF)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        total = total * fade[:, None] + dot(weights.to(v.dtype), v, EXACT)

    mass = tl.where(mass == 0, 1.0, mass)
    store_rows(out + before * DIM, at * DIM, real, total / mass[:, None], DIM, DIMS)
    if masses is not None:
        tl.store(masses + before + at, peak + tl.log2(mass), mask=real)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(
    parts: tensor, masses: tensor, splits: tensor, out: tensor, DIM: tl.constexpr, DIMS: tl.constexpr
) -> None:
    """Weighs the splits of one head of one token by their masses."""
    head, places, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS), tl.arange(0, DIMS)
    at, real = head * splits + places, places < splits
    logs = tl.load(masses + at, mask=real, other=NEG_INF)
    weights = tl.exp2(logs - tl.max(logs))
    total = tl.sum(load_rows(parts, at * DIM, logs > NEG_INF, DIM, DIMS) * weights[:, None], 0)
    tl.store(out + head * DIM + dims, total / tl.sum(weights), mask=dims < DIM)
