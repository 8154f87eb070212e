"""The norms and the rotation of queries and keys, with the write to the cache. A row is one head of one token."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.layers.triton_norm import block, load_wide, through_unit, to_unit


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["places"])
def rotary_kernel(
    qkv: tensor,
    q_weight: tensor,  # this and the next two are None with no norms
    k_weight: tensor,
    eps: tensor,
    cos: tensor,  # this and the next two are None with no rotation
    sin: tensor,
    scale: tensor,
    out: tensor,  # None with neither
    keys: tensor,  # this and the next two are a KVWrite, or None
    values: tensor,
    places: tensor,
    count: tensor,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, dims, inside = block(count, ROWS, WIDTH, COLUMNS)
    tokens, heads = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    given, turns = load_wide(qkv + rows * WIDTH + dims, inside), heads < HEADS + KV_HEADS
    x, partners = given, _partners(dims, WIDTH)
    if q_weight is not None:
        unit, inverse = to_unit(given, inside, eps, False, WIDTH)
        x = unit * _weights(q_weight, k_weight, heads < HEADS, dims, dims < WIDTH)
    if cos is not None:
        other = load_wide(qkv + rows * WIDTH + partners, inside)
        if q_weight is not None:
            other *= inverse * _weights(q_weight, k_weight, heads < HEADS, partners, dims < WIDTH)
        x = _rotated(x, other, cos, sin, tokens, dims, inside, WIDTH) * scale
    x = tl.where(turns, x, given).to(qkv.dtype.element_ty)
    if out is not None:
        tl.store(out + rows * WIDTH + dims, x, mask=inside)
    if places is not None:
        place = tl.load(places + tokens, mask=(rows < count) & (heads >= HEADS), other=-1)
        kept, own = inside & (place >= 0), heads - tl.where(turns, HEADS, HEADS + KV_HEADS)
        start = (place // PAGE * KV_HEADS + own) * (WIDTH * PAGE)
        tl.store(keys + start + dims * PAGE + place % PAGE, x, mask=kept & turns)
        tl.store(values + start + place % PAGE * WIDTH + dims, x, mask=kept & (heads >= HEADS + KV_HEADS))


@triton.jit(do_not_specialize=["count"])
def rotary_back_kernel(
    qkv: tensor,
    q_weight: tensor,
    k_weight: tensor,
    eps: tensor,
    cos: tensor,
    sin: tensor,
    scale: tensor,
    grad: tensor,
    out: tensor,
    count: tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, dims, inside = block(count, ROWS, WIDTH, COLUMNS)
    tokens, heads = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    given = load_wide(grad + rows * WIDTH + dims, inside)
    slopes = given
    if cos is not None:
        other = load_wide(grad + rows * WIDTH + _partners(dims, WIDTH), inside)
        slopes = _rotated(given, -other, cos, sin, tokens, dims, inside, WIDTH) * scale
    if q_weight is not None:
        unit, inverse = to_unit(load_wide(qkv + rows * WIDTH + dims, inside), inside, eps, False, WIDTH)
        slopes *= _weights(q_weight, k_weight, heads < HEADS, dims, dims < WIDTH)
        slopes = through_unit(slopes, unit, inverse, False, WIDTH)
    tl.store(out + rows * WIDTH + dims, tl.where(heads < HEADS + KV_HEADS, slopes, given), mask=inside)


@triton.jit
def _partners(dims: tensor, WIDTH: tl.constexpr) -> tensor:
    """The dimension that each turns with."""
    return dims + tl.where(dims < WIDTH // 2, WIDTH // 2, -(WIDTH // 2))


@triton.jit
def _rotated(
    x: tensor,
    other: tensor,
    cos: tensor,
    sin: tensor,
    tokens: tensor,
    dims: tensor,
    inside: tensor,
    WIDTH: tl.constexpr,
) -> tensor:
    at = tokens * (WIDTH // 2) + dims % (WIDTH // 2)
    return x * load_wide(cos + at, inside) + tl.where(dims < WIDTH // 2, -other, other) * load_wide(sin + at, inside)


@triton.jit
def _weights(q_weight: tensor, k_weight: tensor, is_query: tensor, dims: tensor, real: tensor) -> tensor:
    return tl.where(is_query, load_wide(q_weight + dims, real), load_wide(k_weight + dims, real))
