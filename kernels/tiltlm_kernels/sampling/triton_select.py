"""Triton device functions that select among scores held in registers."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling import settings

ID_BITS = tl.constexpr(settings.ID_BITS)


@triton.jit
def sort_keys(scores: tensor, ids: tensor) -> tensor:
    """Distinct integers that order tokens by score, and equal scores by the lower id."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)  # -0.0 becomes +0.0
    return ((bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << ID_BITS) - ids


@triton.jit
def count_cut(keys: tensor, k: tensor) -> tensor:
    """A key that exactly k of `keys` reach, or all of them if there are fewer. Found by bisection."""
    low, high = tl.min(keys), tl.max(keys) + 1
    reach_low = tl.full((), keys.numel, tl.int32)
    while reach_low > k:
        middle = (low + high) >> 1
        reach = tl.sum((keys >= middle).to(tl.int32))
        if reach >= k:
            low, reach_low = middle, reach
        else:
            high = middle
    return low


@triton.jit
def mass_cut(keys: tensor, weights: tensor, target: tensor) -> tensor:
    """The highest cut that keeps at least `target` of the weight, and at least one token."""
    held = weights > 0
    high = tl.max(keys) + 1
    low = tl.min(tl.where(held, keys, high))
    reach_low, reach_high = tl.sum(held.to(tl.int32)), tl.zeros((), tl.int32)
    while reach_low - reach_high > 1:
        middle = (low + high) >> 1
        above = held & (keys >= middle)
        reach = tl.sum(above.to(tl.int32))
        if tl.sum(tl.where(above, weights, 0.0)) >= target:
            low, reach_low = middle, reach
        else:
            high, reach_high = middle, reach
    return low


@triton.jit
def first_past(weights: tensor, ids: tensor, target: tensor) -> tensor:
    """Of ascending `ids` with weight, the first whose running sum exceeds the target, else the last, else -1."""
    held = weights > 0
    last = tl.max(tl.where(held, ids, -1))
    return tl.min(tl.where(held & (tl.cumsum(weights, 0) > target), ids, last))
