"""PPLM's cache update in torch operations."""

import torch
from torch import Tensor

from tiltlm_kernels import native, native_pplm
from tiltlm_kernels.cache_update import SMALLEST_NORM, Descent, StepSettings


def update_cache_(keys: Descent, values: Descent, norms: Tensor, settings: StepSettings) -> None:
    if native.takes(norms):
        return native_pplm.update_cache_(keys, values, norms, settings)
    masked = [part._replace(weights=part.weights * settings.mask[:, None, None]) for part in (keys, values)]
    norm = (_squared_norm(masked[0]) + _squared_norm(masked[1])).sqrt_().add_(SMALLEST_NORM)
    torch.maximum(norm, norms * settings.keeps_largest, out=norms)
    # Kept finite, so that a gradient of zero moves nothing.
    scale = (settings.step_size / norms.pow(settings.gamma)).clamp_(max=torch.finfo(norms.dtype).max)
    for cache, weights, vectors in masked:
        weights *= scale[:, None, None, None]
        if weights.shape[2] == 1:
            cache.addcmul_(weights.mT, vectors, value=-1)
        else:
            cache.view(-1, *cache.shape[2:]).baddbmm_(weights.flatten(0, 1).mT, vectors.flatten(0, 1), alpha=-1)


def _squared_norm(part: Descent) -> Tensor:
    """[R]: of weights.T @ vectors, which is the sum over i and j of (w_i . w_j)(v_i . v_j)."""
    _, weights, vectors = part
    if weights.shape[2] == 1:
        return (weights.square().sum(3) * vectors.square().sum(3)).sum((1, 2))
    return ((weights @ weights.mT) * (vectors @ vectors.mT)).sum((1, 2, 3)).clamp_(min=0)
