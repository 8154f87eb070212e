"""PPLM's cache update in Triton. The gradient exists only as tiles in registers: for its norm, and for the step."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels import pplm
from tiltlm_kernels.backends import launching_on
from tiltlm_kernels.pplm import Descent, StepSettings
from tiltlm_kernels.sampling.triton_scores import FLOAT_MAX

COLUMNS = tl.constexpr(16)  # of a tile
SMALLEST_NORM = tl.constexpr(pplm.SMALLEST_NORM)


def update_cache_(keys: Descent, values: Descent, norms: Tensor, settings: StepSettings) -> None:
    rows, heads, columns, head_dim = keys.cache.shape
    if any(part.cache.stride()[2:] != (head_dim, 1) and columns > 1 for part in (keys, values)):
        raise ValueError("a cache's columns must be adjacent in memory")
    keys, values = (Descent(cache, a.contiguous(), b.contiguous()) for cache, a, b in (keys, values))
    settings = StepSettings(*(setting.contiguous() for setting in settings))
    squares, earlier = norms.new_empty(rows, heads), norms.new_empty(rows)
    strides = (keys.cache.stride()[:2], values.cache.stride()[:2])
    shape = {"QUERIES": keys.weights.shape[2], "DIM": head_dim, "DIMS": triton.next_power_of_2(head_dim)}
    with launching_on(norms.device):
        norm_kernel[rows, heads](keys, values, settings, columns, squares, norms, earlier, norms.stride(0), **shape)
        step_kernel[rows, heads](
            *(keys, values, settings, columns, squares, norms, earlier, norms.stride(0), strides),
            HEADS=triton.next_power_of_2(heads),
            **shape,
        )


@triton.jit(do_not_specialize=["columns", "norms_stride"], do_not_specialize_on_alignment=["norms"])
def norm_kernel(
    keys: Descent,
    values: Descent,
    settings: StepSettings,
    columns: tensor,
    squares: tensor,  # [R, heads]; receives each head's part of the squared norm
    norms: tensor,
    earlier: tensor,  # [R]; receives the least that a norm may be, since the step overwrites `norms` as it runs
    norms_stride: tensor,
    QUERIES: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,  # DIM, rounded up to a power of two
) -> None:
    total, first = tl.zeros((COLUMNS, DIMS), tl.float32), tl.zeros((), tl.int32)
    while first < columns:
        for_keys = _gradient(keys, settings.mask, first, columns, QUERIES, DIM, DIMS)
        for_values = _gradient(values, settings.mask, first, columns, QUERIES, DIM, DIMS)
        total += for_keys * for_keys + for_values * for_values
        first += COLUMNS
    row = tl.program_id(0)
    tl.store(squares + row * tl.num_programs(1) + tl.program_id(1), tl.sum(total))
    if tl.program_id(1) == 0:
        tl.store(earlier + row, tl.load(norms + row * norms_stride) * tl.load(settings.keeps_largest + row))


@triton.jit(do_not_specialize=["columns", "norms_stride"], do_not_specialize_on_alignment=["norms"])
def step_kernel(
    keys: Descent,
    values: Descent,
    settings: StepSettings,
    columns: tensor,
    squares: tensor,
    norms: tensor,
    earlier: tensor,
    norms_stride: tensor,
    strides: tl.tuple,  # of a row and of a head, for the keys and for the values
    HEADS: tl.constexpr,  # rounded up to a power of two
    QUERIES: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    row, heads = tl.program_id(0), tl.arange(0, HEADS)
    parts = tl.load(squares + row * tl.num_programs(1) + heads, mask=heads < tl.num_programs(1), other=0)
    norm = tl.maximum(tl.sqrt(tl.sum(parts)) + SMALLEST_NORM, tl.load(earlier + row))
    if tl.program_id(1) == 0:
        tl.store(norms + row * norms_stride, norm)
    # Kept finite, so that a gradient of zero moves nothing.
    scale = tl.load(settings.step_size + row) * tl.exp2(-tl.load(settings.gamma + row) * tl.log2(norm))
    scale, first = tl.minimum(scale, FLOAT_MAX), tl.zeros((), tl.int32)
    while first < columns:
        for_keys = _gradient(keys, settings.mask, first, columns, QUERIES, DIM, DIMS)
        _subtract(keys.cache, strides[0], scale * for_keys, first, columns, DIM, DIMS)
        for_values = _gradient(values, settings.mask, first, columns, QUERIES, DIM, DIMS)
        _subtract(values.cache, strides[1], scale * for_values, first, columns, DIM, DIMS)
        first += COLUMNS


@triton.jit
def _gradient(
    part: Descent,
    mask: tensor,
    first: tensor,
    columns: tensor,
    QUERIES: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tensor:
    """[COLUMNS, DIMS] of this program's row and head, masked, and zero past the edges."""
    row, at, dims = tl.program_id(0).to(tl.int64), first + tl.arange(0, COLUMNS), tl.arange(0, DIMS)
    tile = tl.zeros((COLUMNS, DIMS), tl.float32)
    for query in range(QUERIES):
        place = (row * tl.num_programs(1) + tl.program_id(1)) * QUERIES + query
        weights = tl.load(part.weights + place * columns + at, mask=at < columns, other=0)
        tile += weights[:, None] * tl.load(part.vectors + place * DIM + dims, mask=dims < DIM, other=0)[None, :]
    return tile * tl.load(mask + row * columns + at, mask=at < columns, other=0)[:, None]


@triton.jit
def _subtract(
    cache: tensor,
    strides: tl.tuple,
    tile: tensor,
    first: tensor,
    columns: tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    at, dims = (first + tl.arange(0, COLUMNS))[:, None], tl.arange(0, DIMS)[None, :]
    own = cache + tl.program_id(0).to(tl.int64) * strides[0] + tl.program_id(1).to(tl.int64) * strides[1]
    places, inside = own + at * DIM + dims, (at < columns) & (dims < DIM)
    tl.store(places, tl.load(places, mask=inside) - tile, mask=inside)
