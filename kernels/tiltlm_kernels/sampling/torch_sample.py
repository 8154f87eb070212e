"""Top-k, top-p, min-p and inverse-CDF sampling in torch. `group_max` is the maximum of each GROUP adjacent scores."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.sampling.settings import ID_BITS, SamplingTensors, temperature_divisor
from tiltlm_kernels.sampling.torch_scores import replace_nan_

GROUP = 64
SMALL_K = 64
TOP_P_DEPTHS = (64, 512, 4096)  # top-p alone tries these k before it sorts a whole row


def sample_scores(scores: Tensor, uniform: Tensor, sampling: SamplingTensors) -> Tensor:
    """Returns ids [B] sampled from float32 scores [B, V], which this overwrites. V is a multiple of GROUP."""
    group_max = _split_groups(scores).amax(2)
    if not group_max.amax() < math.inf:
        group_max = _split_groups(replace_nan_(scores)).amax(2)

    top_k = sampling.top_k.masked_fill(sampling.temperature == 0, 1)
    sampling = sampling._replace(temperature=temperature_divisor(sampling.temperature), top_k=top_k)

    # Rows are batched by method and by size of k, so that one large k does not slow the small ones.
    rows_by_method: dict[tuple[Callable[..., Tensor], bool], list[int]] = {}
    for row, (k, p) in enumerate(zip(top_k.tolist(), sampling.top_p.tolist(), strict=True)):
        method = _sample_top_k if 0 < k < scores.shape[1] else _sample_top_p if p < 1 else _sample_untruncated
        rows_by_method.setdefault((method, k > SMALL_K), []).append(row)
    ids = torch.empty(len(scores), dtype=torch.int64, device=scores.device)
    for (method, _), rows in rows_by_method.items():
        if len(rows_by_method) == 1:
            ids = method(scores, group_max, uniform, sampling)
        else:
            ids[rows] = method(scores[rows], group_max[rows], uniform[rows], sampling.select(rows))
    return ids.masked_fill_(group_max.amax(1) == -math.inf, -1)


def _sample_top_k(scores: Tensor, group_max: Tensor, uniform: Tensor, sampling: SamplingTensors) -> Tensor:
    values, ids = _top_k(scores, group_max, int(sampling.top_k.max()))
    weights = _exp_weights(values, values[:, :1], sampling)
    weights.masked_fill_(torch.arange(ids.shape[1], device=ids.device) >= sampling.top_k[:, None], 0)
    if (sampling.top_p < 1).any():
        weights = _apply_top_p(weights, weights.cumsum(1)[:, -1], sampling.top_p)
    return _sample_in_id_order(_apply_min_p_(weights, sampling), ids, uniform)


def _sample_top_p(scores: Tensor, group_max: Tensor, uniform: Tensor, sampling: SamplingTensors) -> Tensor:
    """Samples rows with top-p alone, from a top-k that grows until it holds the nucleus."""
    row_max = group_max.amax(1, keepdim=True)
    total = _exp_weights(scores, row_max, sampling).sum(1)
    sampled = torch.empty(len(scores), dtype=torch.int64, device=scores.device)
    pending = torch.arange(len(scores), device=scores.device)
    vocab = scores.shape[1]
    for depth in (*(depth for depth in TOP_P_DEPTHS if depth < vocab), vocab):
        settings = sampling.select(pending)
        values, ids = _top_k(scores, group_max, depth)
        weights = _exp_weights(values, row_max[pending], settings)
        kept = _apply_min_p_(_apply_top_p(weights, total[pending], settings.top_p), settings)
        sampled[pending] = _sample_in_id_order(kept, ids, uniform[pending])
        unfinished = (weights.sum(1) < settings.top_p * total[pending]) & (weights[:, -1] >= settings.min_p)
        if not unfinished.any():
            break
        pending, scores, group_max = pending[unfinished], scores[unfinished], group_max[unfinished]
    return sampled


def _sample_untruncated(scores: Tensor, group_max: Tensor, uniform: Tensor, sampling: SamplingTensors) -> Tensor:
    """Samples rows with no top-k or top-p: first a group by its mass, and then a token within it."""
    weights = scores.sub_(group_max.amax(1, keepdim=True)).div_(sampling.temperature[:, None]).exp_()
    masses = _split_groups(_apply_min_p_(weights, sampling)).sum(2)
    target = uniform[:, None] * masses.cumsum(1)[:, -1:]
    group = _inverse_cdf(masses, target)
    before = F.pad(masses.cumsum(1), (1, 0)).gather(1, group)
    members = _split_groups(weights)[torch.arange(len(group), device=group.device), group[:, 0]]
    return (group * GROUP + _inverse_cdf(members, target - before))[:, 0]


def _top_k(scores: Tensor, group_max: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each row's k best scores and their ids, best first. They lie in the k groups with the best maxima."""
    if k >= group_max.shape[1]:
        ids = _stable_top_k(scores, k)
        return scores.gather(1, ids), ids

    # Few tokens reach the k-th best group maximum. Find them, in id order, and rank only those.
    threshold = group_max.topk(k, sorted=False).values.amin(1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    row, group = (group_max >= threshold).nonzero(as_tuple=True)
    members = scores.view(-1, GROUP).index_select(0, row.mul(group_max.shape[1]).add_(group))
    found = _sparse_nonzero(members >= threshold.index_select(0, row))
    entry = found // GROUP
    row, ids = row.index_select(0, entry), group.index_select(0, entry).mul_(GROUP).add_(found % GROUP)

    counts = row.bincount(minlength=len(scores))
    width = max(k, int(counts.max()))
    filled = torch.arange(width, device=row.device) < counts[:, None]
    values = scores.new_full(filled.shape, -math.inf).masked_scatter_(filled, members.take(found))
    indices = _stable_top_k(values, k)
    return values.gather(1, indices), ids.new_zeros(filled.shape).masked_scatter_(filled, ids).gather(1, indices)


def _sparse_nonzero(mask: Tensor) -> Tensor:
    """Returns `nonzero` of a flattened sparse mask. Testing eight bytes at a time is several times faster."""
    words = mask.view(-1).view(torch.int64).nonzero()[:, 0]
    word, offset = mask.view(-1, 8).index_select(0, words).nonzero(as_tuple=True)
    return words.index_select(0, word).mul_(8).add_(offset)


def _stable_top_k(values: Tensor, k: int) -> Tensor:
    """Returns the indices of each row's k best values, best first. Ties go to the lower index."""
    best, indices = values.topk(min(k + 1, values.shape[1]))
    indices = indices[:, :k]
    # topk orders ties arbitrarily, so rows with a tie are ranked again by keys that are all distinct.
    tied = ((best[:, 1:] == best[:, :-1]) & (best[:, 1:] > -math.inf)).any(1)
    if tied.any():
        bits = (values[tied] + 0.0).view(torch.int32)  # adding zero turns -0.0 into +0.0
        keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << ID_BITS
        indices[tied] = keys.sub_(torch.arange(values.shape[1], device=values.device)).topk(k).indices
    return indices


def _split_groups(values: Tensor) -> Tensor:
    return values.unflatten(1, (-1, GROUP))


def _exp_weights(scores: Tensor, row_max: Tensor, sampling: SamplingTensors) -> Tensor:
    """Returns unnormalised probabilities. Subtracting first keeps a tiny temperature from overflowing."""
    return (scores - row_max).div_(sampling.temperature[:, None]).exp_()


def _apply_top_p(weights: Tensor, total: Tensor, top_p: Tensor) -> Tensor:
    """Zeroes the sorted weights that come after top_p of the total has been reached. The first is always kept."""
    before = F.pad(weights.cumsum(1)[:, :-1], (1, 0), value=-1.0)
    return weights.masked_fill((before >= (top_p * total)[:, None]) & (top_p < 1)[:, None], 0)


def _apply_min_p_(weights: Tensor, sampling: SamplingTensors) -> Tensor:
    """Zeroes the weights below min_p. The likeliest token's weight must be 1."""
    return weights.masked_fill_(weights < sampling.min_p[:, None], 0) if sampling.min_p.any() else weights


def _sample_in_id_order(weights: Tensor, ids: Tensor, uniform: Tensor) -> Tensor:
    """Samples one of `ids` by its weight. The CDF runs in token id order, as it does on every backend."""
    ids, order = ids.sort(1)
    weights = weights.gather(1, order)
    return ids.gather(1, _inverse_cdf(weights, uniform[:, None] * weights.cumsum(1)[:, -1:]))[:, 0]


def _inverse_cdf(weights: Tensor, target: Tensor) -> Tensor:
    """Returns [B, 1]: the first index with weight whose cumulative sum exceeds the target, or else the last."""
    indices = torch.arange(weights.shape[1], device=weights.device)
    nonzero = weights > 0
    last = (indices * nonzero).amax(1, keepdim=True)
    return torch.where(nonzero & (weights.cumsum(1) > target), indices, last).amin(1, keepdim=True)
