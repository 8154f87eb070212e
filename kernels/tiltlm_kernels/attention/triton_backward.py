"""The way back through attention over pages, and PPLM's step on those pages.

A program takes one key head of one token. The cache's gradient exists only as blocks in registers: once for its norm,
and once more for the step.
"""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels import attention
from tiltlm_kernels.attention.triton_blocks import dot, in_bits, kv_tile, load_rows, store_rows
from tiltlm_kernels.layers.triton_norm import load_wide
from tiltlm_kernels.sampling.triton_scores import FLOAT_MAX

COLUMNS = tl.constexpr(16)  # keys at a time
SMALLEST_NORM = tl.constexpr(attention.SMALLEST_NORM)
SETTINGS = tl.constexpr(6)  # of a row; see CacheUpdate
VARYING = {
    "do_not_specialize": ["width", "window", "tried"],
    "do_not_specialize_on_alignment": ["rows", "positions", "norms"],
}


@triton.jit(**VARYING)
def attention_back_kernel(
    forward: tl.tuple,  # qkv, the output, its masses, and its gradient
    keys: tensor,
    values: tensor,
    table: tensor,
    width: tensor,
    rows: tensor,
    positions: tensor,
    tried: tensor,
    scale: tensor,
    window: tensor,
    grads: tensor,  # receives those of q, k and v, in qkv's shape
    settings: tensor,  # this and the next two are None if no step follows
    norms: tensor,
    squares: tensor,  # [R, KV_HEADS + 1]: receives each head's part of the squared norm, and the least that it may be
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    EXACT: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    row, kv_head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, QUERIES)
    ahead, columns = tl.program_id(0) % tried, tl.arange(0, COLUMNS)  # its place among the tried tokens
    slot, position = tl.load(rows + row), tl.load(positions + row).to(tl.int32)
    start = (row * (GROUP + 2) + GROUP) * (KV_HEADS * DIM) + kv_head * DIM  # of its key; its value is a stride on
    stride, dims = KV_HEADS * DIM, tl.arange(0, DIMS)

    # Its key and value are seen by itself and by the tried tokens after it.
    k_grad, v_grad = tl.zeros((DIMS,), tl.float32), tl.zeros((DIMS,), tl.float32)
    for later in range(tl.minimum(tried - ahead, window)):
        other = _query(forward, row + later, GROUP, KV_HEADS, DIM, DIMS, QUERIES)
        weight, slope, key = _one_key(other, forward[0] + start, stride, scale, DIM, DIMS, CAP)
        k_grad += tl.sum(slope * other[0], 0)
        v_grad += tl.sum(weight * other[1], 0)
    tl.store(grads + start + dims, k_grad, mask=dims < DIM)
    tl.store(grads + start + stride + dims, v_grad, mask=dims < DIM)

    query, q_grad = _query(forward, row, GROUP, KV_HEADS, DIM, DIMS, QUERIES), tl.zeros((QUERIES, DIMS), tl.float32)
    if settings is not None:  # the squared norm of a sum of outer products needs only their factors' inner products
        among_q, among_grads = dot(query[0], tl.trans(query[0]), True), dot(query[1], tl.trans(query[1]), True)
    square = tl.zeros((QUERIES, COLUMNS), tl.float32)
    oldest, end = tl.maximum(position - window + 1, 0), position - ahead
    for first in range(oldest // COLUMNS * COLUMNS, end, COLUMNS):
        block = kv_tile(table + slot * width, kv_head, first, oldest, end, KV_HEADS, DIM, BLOCK_SIZE, COLUMNS, DIMS)
        k, v = _cached(keys, values, block, first + columns < end)
        weights, slopes = _factors(
            query, k, v, (first + columns >= oldest) & (first + columns < end), scale, EXACT, CAP
        )
        q_grad += dot(slopes, tl.trans(k), EXACT)
        if settings is not None:
            shares = _shares(settings + row * SETTINGS, first + columns)[None, :]
            square += (
                (slopes * dot(among_q, slopes, EXACT) + weights * dot(among_grads, weights, EXACT)) * shares * shares
            )
    for earlier in range(tl.minimum(ahead + 1, window)):
        weight, slope, key = _one_key(
            query, forward[0] + start - earlier * (GROUP + 2) * stride, stride, scale, DIM, DIMS, CAP
        )
        q_grad += slope * key
    store_rows(grads, (row * (GROUP + 2) * KV_HEADS + kv_head * GROUP + lanes) * DIM, lanes < GROUP, q_grad, DIM, DIMS)
    if settings is not None:
        tl.store(squares + row * (KV_HEADS + 1) + kv_head, tl.maximum(tl.sum(square), 0.0))
        if kv_head == 0:  # copied now, since the step overwrites `norms` while its other programs run
            least = tl.load(norms + slot) * tl.load(settings + row * SETTINGS + 2)
            tl.store(squares + row * (KV_HEADS + 1) + KV_HEADS, least)


@triton.jit(**VARYING)
def step_kernel(
    forward: tl.tuple,
    keys: tensor,
    values: tensor,
    table: tensor,
    width: tensor,
    rows: tensor,
    positions: tensor,
    scale: tensor,
    window: tensor,
    settings: tensor,
    norms: tensor,
    squares: tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    EXACT: tl.constexpr,
    CAP: tl.constexpr,
    PARTS: tl.constexpr,  # KV_HEADS, rounded up to a power of two
) -> None:
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    parts = tl.arange(0, PARTS)
    columns = tl.arange(0, COLUMNS)
    slot, end, own = tl.load(rows + row), tl.load(positions + row).to(tl.int32), settings + row * SETTINGS
    squares += row * (KV_HEADS + 1)
    norm = tl.sqrt(tl.sum(tl.load(squares + parts, mask=parts < KV_HEADS, other=0))) + SMALLEST_NORM
    norm = tl.maximum(norm, tl.load(squares + KV_HEADS))
    if kv_head == 0:
        tl.store(norms + slot, norm)
    # Kept finite, so that a gradient of zero moves nothing.
    size = tl.minimum(tl.load(own) * tl.exp2(-tl.load(own + 1) * tl.log2(norm)), FLOAT_MAX)

    query, oldest = _query(forward, row, GROUP, KV_HEADS, DIM, DIMS, QUERIES), tl.maximum(end - window + 1, 0)
    moved = tl.load(own + 3).to(tl.int32)
    last = tl.minimum(moved + tl.load(own + 4).to(tl.int32), end)
    for start in range(tl.maximum(moved, oldest) // COLUMNS * COLUMNS, last, COLUMNS):
        block = kv_tile(table + slot * width, kv_head, start, oldest, end, KV_HEADS, DIM, BLOCK_SIZE, COLUMNS, DIMS)
        k, v = _cached(keys, values, block, start + columns < end)
        weights, slopes = _factors(
            query, k, v, (start + columns >= oldest) & (start + columns < end), scale, EXACT, CAP
        )
        shares = _shares(own, start + columns)[None, :]
        tl.store(keys + block[0], k - size * dot(tl.trans(query[0]), slopes * shares, EXACT), mask=block[1])
        tl.store(values + block[2], v - size * dot(tl.trans(weights * shares), query[1], EXACT), mask=block[3])


@triton.jit
def _query(
    forward: tl.tuple,
    token: tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """For each query head: q, the output's gradient, the log of the mass, and the mean slope. Spare ones are zero."""
    qkv, out, masses, grad = forward
    heads, real = tl.program_id(1) * GROUP + tl.arange(0, QUERIES), tl.arange(0, QUERIES) < GROUP
    at = token * (GROUP * KV_HEADS) + heads
    q = load_rows(qkv, (token * ((GROUP + 2) * KV_HEADS) + heads) * DIM, real, DIM, DIMS).to(tl.float32)
    given = load_rows(grad, at * DIM, real, DIM, DIMS).to(tl.float32)
    mean = tl.sum(given * load_rows(out, at * DIM, real, DIM, DIMS).to(tl.float32), 1)
    return q, given, tl.load(masses + at, mask=real, other=0), mean


@triton.jit
def _one_key(
    query: tl.tuple,
    key: tensor,
    stride: tensor,
    scale: tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    CAP: tl.constexpr,
) -> tuple[tensor, tensor, tensor]:
    """`_factors` [QUERIES, 1] for a tried token, whose value lies a stride after its key; and that key."""
    q, given, mass, mean = query
    dims = tl.arange(0, DIMS)[None, :]
    k, v = load_wide(key + dims, dims < DIM), load_wide(key + stride + dims, dims < DIM)
    score, slope = in_bits(tl.sum(q * k, 1), scale, CAP)
    weight = tl.exp2(score - mass)
    return weight[:, None], (weight * (tl.sum(given * v, 1) - mean) * slope)[:, None], k


@triton.jit
def _cached(keys: tensor, values: tensor, block: tl.tuple, held: tensor) -> tuple[tensor, tensor]:
    k = tl.load(keys + block[0], mask=block[1], other=0).to(tl.float32)
    return tl.where(held[None, :], k, 0.0), tl.load(values + block[2], mask=block[3], other=0).to(tl.float32)


@triton.jit
def _factors(
    query: tl.tuple, k: tensor, v: tensor, seen: tensor, scale: tensor, EXACT: tl.constexpr, CAP: tl.constexpr
) -> tuple[tensor, tensor]:
    """[QUERIES, COLUMNS]: the attention's weights, and the gradient of q . k."""
    q, given, mass, mean = query
    scores, slopes = in_bits(dot(q, k, EXACT), scale, CAP)
    weights = tl.where(seen[None, :], tl.exp2(scores - mass[:, None]), 0.0)
    return weights, weights * (dot(given, tl.trans(v), EXACT) - mean[:, None]) * slopes


@triton.jit
def _shares(settings: tensor, positions: tensor) -> tensor:
    """How much of its gradient each position takes."""
    ranks, size = positions.to(tl.float32) + 1 - tl.load(settings + 3), tl.load(settings + 4)
    shares = tl.where(tl.load(settings + 5) > 0, ranks / tl.maximum(size, 1.0), 1.0)
    return tl.where((ranks > 0) & (ranks <= size), shares, 0.0)
