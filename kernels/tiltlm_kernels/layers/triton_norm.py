"""Triton kernels for the fused residual add, steering and norm, and for the norm's backward pass."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels import layers

READING_SCALE = tl.constexpr(layers.READING_SCALE)


@triton.jit(do_not_specialize=["num_rows", "num_terms", "layer"], do_not_specialize_on_alignment=["slots", "positions"])
def norm_kernel(
    x: tensor,
    branch: tensor,  # or None
    weight: tensor,
    bias: tensor,  # None for an RMS norm
    eps: tensor,
    total: tensor,  # receives x + branch
    out: tensor,
    directions: tensor,  # or None. It and the next four are a `SteeringArgs`
    terms: tensor,  # [slots, K, 4]: a steering vector's row in `directions`, strength, first position, 1 to ablate
    num_terms: tensor,
    slots: tensor,
    positions: tensor,
    conditions: tensor,  # or None. It and the next three are a `Conditions`
    sums: tensor,
    readings: tensor,
    layer: tensor,
    direction_stride: tensor,
    terms_per_slot: tensor,
    num_rows: tensor,
    BLOCK_M: tl.constexpr,  # rows of a program
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,  # WIDTH, rounded up to a power of two
) -> None:
    """Adds the branch to the residual x, adds or projects out steering vectors, and stores that sum and its norm."""
    rows, columns, mask = program_tile(num_rows, BLOCK_M, WIDTH, BLOCK_N)
    offsets = rows * WIDTH + columns
    hidden = load_f32(x + offsets, mask)
    if branch is not None:
        rounded = (hidden + load_f32(branch + offsets, mask)).to(total.dtype.element_ty)
        if directions is not None:
            hidden = rounded.to(tl.float32)
            steered = hidden
            index = tl.load(slots + rows, mask=rows < num_rows, other=0) * terms_per_slot
            position = tl.load(positions + rows, mask=rows < num_rows, other=-1)
            for _ in range(num_terms):
                term = terms + 4 * index
                strength = tl.load(term + 1)
                active = mask & (strength != 0) & (position >= tl.load(term + 2))
                if conditions is not None:
                    state = conditions + 8 * index, sums + 2 * index, readings + 2 * index
                    active &= _condition_holds(
                        state, hidden, directions + columns, direction_stride, mask, position, layer
                    )
                direction = load_f32(directions + tl.load(term).to(tl.int64) * direction_stride + columns, active)
                projection = tl.sum(direction * hidden, 1, keep_dims=True)
                steered += strength * tl.where(tl.load(term + 3) > 0, -projection, 1.0) * direction
                index += 1
            rounded = steered.to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask=mask)
        hidden = rounded.to(tl.float32)
    normed = normalise(hidden, mask, eps, bias is not None, WIDTH)[0] * load_f32(weight + columns, columns < WIDTH)
    if bias is not None:
        normed += load_f32(bias + columns, columns < WIDTH)
    tl.store(out + offsets, normed, mask=mask)


@triton.jit
def _condition_holds(
    state: tl.tuple, hidden: tensor, directions: tensor, stride: tensor, mask: tensor, position: tensor, layer: tensor
) -> tensor:
    """Takes the reading of each row's probe if it is at this layer. Returns whether its term's condition holds."""
    condition, sums, readings = state
    probe_layer, pool_start, pool_end = tl.load(condition + 2), tl.load(condition + 4), tl.load(condition + 5)
    is_pooled = (probe_layer == layer) & (position >= pool_start) & (position < pool_end)
    is_kept = (probe_layer == layer) & (position >= tl.load(condition + 3))
    direction = load_f32(directions + tl.load(condition + 1).to(tl.int64) * stride, mask & (is_pooled | is_kept))
    reading = tl.sum(direction * hidden, 1, keep_dims=True)
    # Atomic, since other programs have a prompt's other tokens.
    fixed = tl.floor(reading * READING_SCALE + 0.5).to(tl.int64)
    added = tl.atomic_add(sums, fixed, mask=is_pooled, sem="relaxed") + fixed
    added_count = tl.atomic_add(sums + 1, 1, mask=is_pooled, sem="relaxed") + 1
    total = tl.where(is_pooled, added, tl.load(sums)).to(tl.float32)
    count = tl.where(is_pooled, added_count, tl.load(sums + 1)).to(tl.float32)
    last = tl.where(is_kept, reading, tl.load(readings + 1))
    value = tl.where(pool_end > pool_start, total / READING_SCALE / count, last)
    tl.store(readings, reading, mask=is_kept)
    tl.store(readings + 1, value, mask=is_kept)
    is_within = (value > tl.load(condition + 6)) & (value < tl.load(condition + 7))
    return (position < tl.load(condition)) & ((probe_layer < 0) | is_within)


@triton.jit(do_not_specialize=["num_rows"])
def norm_backward_kernel(
    x: tensor,
    weight: tensor,
    bias: tensor,
    eps: tensor,
    grad: tensor,
    residual_grad: tensor,  # or None
    total: tensor,
    total_cast: tensor,  # receives the total in the model's dtype too, unless it is None
    num_rows: tensor,
    BLOCK_M: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows, columns, mask = program_tile(num_rows, BLOCK_M, WIDTH, BLOCK_N)
    offsets = rows * WIDTH + columns
    x_hat, rstd = normalise(load_f32(x + offsets, mask), mask, eps, bias is not None, WIDTH)
    dx = load_f32(grad + offsets, mask) * load_f32(weight + columns, columns < WIDTH)
    dx = normalise_backward(dx, x_hat, rstd, bias is not None, WIDTH)
    if residual_grad is not None:
        dx += load_f32(residual_grad + offsets, mask)
    tl.store(total + offsets, dx, mask=mask)
    if total_cast is not None:
        tl.store(total_cast + offsets, dx, mask=mask)


@triton.jit
def program_tile(
    num_rows: tensor, BLOCK_M: tl.constexpr, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tensor, tensor, tensor]:
    """Returns this program's rows [BLOCK_M, 1], its columns [1, BLOCK_N], and the mask of those in bounds."""
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = tl.arange(0, BLOCK_N)[None, :]
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


@triton.jit
def load_f32(pointers: tensor, mask: tensor) -> tensor:
    return tl.load(pointers, mask=mask, other=0).to(tl.float32)


@triton.jit
def normalise(x: tensor, mask: tensor, eps: tensor, CENTRE: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tensor, tensor]:
    """Returns the rows divided by their root mean square, and its reciprocal, rstd."""
    if CENTRE:
        x = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    return x * rstd, rstd


@triton.jit
def normalise_backward(dx: tensor, x_hat: tensor, rstd: tensor, CENTRE: tl.constexpr, WIDTH: tl.constexpr) -> tensor:
    projection = tl.sum(dx * x_hat, 1, keep_dims=True) / WIDTH
    if CENTRE:
        dx -= tl.sum(dx, 1, keep_dims=True) / WIDTH
    return (dx - x_hat * projection) * rstd
