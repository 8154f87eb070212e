"""The residual's addition with the shift and the norm that follow it, and the way back."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit(do_not_specialize=["count", "term_count"], do_not_specialize_on_alignment=["owners", "positions"])
def norm_kernel(
    x: tensor,
    added: tensor,  # or None
    weight: tensor,
    bias: tensor,  # None for an RMS norm
    eps: tensor,
    total: tensor,  # receives x + added
    out: tensor,
    directions: tensor,  # or None. It and the next four are a `SteeringArgs`
    terms: tensor,
    term_count: tensor,
    owners: tensor,
    positions: tensor,
    direction_stride: tensor,
    owner_stride: tensor,
    count: tensor,
    ROWS: tl.constexpr,  # of a program
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,  # WIDTH, rounded up to a power of two
) -> None:
    rows, columns, inside = block(count, ROWS, WIDTH, COLUMNS)
    at = rows * WIDTH + columns
    stream = load_wide(x + at, inside)
    if added is not None:
        rounded = (stream + load_wide(added + at, inside)).to(total.dtype.element_ty)
        if directions is not None:
            stream = rounded.to(tl.float32)
            shifted = stream
            term = terms + tl.load(owners + rows, mask=rows < count, other=0) * owner_stride
            position = tl.load(positions + rows, mask=rows < count, other=-1)
            for _ in range(term_count):
                strength = tl.load(term + 1)
                acts = inside & (strength != 0) & (position >= tl.load(term + 2))
                direction = load_wide(directions + tl.load(term).to(tl.int64) * direction_stride + columns, acts)
                along = tl.sum(direction * stream, 1, keep_dims=True)
                shifted += strength * tl.where(tl.load(term + 3) > 0, -along, 1.0) * direction
                term += 4
            rounded = shifted.to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=inside)
        stream = rounded.to(tl.float32)
    normed = to_unit(stream, inside, eps, bias is not None, WIDTH)[0] * load_wide(weight + columns, columns < WIDTH)
    if bias is not None:
        normed += load_wide(bias + columns, columns < WIDTH)
    tl.store(out + at, normed, mask=inside)


@triton.jit(do_not_specialize=["count"])
def norm_back_kernel(
    x: tensor,
    weight: tensor,
    bias: tensor,
    eps: tensor,
    grad: tensor,
    carried: tensor,  # or None
    total: tensor,
    narrow: tensor,  # receives the total too, unless it is None
    count: tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, inside = block(count, ROWS, WIDTH, COLUMNS)
    at = rows * WIDTH + columns
    unit, inverse = to_unit(load_wide(x + at, inside), inside, eps, bias is not None, WIDTH)
    slopes = load_wide(grad + at, inside) * load_wide(weight + columns, columns < WIDTH)
    slopes = through_unit(slopes, unit, inverse, bias is not None, WIDTH)
    if carried is not None:
        slopes += load_wide(carried + at, inside)
    tl.store(total + at, slopes, mask=inside)
    if narrow is not None:
        tl.store(narrow + at, slopes, mask=inside)


@triton.jit
def block(
    count: tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tensor, tensor, tensor]:
    """This program's rows [ROWS, 1], its columns [1, COLUMNS], and which of their places exist."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < count) & (columns < WIDTH)


@triton.jit
def load_wide(pointers: tensor, mask: tensor) -> tensor:
    return tl.load(pointers, mask=mask, other=0).to(tl.float32)


@triton.jit
def to_unit(
    x: tensor, inside: tensor, eps: tensor, CENTRED: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tensor, tensor]:
    """The rows at unit size, and the inverse of the size that each had."""
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    return x * inverse, inverse


@triton.jit
def through_unit(slopes: tensor, unit: tensor, inverse: tensor, CENTRED: tl.constexpr, WIDTH: tl.constexpr) -> tensor:
    along = tl.sum(slopes * unit, 1, keep_dims=True) / WIDTH
    if CENTRED:
        slopes -= tl.sum(slopes, 1, keep_dims=True) / WIDTH
    return (slopes - unit * along) * inverse
