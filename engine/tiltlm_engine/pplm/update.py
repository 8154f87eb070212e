"""The masked, normalised step on a steered cache."""

import torch
from torch import Tensor

from tiltlm_engine.model.probe import Factors
from tiltlm_engine.pplm.caches import Group
from tiltlm_engine.pplm.member import Member

SMALLEST_NORM = 1e-15


class Update:
    """C -= step_size * G / N^gamma for a group's first rows, with N for each row and layer."""

    def __init__(self, group: Group, rows: int) -> None:
        members, self._cache, self._norms = group.members[:rows], group.steered.first(rows), group.norms[:rows]
        settings = [(x.plan.control.step_size, x.plan.control.gamma, x.plan.aim is None) for x in members]
        self._step_size, self._gamma, self._keeps_largest = self._norms.new_tensor(settings).T
        masks = [_window_mask(member, self._cache.entries.shape[4]) for member in members]
        self._mask = torch.stack(masks)[:, None, None].to(self._norms.device)

    def __call__(self, layer: int, for_keys: Factors, for_values: Factors) -> None:
        factors = [(weights * self._mask, vectors) for weights, vectors in (for_keys, for_values)]
        norm = (_squared_norm(*factors[0]) + _squared_norm(*factors[1])).sqrt_().add_(SMALLEST_NORM)
        self._norms[:, layer] = norm = norm.maximum(self._norms[:, layer] * self._keeps_largest)
        # Kept finite, so that a gradient of zero moves nothing.
        scale = (self._step_size / norm.pow(self._gamma)).clamp_(max=torch.finfo(norm.dtype).max)[:, None, None, None]
        for cache, (weights, vectors) in zip(self._cache.entries[layer], factors, strict=True):
            _subtract_product_(cache, weights.mul_(scale), vectors)


def _squared_norm(weights: Tensor, vectors: Tensor) -> Tensor:
    """[R]: of weights.T @ vectors, which is the sum over i and j of (w_i . w_j)(v_i . v_j)."""
    if weights.shape[2] == 1:
        return (weights.square().sum(3) * vectors.square().sum(3)).sum((1, 2))
    return ((weights @ weights.mT) * (vectors @ vectors.mT)).sum((1, 2, 3)).clamp_(min=0)


def _subtract_product_(cache: Tensor, weights: Tensor, vectors: Tensor) -> None:
    if weights.shape[2] == 1:
        cache.addcmul_(weights.mT, vectors, value=-1)
    else:
        cache.flatten(0, 1).baddbmm_(weights.flatten(0, 1).mT, vectors.flatten(0, 1), alpha=-1)


def _window_mask(member: Member, columns: int) -> Tensor:
    control, cached = member.plan.control, member.length - 1
    mask = torch.zeros(columns)
    if not 0 < control.window < cached:
        mask[:cached] = 1
        return mask
    first = 0 if control.window_side == "oldest" else cached - control.window
    mask[first : first + control.window] = torch.arange(1, control.window + 1) / control.window if control.decay else 1
    return mask
