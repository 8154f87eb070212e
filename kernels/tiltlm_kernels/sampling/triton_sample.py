"""The last Triton sampling kernel, which draws each row's token. A group is 64 adjacent tokens, and a tile 4,096."""

import triton
import triton.language as tl
from triton.language import tensor

from tiltlm_kernels.sampling.triton_args import GROUP, SMALL_K, TILE, Inputs, ValenceArgs, Workspace
from tiltlm_kernels.sampling.triton_cutoff import inverse_cdf, shortlist_cutoff, sort_keys, top_k_cutoff, top_p_cutoff
from tiltlm_kernels.sampling.triton_scan import load_tile_scores, needs_shortlist, partition_tile, row_stats
from tiltlm_kernels.sampling.triton_scores import NEG_INF, apply_min_p, exp_weights, load_scores, row_params


@triton.jit(do_not_specialize=["num_terms"], do_not_specialize_on_alignment=["uniforms"])
def sample_kernel(
    inputs: Inputs,
    workspace: Workspace,
    num_terms: tensor,
    uniforms: tensor,
    sampled: tensor,
    valence_args: ValenceArgs,
    PPLM_PAIR: tl.constexpr,
    TILES: tl.constexpr,  # the number of tiles, rounded up to a power of two
) -> None:
    """Samples one row's token. With PPLM_PAIR it draws a clean and a steered one, and picks by their sentiment."""
    row = tl.program_id(0).to(tl.int64)
    if PPLM_PAIR:
        plain = _sample_dist(inputs, workspace, (num_terms, row, 2 * row), uniforms, False, TILES)
        fused = _sample_dist(inputs, workspace, (num_terms, row, 2 * row + 1), uniforms, True, TILES)
        tl.store(sampled + 2 * row, plain)
        tl.store(sampled + 2 * row + 1, fused)
        valid = (plain >= 0) & (fused >= 0)
        valence = valence_args.valence + row * valence_args.valence_stride
        change = tl.load(valence + fused, mask=valid) - tl.load(valence + plain, mask=valid)
        changed = tl.load(valence_args.direction + row) * change > tl.load(valence_args.min_change + row)
        tl.store(valence_args.ids + row, tl.where(valid, tl.where(changed, fused, plain), -1))
    else:
        tl.store(sampled + row, _sample_dist(inputs, workspace, (num_terms, row, row), uniforms, False, TILES))


@triton.jit
def _sample_dist(
    inputs: Inputs, workspace: Workspace, index: tl.tuple, uniforms: tensor, FUSED: tl.constexpr, TILES: tl.constexpr
) -> tensor:
    """Samples a token from the clean logits, or if FUSED from their mix with the steered ones, by top-k's size."""
    _, row, dist_id = index  # the number of logit biases, the batch row, and the distribution's row in the workspace
    top_k = row_params(inputs, row)[1]
    uniform = tl.load(uniforms + dist_id)
    if (top_k > 0) & (top_k <= SMALL_K):
        token = _sample_small_top_k(inputs, workspace, index, uniform, FUSED, TILES)
    else:
        token = _sample_by_tiles(inputs, workspace, index, uniform, FUSED, TILES)
    return token


@triton.jit
def _sample_small_top_k(
    inputs: Inputs, workspace: Workspace, index: tl.tuple, uniform: tensor, FUSED: tl.constexpr, TILES: tl.constexpr
) -> tensor:
    """Samples from the k groups with the best maxima, which must hold the k best tokens."""
    num_terms, row, dist_id = index
    temperature, top_k, top_p = row_params(inputs, row)
    groups, count = tl.arange(0, TILES * (TILE // GROUP)), tl.cdiv(inputs.vocab, TILE) * (TILE // GROUP)
    group_max = tl.load(workspace.group_max + dist_id * count + groups, mask=groups < count, other=NEG_INF)
    keys = sort_keys(group_max, groups)
    chosen = (keys >= top_k_cutoff(keys, top_k)).to(tl.int32)

    # Compacts the chosen groups in ascending order, through memory.
    best_groups = workspace.best_groups + dist_id * SMALL_K
    tl.store(best_groups + tl.cumsum(chosen, 0) - 1, groups, mask=chosen != 0)
    tl.debug_barrier()
    ranks = tl.arange(0, SMALL_K)
    best = tl.load(best_groups + ranks, mask=ranks < top_k, other=0)
    best = tl.where(ranks < top_k, best, TILES * (TILE // GROUP) + ranks)  # past the vocabulary, and distinct
    ids = tl.reshape(best[:, None] * GROUP + tl.arange(0, GROUP)[None, :], (SMALL_K * GROUP,))

    scores = tl.reshape(load_scores(inputs, num_terms, row, best, FUSED)[1], (SMALL_K * GROUP,))
    keys = sort_keys(scores, tl.arange(0, SMALL_K * GROUP))
    weights = tl.where(keys >= top_k_cutoff(keys, top_k), exp_weights(scores, tl.max(scores), temperature), 0.0)
    if top_p < 1:
        weights = tl.where(keys >= top_p_cutoff(keys, weights, top_p * tl.sum(weights)), weights, 0.0)
    weights = apply_min_p(weights, inputs, row)
    return inverse_cdf(weights, ids, uniform * tl.sum(weights))


@triton.jit
def _sample_by_tiles(
    inputs: Inputs, workspace: Workspace, index: tl.tuple, uniform: tensor, FUSED: tl.constexpr, TILES: tl.constexpr
) -> tensor:
    """Samples without a small top-k: picks a tile by its mass after truncation, and then a token within that tile."""
    num_terms, row, dist_id = index
    temperature, top_k, top_p = row_params(inputs, row)
    row_max, bin_scale, masses = row_stats(inputs, workspace, row, dist_id, TILES)
    tiles, count, cutoff = tl.arange(0, TILES), tl.cdiv(inputs.vocab, TILE), tl.zeros((), tl.int64)
    if needs_shortlist(inputs, row):  # the exact cutoff is among the tokens that an earlier kernel listed
        counts = tl.load(workspace.shortlist_len + dist_id * count + tiles, mask=tiles < count, other=0)
        kept_mass = tl.load(workspace.kept_mass + dist_id * count + tiles, mask=tiles < count, other=0.0)
        shortlist = workspace.shortlist + dist_id * count * TILE, counts, row_max, temperature
        min_p = tl.load(inputs.min_p + row)
        cutoff, masses = shortlist_cutoff(shortlist, top_k, top_p, min_p, tl.sum(masses), tl.sum(kept_mass), TILES)
        masses += kept_mass

    target = uniform * tl.sum(masses)
    tile = tl.maximum(inverse_cdf(masses, tiles, target), 0)
    scores = load_tile_scores(inputs, num_terms, row, tile, FUSED)
    weights = apply_min_p(exp_weights(scores, row_max, temperature), inputs, row)
    if needs_shortlist(inputs, row):
        kept, listed, indices = partition_tile(
            scores, row_max, bin_scale, tl.load(workspace.cutoff_bin + dist_id), top_k
        )
        weights = tl.where(kept | (listed & (sort_keys(scores, tile * TILE + indices) >= cutoff)), weights, 0.0)
    return inverse_cdf(weights, tile * TILE + tl.arange(0, TILE), target - tl.sum(tl.where(tiles < tile, masses, 0.0)))
