"""Triton bisection for top-k and top-p cutoffs, in registers or in a shortlist: each vocabulary tile's candidates."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling import settings
from tiltlm_kernels.sampling.triton_args import TILE
from tiltlm_kernels.sampling.triton_scores import NEG_INF, exp_weights

ID_BITS = tl.constexpr(settings.ID_BITS)
SHORTLIST_BLOCK = tl.constexpr(2048)  # scores of one iteration, over all tiles
KEY_BOUND = tl.constexpr(1 << 60)  # beyond any sort key


@triton.jit
def sort_keys(scores: tensor, ids: tensor) -> tensor:
    """Returns distinct integers that order tokens by score, and equal scores by the lower id."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)  # -0.0 becomes +0.0
    return ((bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << ID_BITS) - ids


@triton.jit
def top_k_cutoff(keys: tensor, k: tensor) -> tensor:
    """Returns a key that exactly k of `keys` reach, or that all reach if there are fewer."""
    low, high = tl.min(keys), tl.max(keys) + 1
    count_low = tl.full((), keys.numel, tl.int32)
    while count_low > k:
        middle = (low + high) >> 1
        count = tl.sum((keys >= middle).to(tl.int32))
        if count >= k:
            low, count_low = middle, count
        else:
            high = middle
    return low


@triton.jit
def top_p_cutoff(keys: tensor, weights: tensor, target: tensor) -> tensor:
    """Returns the highest key that keeps at least `target` of the weight, and at least one token."""
    valid = weights > 0
    high = tl.max(keys) + 1
    low = tl.min(tl.where(valid, keys, high))
    count_low, count_high = tl.sum(valid.to(tl.int32)), tl.zeros((), tl.int32)
    while count_low - count_high > 1:
        middle = (low + high) >> 1
        above = valid & (keys >= middle)
        count = tl.sum(above.to(tl.int32))
        if tl.sum(tl.where(above, weights, 0.0)) >= target:
            low, count_low = middle, count
        else:
            high, count_high = middle, count
    return low


@triton.jit
def inverse_cdf(weights: tensor, ids: tensor, target: tensor) -> tensor:
    """Returns the first of the ascending `ids` whose cumulative weight exceeds the target, else the last, else -1."""
    valid = weights > 0
    last = tl.max(tl.where(valid, ids, -1))
    return tl.min(tl.where(valid & (tl.cumsum(weights, 0) > target), ids, last))


@triton.jit
def shortlist_cutoff(
    shortlist: tl.tuple, top_k: tensor, top_p: tensor, min_p: tensor, total: tensor, kept: tensor, TILES: tl.constexpr
) -> tuple[tensor, tensor]:
    """Returns the least sort key that survives top-k and top-p, and each tile's mass of shortlisted survivors.

    `shortlist` is (scores, each tile's length, row maximum, temperature). `total` is the distribution's mass, and
    `kept` that of the survivors outside the shortlist.
    """
    low, high = tl.full((), KEY_BOUND, tl.int64), tl.full((), -KEY_BOUND, tl.int64)
    for start in range(0, tl.max(shortlist[1]), SHORTLIST_BLOCK // TILES):
        _, keys, valid = _load_shortlist(shortlist, start, TILES)
        low = tl.minimum(low, tl.min(tl.where(valid, keys, KEY_BOUND)))
        high = tl.maximum(high, tl.max(tl.where(valid, keys + 1, -KEY_BOUND)))
    count = tl.sum(shortlist[1])
    if top_k > 0:
        low, count = _bisect_shortlist(shortlist, low, high, count, top_k.to(tl.float32), False, TILES)
        total = tl.sum(_masses_above(shortlist, low, 0.0, TILES)[0])
    if top_p < 1:
        low, count = _bisect_shortlist(shortlist, low, high, count, top_p * total - kept, True, TILES)
    return low, _masses_above(shortlist, low, min_p, TILES)[0]


@triton.jit
def _bisect_shortlist(
    shortlist: tl.tuple,
    low: tensor,
    high: tensor,
    count_low: tensor,
    target: tensor,
    BY_MASS: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tensor, tensor]:
    """Returns the highest cutoff that keeps `target` tokens or mass, and at least one token; and its count."""
    count_high = tl.zeros((), tl.int32)
    while count_low - count_high > 1:
        middle = (low + high) >> 1
        masses, count = _masses_above(shortlist, middle, 0.0, TILES)
        kept = tl.sum(masses) if BY_MASS else count.to(tl.float32)
        if (kept >= target) & (count > 0):
            low, count_low = middle, count
        else:
            high, count_high = middle, count
    return low, count_low


@triton.jit
def _masses_above(shortlist: tl.tuple, cutoff: tensor, min_p: tensor, TILES: tl.constexpr) -> tuple[tensor, tensor]:
    """Returns each tile's mass of the tokens that reach `cutoff` and `min_p`, and the count of the former."""
    _, counts, row_max, temperature = shortlist
    masses, count = tl.zeros((TILES,), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, tl.max(counts), SHORTLIST_BLOCK // TILES):
        scores, keys, valid = _load_shortlist(shortlist, start, TILES)
        above = valid & (keys >= cutoff)
        weights = exp_weights(scores, row_max, temperature)
        masses += tl.sum(tl.where(above & (weights >= min_p), weights, 0.0), 1)
        count += tl.sum(above.to(tl.int32))
    return masses, count


@triton.jit
def _load_shortlist(shortlist: tl.tuple, start: tensor, TILES: tl.constexpr) -> tuple[tensor, tensor, tensor]:
    """Loads the next block of each vocabulary tile's candidate scores. Returns them, their sort keys and a mask."""
    scores_ptr, lengths = shortlist[0], shortlist[1]
    offsets = start + tl.arange(0, SHORTLIST_BLOCK // TILES)[None, :]
    indices, valid = tl.arange(0, TILES)[:, None] * TILE + offsets, offsets < lengths[:, None]
    scores = tl.load(scores_ptr + indices, mask=valid, other=NEG_INF)
    return scores, sort_keys(scores, indices), valid  # a tie is broken by position, which is in token order
