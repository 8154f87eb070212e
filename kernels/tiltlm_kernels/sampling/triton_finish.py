"""The finish: one program a row turns the scan's summary into a token."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling.triton_args import Choice, Inputs, Summary
from tiltlm_kernels.sampling.triton_narrow import is_listed, overview, sorted_out, tile_scores
from tiltlm_kernels.sampling.triton_scan import SMALL_K, TILE
from tiltlm_kernels.sampling.triton_scores import GROUP, NEG_INF, likely, load_scores, row_settings, weights_of
from tiltlm_kernels.sampling.triton_search import list_cut
from tiltlm_kernels.sampling.triton_select import count_cut, first_past, mass_cut, sort_keys


@triton.jit(do_not_specialize=["slots"], do_not_specialize_on_alignment=["uniforms"])
def finish_kernel(
    inputs: Inputs,
    summary: Summary,
    slots: tensor,
    uniforms: tensor,
    drawn: tensor,
    choice: Choice,
    PAIR: tl.constexpr,
    TILES: tl.constexpr,  # the number of tiles, rounded up to a power of two
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if PAIR:
        plain = _draw(inputs, summary, (slots, row, 2 * row), uniforms, False, TILES)
        fused = _draw(inputs, summary, (slots, row, 2 * row + 1), uniforms, True, TILES)
        tl.store(drawn + 2 * row, plain)
        tl.store(drawn + 2 * row + 1, fused)
        both = (plain >= 0) & (fused >= 0)
        valence = choice.valence + row * choice.valence_stride
        change = tl.load(valence + fused, mask=both) - tl.load(valence + plain, mask=both)
        changed = tl.load(choice.direction + row) * change > tl.load(choice.min_change + row)
        tl.store(choice.ids + row, tl.where(both, tl.where(changed, fused, plain), -1))
    else:
        tl.store(drawn + row, _draw(inputs, summary, (slots, row, row), uniforms, False, TILES))


@triton.jit
def _draw(
    inputs: Inputs, summary: Summary, at: tl.tuple, uniforms: tensor, FUSED: tl.constexpr, TILES: tl.constexpr
) -> tensor:
    """One lane's token. `at` is (bias slots a row, the row, the lane)."""
    _, row, lane = at
    top_k = row_settings(inputs, row)[1]
    uniform = tl.load(uniforms + lane)
    if (top_k > 0) & (top_k <= SMALL_K):
        token = _draw_from_best_groups(inputs, summary, at, uniform, FUSED, TILES)
    else:
        token = _draw_by_tiles(inputs, summary, at, uniform, FUSED, TILES)
    return token


@triton.jit
def _draw_from_best_groups(
    inputs: Inputs, summary: Summary, at: tl.tuple, uniform: tensor, FUSED: tl.constexpr, TILES: tl.constexpr
) -> tensor:
    """Read only the k best groups again: a token outside them is beaten by k group maxima."""
    slots, row, lane = at
    temperature, top_k, top_p = row_settings(inputs, row)
    maxima, groups = _group_maxima(inputs, summary, lane, TILES)
    keys = sort_keys(maxima, groups)
    chosen = (keys >= count_cut(keys, top_k)).to(tl.int32)

    # Through memory, the chosen groups close ranks in ascending order.
    best_groups = summary.best_groups + lane * SMALL_K
    tl.store(best_groups + tl.cumsum(chosen, 0) - 1, groups, mask=chosen != 0)
    tl.debug_barrier()
    ranks = tl.arange(0, SMALL_K)
    best = tl.load(best_groups + ranks, mask=ranks < top_k, other=0)
    best = tl.where(ranks < top_k, best, TILES * (TILE // GROUP) + ranks)  # past the vocabulary, and distinct
    ids = tl.reshape(best[:, None] * GROUP + tl.arange(0, GROUP)[None, :], (SMALL_K * GROUP,))

    scores = tl.reshape(load_scores(inputs, slots, row, best, FUSED)[1], (SMALL_K * GROUP,))
    keys = sort_keys(scores, tl.arange(0, SMALL_K * GROUP))
    weights = tl.where(keys >= count_cut(keys, top_k), weights_of(scores, tl.max(scores), temperature), 0.0)
    if top_p < 1:
        weights = tl.where(keys >= mass_cut(keys, weights, top_p * tl.sum(weights)), weights, 0.0)
    weights = likely(weights, inputs, row)
    return first_past(weights, ids, uniform * tl.sum(weights))


@triton.jit
def _draw_by_tiles(
    inputs: Inputs, summary: Summary, at: tl.tuple, uniform: tensor, FUSED: tl.constexpr, TILES: tl.constexpr
) -> tensor:
    """Pick a tile by its survivors' mass, and read that tile again."""
    slots, row, lane = at
    temperature, top_k, top_p = row_settings(inputs, row)
    peak, scale, masses = overview(inputs, summary, row, lane, TILES)
    tiles, count, cut = tl.arange(0, TILES), tl.cdiv(inputs.vocab, TILE), tl.zeros((), tl.int64)
    if is_listed(inputs, row):
        counts = tl.load(summary.tile_listed + lane * count + tiles, mask=tiles < count, other=0)
        sure = tl.load(summary.tile_sure + lane * count + tiles, mask=tiles < count, other=0.0)
        listing = summary.listed + lane * count * TILE, counts, peak, temperature
        cut, masses = list_cut(listing, top_k, top_p, tl.load(inputs.min_p + row), tl.sum(masses), tl.sum(sure), TILES)
        masses += sure

    target = uniform * tl.sum(masses)
    tile = tl.maximum(first_past(masses, tiles, target), 0)
    scores = tile_scores(inputs, slots, row, tile, FUSED)
    weights = likely(weights_of(scores, peak, temperature), inputs, row)
    if is_listed(inputs, row):
        safe, listed, places = sorted_out(scores, peak, scale, tl.load(summary.edge + lane), top_k)
        weights = tl.where(safe | (listed & (sort_keys(scores, tile * TILE + places) >= cut)), weights, 0.0)
    return first_past(weights, tile * TILE + tl.arange(0, TILE), target - tl.sum(tl.where(tiles < tile, masses, 0.0)))


@triton.jit
def _group_maxima(inputs: Inputs, summary: Summary, lane: tensor, TILES: tl.constexpr) -> tuple[tensor, tensor]:
    groups, count = tl.arange(0, TILES * (TILE // GROUP)), tl.cdiv(inputs.vocab, TILE) * (TILE // GROUP)
    return tl.load(summary.group_max + lane * count + groups, mask=groups < count, other=NEG_INF), groups
