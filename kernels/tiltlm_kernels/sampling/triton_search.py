"""Triton device functions that find a lane's cut in its list. A listed token's place stands in for its id."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling.triton_scan import TILE
from tiltlm_kernels.sampling.triton_scores import NEG_INF, weights_of
from tiltlm_kernels.sampling.triton_select import sort_keys

AT_ONCE = tl.constexpr(2048)  # listed scores, of all tiles together
FAR = tl.constexpr(1 << 60)  # from any key


@triton.jit
def list_cut(
    listing: tl.tuple, top_k: tensor, top_p: tensor, min_p: tensor, total: tensor, sure: tensor, TILES: tl.constexpr
) -> tuple[tensor, tensor]:
    """The key that survivors reach, and each tile's mass of those that are listed.

    `listing` has the lane's list, each tile's count in it, the peak and the temperature. `total` is the lane's mass,
    and `sure` that of the survivors that are not listed.
    """
    low, high = tl.full((), FAR, tl.int64), tl.full((), -FAR, tl.int64)
    for start in range(0, tl.max(listing[1]), AT_ONCE // TILES):
        _, keys, held = _listed(listing, start, TILES)
        low = tl.minimum(low, tl.min(tl.where(held, keys, FAR)))
        high = tl.maximum(high, tl.max(tl.where(held, keys + 1, -FAR)))
    reach = tl.sum(listing[1])
    if top_k > 0:
        low, reach = _bisect(listing, low, high, reach, top_k.to(tl.float32), False, TILES)
        total = tl.sum(_masses_above(listing, low, 0.0, TILES)[0])
    if top_p < 1:
        low, reach = _bisect(listing, low, high, reach, top_p * total - sure, True, TILES)
    return low, _masses_above(listing, low, min_p, TILES)[0]


@triton.jit
def _bisect(
    listing: tl.tuple,
    low: tensor,
    high: tensor,
    reach_low: tensor,
    target: tensor,
    BY_MASS: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tensor, tensor]:
    """The highest cut that keeps `target` tokens or that much mass, and at least one token; and how many it keeps."""
    reach_high = tl.zeros((), tl.int32)
    while reach_low - reach_high > 1:
        middle = (low + high) >> 1
        masses, reach = _masses_above(listing, middle, 0.0, TILES)
        kept = tl.sum(masses) if BY_MASS else reach.to(tl.float32)
        if (kept >= target) & (reach > 0):
            low, reach_low = middle, reach
        else:
            high, reach_high = middle, reach
    return low, reach_low


@triton.jit
def _masses_above(listing: tl.tuple, cut: tensor, least: tensor, TILES: tl.constexpr) -> tuple[tensor, tensor]:
    """Each tile's mass of the listed tokens that reach `cut` and weigh `least`, and how many reach it in all."""
    _, counts, peak, temperature = listing
    masses, reach = tl.zeros((TILES,), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, tl.max(counts), AT_ONCE // TILES):
        scores, keys, held = _listed(listing, start, TILES)
        above = held & (keys >= cut)
        weights = weights_of(scores, peak, temperature)
        masses += tl.sum(tl.where(above & (weights >= least), weights, 0.0), 1)
        reach += tl.sum(above.to(tl.int32))
    return masses, reach


@triton.jit
def _listed(listing: tl.tuple, start: tensor, TILES: tl.constexpr) -> tuple[tensor, tensor, tensor]:
    """A stretch of each tile's list: its scores, their keys, and which of them exist."""
    places = start + tl.arange(0, AT_ONCE // TILES)[None, :]
    at, held = tl.arange(0, TILES)[:, None] * TILE + places, places < listing[1][:, None]
    scores = tl.load(listing[0] + at, mask=held, other=NEG_INF)
    return scores, sort_keys(scores, at), held
