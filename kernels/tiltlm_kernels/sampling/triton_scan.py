"""The scan: the pass that reads every logit of every row, over a (row, tile) grid."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling.triton_args import Inputs, Summary
from tiltlm_kernels.sampling.triton_scores import FLOAT_MAX, GROUP, NEG_INF, load_scores, row_settings, weights_of

TILE = tl.constexpr(4096)
SMALL_K = tl.constexpr(64)
BINS = tl.constexpr(1024)


@triton.jit(do_not_specialize=["slots"])
def scan_kernel(inputs: Inputs, summary: Summary, slots: tensor, PAIR: tl.constexpr) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    clean, fused = load_scores(inputs, slots, row, groups_of(tile), PAIR)
    lane = row * (2 if PAIR else 1)
    _summarise(clean, summary, lane, row_settings(inputs, row))
    if PAIR:
        _summarise(fused, summary, lane + 1, row_settings(inputs, row))


@triton.jit
def groups_of(tile: tensor) -> tensor:
    return tl.arange(0, TILE // GROUP) + tile * (TILE // GROUP)


@triton.jit
def searches(top_k: tensor, top_p: tensor) -> tensor:
    """Whether a row's cut is too deep to be found among the groups' maxima."""
    return (top_k > SMALL_K) | ((top_k == 0) & (top_p < 1))


@triton.jit
def _summarise(scores: tensor, summary: Summary, lane: tensor, settings: tl.tuple) -> None:
    temperature, top_k, top_p = settings
    maxima, place = tl.max(scores, 1), lane * tl.num_programs(1) + tl.program_id(1)
    if (top_k > 0) & (top_k <= SMALL_K):
        tl.store(summary.group_max + place * (TILE // GROUP) + tl.arange(0, TILE // GROUP), maxima)
    else:
        peak = tl.max(maxima)
        tl.store(summary.tile_max + place, peak)
        tl.store(summary.tile_floor + place, tl.min(tl.where(maxima > NEG_INF, maxima, FLOAT_MAX)))
        tl.store(summary.tile_mass + place, tl.sum(weights_of(scores, peak, temperature)))
        if searches(top_k, top_p) & (tl.program_id(1) == 0):
            tl.store(summary.histogram + lane * BINS + tl.arange(0, BINS), 0)
