"""Triton kernels for a row's score statistics and top-k or top-p cutoff. A group is 64 tokens, and a tile 4,096.

Several programs share a row. A row with min-p alone skips the histogram, and needs only the shortlist kernel's sums.
"""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling.triton_args import BINS, GROUP, SMALL_K, TILE, Inputs, Workspace
from tiltlm_kernels.sampling.triton_scores import FLOAT_MAX, NEG_INF, apply_min_p, exp_weights, load_scores, row_params

MASS_UNIT = tl.constexpr(float(1 << 40))  # the best token's mass, in fixed point so that sums do not depend on order


@triton.jit(do_not_specialize=["num_terms"])
def scan_kernel(inputs: Inputs, workspace: Workspace, num_terms: tensor, PPLM_PAIR: tl.constexpr) -> None:
    """Scores one tile of one row, and stores its statistics. This is the only pass that every logit takes."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    clean, fused = load_scores(inputs, num_terms, row, tile_groups(tile), PPLM_PAIR)
    dist_id = row * (
        2 if PPLM_PAIR else 1
    )  # with PPLM_PAIR a row has two distributions: clean, and fused with the steered logits
    _store_tile_stats(clean, workspace, dist_id, row_params(inputs, row))
    if PPLM_PAIR:
        _store_tile_stats(fused, workspace, dist_id + 1, row_params(inputs, row))


@triton.jit
def tile_groups(tile: tensor) -> tensor:
    return tl.arange(0, TILE // GROUP) + tile * (TILE // GROUP)


@triton.jit
def needs_histogram(top_k: tensor, top_p: tensor) -> tensor:
    """Whether a row's top-k or top-p cutoff is too deep to be found from the groups' maxima."""
    return (top_k > SMALL_K) | ((top_k == 0) & (top_p < 1))


@triton.jit
def _store_tile_stats(scores: tensor, workspace: Workspace, dist_id: tensor, params: tl.tuple) -> None:
    """Stores one tile's statistics in the workspace's row for this distribution.

    A small top-k needs only each group's maximum. Otherwise they are the tile's maximum, its probability mass, and its
    smallest group maximum, which sets how far down the top-k histogram reaches.
    """
    temperature, top_k, top_p = params
    group_max, index = tl.max(scores, 1), dist_id * tl.num_programs(1) + tl.program_id(1)
    if (top_k > 0) & (top_k <= SMALL_K):
        tl.store(workspace.group_max + index * (TILE // GROUP) + tl.arange(0, TILE // GROUP), group_max)
    else:
        tile_max = tl.max(group_max)
        tl.store(workspace.tile_max + index, tile_max)
        tl.store(workspace.tile_min + index, tl.min(tl.where(group_max > NEG_INF, group_max, FLOAT_MAX)))
        tl.store(workspace.tile_mass + index, tl.sum(exp_weights(scores, tile_max, temperature)))
        if needs_histogram(top_k, top_p) & (tl.program_id(1) == 0):
            tl.store(workspace.histogram + dist_id * BINS + tl.arange(0, BINS), 0)


@triton.jit(do_not_specialize=["num_terms"])
def histogram_kernel(
    inputs: Inputs, workspace: Workspace, num_terms: tensor, PPLM_PAIR: tl.constexpr, TILES: tl.constexpr
) -> None:
    """Builds a row's histogram of scores, to bracket its cutoff: of token counts for top-k, and of mass for top-p."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p = row_params(inputs, row)
    if needs_histogram(top_k, top_p):
        for fused in tl.static_range(2 if PPLM_PAIR else 1):  # the model's distribution, then its fusion with PPLM's
            dist_id = row * (2 if PPLM_PAIR else 1) + fused
            row_max, bin_scale, _ = row_stats(inputs, workspace, row, dist_id, TILES)
            for tile in range(tl.program_id(1), tl.cdiv(inputs.vocab, TILE), tl.num_programs(1)):
                scores = load_tile_scores(inputs, num_terms, row, tile, fused == 1)
                bins = _bin_indices(scores, row_max, bin_scale)
                amounts = tl.where(top_k > 0, 1, (exp_weights(scores, row_max, temperature) * MASS_UNIT).to(tl.int64))
                # Most of a row lies in the last bin, which is not counted: it holds the cutoff if no other does.
                tl.atomic_add(workspace.histogram + dist_id * BINS + bins, amounts, mask=bins < BINS - 1, sem="relaxed")


@triton.jit(do_not_specialize=["num_terms"])
def shortlist_kernel(
    inputs: Inputs, workspace: Workspace, num_terms: tensor, PPLM_PAIR: tl.constexpr, TILES: tl.constexpr
) -> None:
    """Finds the cutoff's bin, lists the scores that may be the cutoff, and sums the mass of better ones."""
    row, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(inputs.vocab, TILE)
    temperature, top_k, top_p = row_params(inputs, row)
    if needs_shortlist(inputs, row):
        for fused in tl.static_range(2 if PPLM_PAIR else 1):  # the model's distribution, then its fusion with PPLM's
            dist_id = row * (2 if PPLM_PAIR else 1) + fused
            row_max, bin_scale, masses = row_stats(inputs, workspace, row, dist_id, TILES)
            # The histogram counts tokens for top-k, and mass in fixed point for top-p.
            target = tl.where(top_k > 0, top_k.to(tl.int64), (top_p * tl.sum(masses) * MASS_UNIT).to(tl.int64))
            reached = tl.cumsum(tl.load(workspace.histogram + dist_id * BINS + tl.arange(0, BINS)), 0) >= target
            first_reached = tl.min(tl.where(reached, tl.arange(0, BINS), BINS - 1))
            cutoff_bin = tl.where(needs_histogram(top_k, top_p), first_reached, BINS)
            if tl.program_id(1) == 0:
                tl.store(workspace.cutoff_bin + dist_id, cutoff_bin)
            for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
                scores, index = load_tile_scores(inputs, num_terms, row, tile, fused == 1), dist_id * tiles + tile
                kept, listed, indices = partition_tile(scores, row_max, bin_scale, cutoff_bin, top_k)
                tl.store(workspace.shortlist + index * TILE + indices, scores, mask=listed)
                tl.store(workspace.shortlist_len + index, tl.sum(listed.to(tl.int32)))
                # If min-p drops any of these, it drops the whole shortlist too, and the cutoff is irrelevant.
                weights = apply_min_p(exp_weights(scores, row_max, temperature), inputs, row)
                tl.store(workspace.kept_mass + index, tl.sum(tl.where(kept, weights, 0.0)))


@triton.jit
def needs_shortlist(inputs: Inputs, row: tensor) -> tensor:
    """Whether a row needs a pass to find the mass that survives truncation: a large top-k, or top-p or min-p alone."""
    _, top_k, top_p = row_params(inputs, row)
    return needs_histogram(top_k, top_p) | ((top_k == 0) & (tl.load(inputs.min_p + row) > 0))


@triton.jit
def row_stats(
    inputs: Inputs, workspace: Workspace, row: tensor, dist_id: tensor, TILES: tl.constexpr
) -> tuple[tensor, tensor, tensor]:
    """Returns a distribution's maximum score, the scale from score to histogram bin, and each tile's mass."""
    temperature, top_k, top_p = row_params(inputs, row)
    tiles, count = tl.arange(0, TILES), tl.cdiv(inputs.vocab, TILE)
    tile_max = tl.load(workspace.tile_max + dist_id * count + tiles, mask=tiles < count, other=NEG_INF)
    lowest = tl.min(tl.load(workspace.tile_min + dist_id * count + tiles, mask=tiles < count, other=FLOAT_MAX))
    masses = tl.load(workspace.tile_mass + dist_id * count + tiles, mask=tiles < count, other=0.0)
    row_max = tl.maximum(tl.max(tile_max), -FLOAT_MAX)
    # The histogram spans the scores where the cutoff may lie: all tokens below `depth` together weigh less than 1 - p.
    depth = temperature * tl.log(inputs.vocab / tl.maximum(1 - top_p, 1e-8))
    span = tl.minimum(tl.maximum(tl.where(top_k > 0, row_max - lowest, depth), 1e-30), 1e36)
    return row_max, (BINS - 2) / span, masses * exp_weights(tile_max, row_max, temperature)


@triton.jit
def load_tile_scores(inputs: Inputs, num_terms: tensor, row: tensor, tile: tensor, FUSED: tl.constexpr) -> tensor:
    """Returns one tile's biased logits [TILE]: the model's, or if FUSED their weighted mean with PPLM's."""
    _, scores = load_scores(inputs, num_terms, row, tile_groups(tile), FUSED)
    return tl.reshape(scores, (TILE,))


@triton.jit
def partition_tile(
    scores: tensor, row_max: tensor, bin_scale: tensor, cutoff_bin: tensor, top_k: tensor
) -> tuple[tensor, tensor, tensor]:
    """Returns which of a tile's tokens certainly survive, which are shortlisted, and their shortlist indices.

    The shortlist is the cutoff's histogram bin. With a top-k all possible survivors join it, as top-p may cut again.
    """
    bins = _bin_indices(scores, row_max, bin_scale)
    first = tl.where(top_k > 0, 0, cutoff_bin)
    listed = (bins >= first) & (bins <= cutoff_bin) & (scores > NEG_INF)
    return bins < first, listed, tl.cumsum(listed.to(tl.int32), 0) - 1


@triton.jit
def _bin_indices(scores: tensor, row_max: tensor, bin_scale: tensor) -> tensor:
    """Returns each score's histogram bin. A better score never has a later bin."""
    return tl.minimum((row_max - scores) * bin_scale, BINS - 1).to(tl.int32)
