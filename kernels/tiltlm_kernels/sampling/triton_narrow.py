"""Two more passes for rows with a large k, or with top-p alone, which narrow the search for their cut to a short list.

The first sorts the row's mass, or its count, into bins by score. That tells the bin of the cut, the edge. The second
lists the scores that the cut may fall among, and sums the mass of the better ones. Several programs share a row.
A row with min-p alone takes only the second, for that sum.
"""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling.triton_args import Inputs, Summary
from tiltlm_kernels.sampling.triton_scan import BINS, TILE, groups_of, searches
from tiltlm_kernels.sampling.triton_scores import FLOAT_MAX, NEG_INF, likely, load_scores, row_settings, weights_of

UNIT = tl.constexpr(float(1 << 40))  # the best token's mass. Integers add up the same in any order


@triton.jit(do_not_specialize=["slots"])
def histogram_kernel(inputs: Inputs, summary: Summary, slots: tensor, PAIR: tl.constexpr, TILES: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p = row_settings(inputs, row)
    if searches(top_k, top_p):
        for fused in tl.static_range(2 if PAIR else 1):
            lane = row * (2 if PAIR else 1) + fused
            peak, scale, _ = overview(inputs, summary, row, lane, TILES)
            for tile in range(tl.program_id(1), tl.cdiv(inputs.vocab, TILE), tl.num_programs(1)):
                scores = tile_scores(inputs, slots, row, tile, fused == 1)
                bins = _bins(scores, peak, scale)
                amounts = tl.where(top_k > 0, 1, (weights_of(scores, peak, temperature) * UNIT).to(tl.int64))
                # Most of a row lies in the last bin, which is the edge if no other is.
                tl.atomic_add(summary.histogram + lane * BINS + bins, amounts, mask=bins < BINS - 1, sem="relaxed")


@triton.jit(do_not_specialize=["slots"])
def list_kernel(inputs: Inputs, summary: Summary, slots: tensor, PAIR: tl.constexpr, TILES: tl.constexpr) -> None:
    row, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(inputs.vocab, TILE)
    temperature, top_k, top_p = row_settings(inputs, row)
    if is_listed(inputs, row):
        for fused in tl.static_range(2 if PAIR else 1):
            lane = row * (2 if PAIR else 1) + fused
            peak, scale, masses = overview(inputs, summary, row, lane, TILES)
            target = tl.where(top_k > 0, top_k.to(tl.int64), (top_p * tl.sum(masses) * UNIT).to(tl.int64))
            reached = tl.cumsum(tl.load(summary.histogram + lane * BINS + tl.arange(0, BINS)), 0) >= target
            edge = tl.where(searches(top_k, top_p), tl.min(tl.where(reached, tl.arange(0, BINS), BINS - 1)), BINS)
            if tl.program_id(1) == 0:
                tl.store(summary.edge + lane, edge)
            for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
                scores, at = tile_scores(inputs, slots, row, tile, fused == 1), lane * tiles + tile
                sure, listed, places = sorted_out(scores, peak, scale, edge, top_k)
                tl.store(summary.listed + at * TILE + places, scores, mask=listed)
                tl.store(summary.tile_listed + at, tl.sum(listed.to(tl.int32)))
                # If min-p drops any of these, it drops all that are listed too, and their cut no longer matters.
                weights = likely(weights_of(scores, peak, temperature), inputs, row)
                tl.store(summary.tile_sure + at, tl.sum(tl.where(sure, weights, 0.0)))


@triton.jit
def is_listed(inputs: Inputs, row: tensor) -> tensor:
    _, top_k, top_p = row_settings(inputs, row)
    return searches(top_k, top_p) | ((top_k == 0) & (tl.load(inputs.min_p + row) > 0))


@triton.jit
def overview(
    inputs: Inputs, summary: Summary, row: tensor, lane: tensor, TILES: tl.constexpr
) -> tuple[tensor, tensor, tensor]:
    """A lane's best score, its bins to a unit of score, and each tile's mass."""
    temperature, top_k, top_p = row_settings(inputs, row)
    tiles, count = tl.arange(0, TILES), tl.cdiv(inputs.vocab, TILE)
    maxima = tl.load(summary.tile_max + lane * count + tiles, mask=tiles < count, other=NEG_INF)
    floor = tl.min(tl.load(summary.tile_floor + lane * count + tiles, mask=tiles < count, other=FLOAT_MAX))
    masses = tl.load(summary.tile_mass + lane * count + tiles, mask=tiles < count, other=0.0)
    peak = tl.maximum(tl.max(maxima), -FLOAT_MAX)
    # The bins reach as far as the cut is likely to lie. Past this depth, all tokens together weigh less than 1 - p.
    depth = temperature * tl.log(inputs.vocab / tl.maximum(1 - top_p, 1e-8))
    span = tl.minimum(tl.maximum(tl.where(top_k > 0, peak - floor, depth), 1e-30), 1e36)
    return peak, (BINS - 2) / span, masses * weights_of(maxima, peak, temperature)


@triton.jit
def tile_scores(inputs: Inputs, slots: tensor, row: tensor, tile: tensor, FUSED: tl.constexpr) -> tensor:
    return tl.reshape(load_scores(inputs, slots, row, groups_of(tile), FUSED)[1], (TILE,))


@triton.jit
def sorted_out(
    scores: tensor, peak: tensor, scale: tensor, edge: tensor, top_k: tensor
) -> tuple[tensor, tensor, tensor]:
    """Which of a tile's tokens survive for sure, which are listed, and their places in the tile's list.

    With a top-k all that may survive are listed, since top-p may then cut again among them.
    """
    bins = _bins(scores, peak, scale)
    first = tl.where(top_k > 0, 0, edge)
    listed = (bins >= first) & (bins <= edge) & (scores > NEG_INF)
    return bins < first, listed, tl.cumsum(listed.to(tl.int32), 0) - 1


@triton.jit
def _bins(scores: tensor, peak: tensor, scale: tensor) -> tensor:
    """A better score never has a later bin."""
    return tl.minimum((peak - scores) * scale, BINS - 1).to(tl.int32)
