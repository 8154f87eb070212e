"""The finish: one program a row turns the scan's summary into a token."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling.triton_args import Choice, Inputs, Summary
from tiltlm_kernels.sampling.triton_scan import GROUP, TILE
from tiltlm_kernels.sampling.triton_scores import FLOAT_MAX, NEG_INF, load_scores, row_settings, weights_of
from tiltlm_kernels.sampling.triton_select import count_cut, first_past, mass_cut, sort_keys

SMALL_K = tl.constexpr(64)


@triton.jit(do_not_specialize=["slots"])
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

    scores = load_scores(inputs, slots, row, ids, ids < inputs.vocab, FUSED)[1]
    keys = sort_keys(scores, tl.arange(0, SMALL_K * GROUP))
    weights = tl.where(keys >= count_cut(keys, top_k), weights_of(scores, tl.max(scores), temperature), 0.0)
    if top_p < 1:
        weights = tl.where(keys >= mass_cut(keys, weights, top_p * tl.sum(weights)), weights, 0.0)
    return first_past(weights, ids, uniform * tl.sum(weights))


@triton.jit
def _draw_by_tiles(
    inputs: Inputs, summary: Summary, at: tl.tuple, uniform: tensor, FUSED: tl.constexpr, TILES: tl.constexpr
) -> tensor:
    """Pick a tile by its mass, and read that tile again. A large k, or top-p alone, first searches for its cut."""
    _, row, lane = at
    temperature, top_k, top_p = row_settings(inputs, row)
    peak = tl.max(_group_maxima(inputs, summary, lane, TILES)[0])
    tiles, tile_count = tl.arange(0, TILES), tl.cdiv(inputs.vocab, TILE)

    cut = sort_keys(tl.full((), NEG_INF, tl.float32), 0) + 1  # every finite score reaches it
    if top_k > 0:
        cut = _search_cut(inputs, at, peak, cut, top_k.to(tl.float32), False, FUSED, TILES)
        masses = _masses_above(inputs, at, peak, cut, FUSED, TILES)[0]
    else:
        place = lane * tile_count + tiles
        tile_max = tl.load(summary.tile_max + place, mask=tiles < tile_count, other=NEG_INF)
        masses = tl.load(summary.tile_mass + place, mask=tiles < tile_count, other=0.0)
        masses *= weights_of(tile_max, peak, temperature)
    if top_p < 1:
        cut = _search_cut(inputs, at, peak, cut, top_p * tl.sum(masses), True, FUSED, TILES)
        masses = _masses_above(inputs, at, peak, cut, FUSED, TILES)[0]

    target = uniform * tl.sum(masses)
    tile = tl.maximum(first_past(masses, tiles, target), 0)
    weights, _, ids = _tile_above(inputs, at, tile, peak, cut, FUSED)
    return first_past(weights, ids, target - tl.sum(tl.where(tiles < tile, masses, 0.0)))


@triton.jit
def _search_cut(
    inputs: Inputs,
    at: tl.tuple,
    peak: tensor,
    low: tensor,
    target: tensor,
    BY_MASS: tl.constexpr,
    FUSED: tl.constexpr,
    TILES: tl.constexpr,
) -> tensor:
    """Bisect above `low`, a pass each time, for the highest cut that keeps `target` tokens or that much mass."""
    high = sort_keys(tl.maximum(peak, -FLOAT_MAX), 0) + 1
    reach_low, reach_high = tl.full((), 1 << 30, tl.int32), tl.zeros((), tl.int32)
    while (reach_low - reach_high > 1) & (high - low > 1):
        middle = (low + high) >> 1
        masses, reach = _masses_above(inputs, at, peak, middle, FUSED, TILES)
        kept = tl.sum(masses) if BY_MASS else reach.to(tl.float32)
        if (kept >= target) & (reach > 0):
            low, reach_low = middle, reach
        else:
            high, reach_high = middle, reach
    return low


@triton.jit
def _masses_above(
    inputs: Inputs, at: tl.tuple, peak: tensor, cut: tensor, FUSED: tl.constexpr, TILES: tl.constexpr
) -> tuple[tensor, tensor]:
    """One pass: each tile's mass of the tokens that reach `cut`, and how many do in all."""
    masses = tl.zeros((TILES,), tl.float32)
    reach, tile = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while tile * TILE < inputs.vocab:
        weights, above, _ = _tile_above(inputs, at, tile, peak, cut, FUSED)
        masses = tl.where(tl.arange(0, TILES) == tile, tl.sum(weights), masses)
        reach += tl.sum(above.to(tl.int32))
        tile += 1
    return masses, reach


@triton.jit
def _tile_above(
    inputs: Inputs, at: tl.tuple, tile: tensor, peak: tensor, cut: tensor, FUSED: tl.constexpr
) -> tuple[tensor, tensor, tensor]:
    """A tile's weights (0 below `cut`), which of its tokens reach `cut`, and their ids."""
    slots, row, _ = at
    ids = tile * TILE + tl.arange(0, TILE)
    scores = load_scores(inputs, slots, row, ids, ids < inputs.vocab, FUSED)[1]
    above = sort_keys(scores, ids) >= cut
    return tl.where(above, weights_of(scores, peak, row_settings(inputs, row)[0]), 0.0), above, ids


@triton.jit
def _group_maxima(inputs: Inputs, summary: Summary, lane: tensor, TILES: tl.constexpr) -> tuple[tensor, tensor]:
    groups, count = tl.arange(0, TILES * (TILE // GROUP)), tl.cdiv(inputs.vocab, TILE) * (TILE // GROUP)
    return tl.load(summary.group_max + lane * count + groups, mask=groups < count, other=NEG_INF), groups
