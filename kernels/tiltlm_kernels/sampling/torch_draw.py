"""Truncation and the draw, in torch operations."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.sampling.settings import ID_BITS, Sampling, divisor
from tiltlm_kernels.sampling.torch_scores import drop_nan_

GROUP = 64
SMALL_K = 64
NUCLEUS_TRIES = (64, 512, 4096)  # top-p alone looks this deep before it sorts a whole row


def draw(scores: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """Ids [B] from float32 scores [B, V], which this overwrites. V is a multiple of GROUP."""
    maxima = _grouped(scores).amax(2)
    if not maxima.amax() < math.inf:
        maxima = _grouped(drop_nan_(scores)).amax(2)

    top_k = sampling.top_k.masked_fill(sampling.temperature == 0, 1)
    sampling = sampling._replace(temperature=divisor(sampling.temperature), top_k=top_k)

    # Rows are drawn with others of their kind, so that one deep row does not slow the shallow ones.
    kinds: dict[tuple[Callable[..., Tensor], bool], list[int]] = {}
    for row, (k, p) in enumerate(zip(top_k.tolist(), sampling.top_p.tolist(), strict=True)):
        way = _draw_top_k if 0 < k < scores.shape[1] else _draw_nucleus if p < 1 else _draw_whole
        kinds.setdefault((way, k > SMALL_K), []).append(row)
    ids = torch.empty(len(scores), dtype=torch.int64, device=scores.device)
    for (way, _), rows in kinds.items():
        if len(kinds) == 1:
            ids = way(scores, maxima, uniform, sampling)
        else:
            ids[rows] = way(scores[rows], maxima[rows], uniform[rows], sampling.select(rows))
    return ids.masked_fill_(maxima.amax(1) == -math.inf, -1)


def _draw_top_k(scores: Tensor, maxima: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    values, ids = _best(scores, maxima, int(sampling.top_k.max()))
    weights = _weights(values, values[:, :1], sampling)
    weights.masked_fill_(torch.arange(ids.shape[1], device=ids.device) >= sampling.top_k[:, None], 0)
    if (sampling.top_p < 1).any():
        weights = _nucleus(weights, weights.cumsum(1)[:, -1], sampling.top_p)
    return _draw_in_id_order(_likely_(weights, sampling), ids, uniform)


def _draw_nucleus(scores: Tensor, maxima: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    peak = maxima.amax(1, keepdim=True)
    total = _weights(scores, peak, sampling).sum(1)
    drawn = torch.empty(len(scores), dtype=torch.int64, device=scores.device)
    left = torch.arange(len(scores), device=scores.device)
    vocab = scores.shape[1]
    for depth in (*(depth for depth in NUCLEUS_TRIES if depth < vocab), vocab):
        settings = sampling.select(left)
        values, ids = _best(scores, maxima, depth)
        weights = _weights(values, peak[left], settings)
        kept = _likely_(_nucleus(weights, total[left], settings.top_p), settings)
        drawn[left] = _draw_in_id_order(kept, ids, uniform[left])
        deeper = (weights.sum(1) < settings.top_p * total[left]) & (weights[:, -1] >= settings.min_p)
        if not deeper.any():
            break
        left, scores, maxima = left[deeper], scores[deeper], maxima[deeper]
    return drawn


def _draw_whole(scores: Tensor, maxima: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """With no top-k or top-p, pick a group by its mass and then a token within it."""
    weights = scores.sub_(maxima.amax(1, keepdim=True)).div_(sampling.temperature[:, None]).exp_()
    masses = _grouped(_likely_(weights, sampling)).sum(2)
    target = uniform[:, None] * masses.cumsum(1)[:, -1:]
    group = _first_past(masses, target)
    before = F.pad(masses.cumsum(1), (1, 0)).gather(1, group)
    members = _grouped(weights)[torch.arange(len(group), device=group.device), group[:, 0]]
    return (group * GROUP + _first_past(members, target - before))[:, 0]


def _best(scores: Tensor, maxima: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k best scores and their ids, best first. A token outside the k best groups is beaten k times."""
    if k >= maxima.shape[1]:
        ids = _top_places(scores, k)
        return scores.gather(1, ids), ids

    # Few tokens reach the k-th best group maximum. Find them, in id order, and rank only those.
    floor = maxima.topk(k, sorted=False).values.amin(1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    row, group = (maxima >= floor).nonzero(as_tuple=True)
    members = scores.view(-1, GROUP).index_select(0, row.mul(maxima.shape[1]).add_(group))
    found = _true_places(members >= floor.index_select(0, row))
    entry = found // GROUP
    row, ids = row.index_select(0, entry), group.index_select(0, entry).mul_(GROUP).add_(found % GROUP)

    counts = row.bincount(minlength=len(scores))
    width = max(k, int(counts.max()))
    filled = torch.arange(width, device=row.device) < counts[:, None]
    values = scores.new_full(filled.shape, -math.inf).masked_scatter_(filled, members.take(found))
    places = _top_places(values, k)
    return values.gather(1, places), ids.new_zeros(filled.shape).masked_scatter_(filled, ids).gather(1, places)


def _true_places(mask: Tensor) -> Tensor:
    """`nonzero` of a flattened, sparse mask. It looks at eight places at a time, which is several times faster."""
    eights = mask.view(-1).view(torch.int64).nonzero()[:, 0]
    eight, place = mask.view(-1, 8).index_select(0, eights).nonzero(as_tuple=True)
    return eights.index_select(0, eight).mul_(8).add_(place)


def _top_places(values: Tensor, k: int) -> Tensor:
    """Where each row's k best values are, best first, and of equal ones the leftmost first."""
    best, places = values.topk(min(k + 1, values.shape[1]))
    places = places[:, :k]
    # topk orders equal values as it likes, so rows with a tie are ranked again by keys that are all distinct.
    tied = ((best[:, 1:] == best[:, :-1]) & (best[:, 1:] > -math.inf)).any(1)
    if tied.any():
        bits = (values[tied] + 0.0).view(torch.int32)  # adding zero turns -0.0 into +0.0
        keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << ID_BITS
        places[tied] = keys.sub_(torch.arange(values.shape[1], device=values.device)).topk(k).indices
    return places


def _grouped(values: Tensor) -> Tensor:
    return values.unflatten(1, (-1, GROUP))


def _weights(scores: Tensor, peak: Tensor, sampling: Sampling) -> Tensor:
    # Subtracting first keeps a tiny temperature from overflowing.
    return (scores - peak).div_(sampling.temperature[:, None]).exp_()


def _nucleus(weights: Tensor, total: Tensor, top_p: Tensor) -> Tensor:
    """Of `weights`, best first, keep those whose betters hold less than top_p of the total; the best always."""
    before = F.pad(weights.cumsum(1)[:, :-1], (1, 0), value=-1.0)
    return weights.masked_fill((before >= (top_p * total)[:, None]) & (top_p < 1)[:, None], 0)


def _likely_(weights: Tensor, sampling: Sampling) -> Tensor:
    """The likeliest token's weight is 1."""
    return weights.masked_fill_(weights < sampling.min_p[:, None], 0) if sampling.min_p.any() else weights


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
