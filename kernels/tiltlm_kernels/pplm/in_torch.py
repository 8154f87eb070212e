"""PPLM's attention and cache update in torch operations."""

import math

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.attention.in_torch import capped
from tiltlm_kernels.pplm import SMALLEST_NORM, Back, Descent, StepSettings, in_c


def traced_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float, cap: float = 0
) -> tuple[Tensor, Back]:
    """Store k and v [T, kv heads, D] in the caches' last columns, and attend with q [T, heads, D].

    The caches are [R, kv heads, columns, D], in float32 or q's dtype. `hidden` is [R, 1, T / R, 1, columns]. The way
    back takes the output's float32 gradient, and gives those of q, k and v side by side, and of the two caches.
    """
    if native.takes(q):
        return in_c.traced_attention(q, k, v, keys, values, hidden, scale, cap)
    (rows, kv_heads, _, head_dim), tried = keys.shape, hidden.shape[2]

    def by_key_head(x: Tensor) -> Tensor:
        return x.reshape(rows, tried, kv_heads, -1).transpose(1, 2).reshape(rows, kv_heads, -1, head_dim)

    def by_token(x: Tensor) -> Tensor:
        return x.reshape(rows, kv_heads, tried, -1).transpose(1, 2).reshape(rows * tried, -1, head_dim)

    keys[:, :, -tried:], values[:, :, -tried:] = by_key_head(k), by_key_head(v)
    queries = by_key_head(q.float() * scale)
    scores = capped(queries @ keys.mT, cap)
    slopes = 1 - (scores / cap).square() if cap else None
    scores.unflatten(2, (tried, -1)).masked_fill_(hidden, -math.inf)
    weights = scores.softmax(3)

    def back(grad: Tensor) -> tuple[Tensor, Descent, Descent]:
        grad = by_key_head(grad)
        score_grad = (grad @ values.mT).mul_(weights)
        score_grad.addcmul_(weights, score_grad.sum(3, keepdim=True), value=-1)
        score_grad = score_grad if slopes is None else score_grad.mul_(slopes)
        q_grad = (score_grad @ keys).mul_(scale)
        k_grad, v_grad = _outer(score_grad[..., -tried:], queries), _outer(weights[..., -tried:], grad)
        grads = torch.cat([by_token(x) for x in (q_grad, k_grad, v_grad)], 1)
        return grads, Descent(keys, score_grad, queries), Descent(values, weights, grad)

    return by_token(weights @ values).to(q.dtype), back


def _outer(weights: Tensor, vectors: Tensor) -> Tensor:
    """weights.T @ vectors. With one query that is a plain product, which is faster than a batch of tiny ones."""
    return weights.mT * vectors if weights.shape[2] == 1 else weights.mT @ vectors


def update_cache_(keys: Descent, values: Descent, norms: Tensor, settings: StepSettings) -> None:
    """cache -= step_size * G / N^gamma, with G the masked gradient and N its norm over a row's keys and values.

    `norms` [R] receives N. Where `keeps_largest` is set, N is at least what it held before.
    """
    if native.takes(norms):
        return in_c.update_cache_(keys, values, norms, settings)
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
