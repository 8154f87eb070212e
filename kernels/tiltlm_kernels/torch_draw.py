"""Truncation and the draw, in torch operations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.settings import ID_BITS, MAX_TEMPERATURE, MIN_TEMPERATURE, Sampling
from tiltlm_kernels.torch_scores import drop_nan_

GROUP = 64
SMALL_K = 64
NUCLEUS_TRIES = (64, 512, 4096)  # top-p alone looks this deep before it sorts a whole row


def draw(scores: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """Ids [B] from float32 scores [B, V], which this overwrites."""
    maxima = _group_maxima(scores)
    if not (maxima < math.inf).all():
        maxima = _group_maxima(drop_nan_(scores))

    vocab = scores.shape[1]
    top_k = torch.where(sampling.temperature == 0, 1, sampling.top_k)
    temperature = sampling.temperature.clamp(MIN_TEMPERATURE, MAX_TEMPERATURE)
    sampling = Sampling(temperature, top_k, sampling.top_p)
    has_k = (top_k > 0) & (top_k < vocab)
    has_p = sampling.top_p < 1

    # Rows are drawn with others of their kind, so that one deep row does not slow the shallow ones.
    ids = torch.empty(len(scores), dtype=torch.int64, device=scores.device)
    for kind, draw_kind in (
        (has_k & (top_k <= SMALL_K), _draw_top_k),
        (has_k & (top_k > SMALL_K), _draw_top_k),
        (~has_k & has_p, _draw_nucleus),
        (~has_k & ~has_p, _draw_whole),
    ):
        if kind.all():
            ids = draw_kind(scores, maxima, uniform, sampling)
            break
        if kind.any():
            ids[kind] = draw_kind(scores[kind], maxima[kind], uniform[kind], Sampling(*(x[kind] for x in sampling)))
    return ids.masked_fill_(maxima.amax(1) == -math.inf, -1)


def _draw_top_k(scores: Tensor, maxima: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    values, ids = _best(scores, maxima, int(sampling.top_k.max()))
    weights = _weights(values, values[:, :1], sampling)
    weights.masked_fill_(torch.arange(ids.shape[1], device=ids.device) >= sampling.top_k[:, None], 0)
    if (sampling.top_p < 1).any():
        weights = _nucleus(weights, weights.cumsum(1)[:, -1], sampling.top_p)
    return _draw_in_id_order(weights, ids, uniform)


def _draw_nucleus(scores: Tensor, maxima: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    peak = maxima.amax(1, keepdim=True)
    total = _weights(scores, peak, sampling).sum(1)
    drawn = torch.empty(len(scores), dtype=torch.int64, device=scores.device)
    left = torch.arange(len(scores), device=scores.device)
    vocab = scores.shape[1]
    for depth in (*(depth for depth in NUCLEUS_TRIES if depth < vocab), vocab):
        settings = Sampling(*(x[left] for x in sampling))
        values, ids = _best(scores, maxima, depth)
        weights = _weights(values, peak[left], settings)
        drawn[left] = _draw_in_id_order(_nucleus(weights, total[left], settings.top_p), ids, uniform[left])
        deeper = weights.sum(1) < settings.top_p * total[left]
        if not deeper.any():
            break
        left, scores, maxima = left[deeper], scores[deeper], maxima[deeper]
    return drawn


def _draw_whole(scores: Tensor, maxima: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """With no truncation, pick a group by its mass and then a token within it."""
    weights = scores.sub_(maxima.amax(1, keepdim=True)).div_(sampling.temperature[:, None]).exp_()
    masses = _reduce_groups(weights, "sum")
    target = uniform[:, None] * masses.cumsum(1)[:, -1:]
    group = _first_past(masses, target)
    before = F.pad(masses.cumsum(1), (1, 0)).gather(1, group)
    members, ids = _members(weights, group, beyond=0.0)
    return ids.gather(1, _first_past(members, target - before))[:, 0]


def _best(scores: Tensor, maxima: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k best scores and their ids, best first. A token outside the k best groups is beaten k times."""
    if k < maxima.shape[1]:
        group_ids = torch.arange(maxima.shape[1], device=scores.device)
        groups = _sort_keys(maxima, group_ids).topk(k, sorted=False).indices
        scores, ids = _members(scores, groups, beyond=-math.inf)
    else:
        ids = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    order = _sort_keys(scores, ids).topk(k).indices
    return scores.gather(1, order), ids.gather(1, order)


def _sort_keys(scores: Tensor, ids: Tensor) -> Tensor:
    """Distinct integers that order tokens by score, and equal scores by the lower id."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into +0.0
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)
    return ordered.long().bitwise_left_shift_(ID_BITS).sub_(ids)


def _members(values: Tensor, groups: Tensor, beyond: float) -> tuple[Tensor, Tensor]:
    """The values and ids [B, K * GROUP] of the tokens in `groups` [B, K]. The last group may be short."""
    vocab = values.shape[1]
    ids = (groups[:, :, None] * GROUP + torch.arange(GROUP, device=values.device)).flatten(1)
    if vocab % GROUP == 0:
        return values.gather(1, ids), ids
    return values.gather(1, ids.clamp(max=vocab - 1)).masked_fill_(ids >= vocab, beyond), ids


def _group_maxima(scores: Tensor) -> Tensor:
    return _reduce_groups(scores, "amax")


def _reduce_groups(values: Tensor, operation: str) -> Tensor:
    reduce = getattr(torch, operation)
    groups, rest = divmod(values.shape[1], GROUP)
    reduced = reduce(values[:, : groups * GROUP].unflatten(1, (groups, GROUP)), 2)
    return torch.cat([reduced, reduce(values[:, -rest:], 1, keepdim=True)], 1) if rest else reduced


def _weights(scores: Tensor, peak: Tensor, sampling: Sampling) -> Tensor:
    # Subtracting first keeps a tiny temperature from overflowing.
    return (scores - peak).div_(sampling.temperature[:, None]).exp_()


def _nucleus(weights: Tensor, total: Tensor, top_p: Tensor) -> Tensor:
    """Of `weights`, best first, keep those whose betters hold less than top_p of the total; the best always."""
    before = F.pad(weights.cumsum(1)[:, :-1], (1, 0), value=-1.0)
    return weights.masked_fill((before >= (top_p * total)[:, None]) & (top_p < 1)[:, None], 0)


def _draw_in_id_order(weights: Tensor, ids: Tensor, uniform: Tensor) -> Tensor:
    ids, order = ids.sort(1)
    weights = weights.gather(1, order)
    return ids.gather(1, _first_past(weights, uniform[:, None] * weights.cumsum(1)[:, -1:]))[:, 0]


def _first_past(weights: Tensor, target: Tensor) -> Tensor:
    """[B, 1]: the first place with weight whose running sum exceeds the target, or failing that the last."""
    places = torch.arange(weights.shape[1], device=weights.device)
    held = weights > 0
    last = (places * held).amax(1, keepdim=True)
    return torch.where(held & (weights.cumsum(1) > target), places, last).amin(1, keepdim=True)
