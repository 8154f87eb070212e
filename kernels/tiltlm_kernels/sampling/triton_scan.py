"""The scan: the one pass that reads every logit, over a (row, tile) grid."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling.triton_args import Inputs, Summary
from tiltlm_kernels.sampling.triton_scores import load_scores, row_settings, weights_of

GROUP = tl.constexpr(64)
TILE = tl.constexpr(4096)


@triton.jit(do_not_specialize=["slots"])
def scan_kernel(inputs: Inputs, summary: Summary, slots: tensor, PAIR: tl.constexpr) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = tile * TILE + tl.arange(0, TILE // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    clean, fused = load_scores(inputs, slots, row, ids, ids < inputs.vocab, PAIR)
    temperature, top_k, _ = row_settings(inputs, row)
    lane = row * (2 if PAIR else 1)
    _summarise(clean, summary, lane * tl.num_programs(1) + tile, temperature, top_k)
    if PAIR:
        _summarise(fused, summary, (lane + 1) * tl.num_programs(1) + tile, temperature, top_k)


@triton.jit
def _summarise(scores: tensor, summary: Summary, place: tensor, temperature: tensor, top_k: tensor) -> None:
    maxima = tl.max(scores, 1)
    tl.store(summary.group_max + place * (TILE // GROUP) + tl.arange(0, TILE // GROUP), maxima)
    if top_k == 0:
        peak = tl.max(maxima)
        tl.store(summary.tile_max + place, peak)
        tl.store(summary.tile_mass + place, tl.sum(weights_of(scores, peak, temperature)))
