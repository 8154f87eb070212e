"""PPLM's attention and cache update on dense caches, in C where it takes the tensors, and otherwise in torch."""

import math

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.attention.in_torch import capped
from tiltlm_kernels.pplm import SMALLEST_NORM, Back, Descent, StepSettings


def traced_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float, cap: float = 0
) -> tuple[Tensor, Back]:
    """Store k and v [T, kv heads, D] in the caches' last columns, and attend with q [T, heads, D].

    The caches are [R, kv heads, columns, D], in float32 or q's dtype. `hidden` is [R, 1, T / R, 1, columns]. The way
    back takes the output's float32 gradient, and gives those of q, k and v side by side, and of the two caches.
    """
    if native.takes(q):
        return _traced_attention_in_c(q, k, v, keys, values, hidden, scale, cap)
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
        return _update_in_c(keys, values, norms, settings)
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


def _traced_attention_in_c(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float, cap: float = 0
) -> tuple[Tensor, Back]:
    (rows, kv_heads, columns, dim), (tokens, heads, _) = keys.shape, q.shape
    group, tried = heads // kv_heads, tokens // rows
    newest = [x if x.stride()[1:] == (dim, 1) else x.contiguous() for x in (q, k, v)]
    queries, weights = (q.new_empty(rows, kv_heads, tried * group, x, dtype=torch.float32) for x in (dim, columns))
    tensors, out = [*newest, keys, values, hidden.contiguous(), queries, weights], q.new_empty(q.shape)
    sizes = [*keys.shape, group, tried, *keys.stride()[:2], *(x.stride(0) for x in newest), keys.dtype != torch.float32]
    native.call("traced_attention", [*tensors, out, None, None, None], sizes, scale, cap)
    tensors[:3] = [queries] * 3  # the way back reads no q, k or v, so they need not stay alive

    def back(grad: Tensor) -> tuple[Tensor, Descent, Descent]:
        grads = grad.new_zeros(tokens, heads + 2 * kv_heads, dim)
        out_grad, score_grad = torch.empty_like(queries), torch.empty_like(weights)
        native.call("traced_attention", [*tensors, grads, grad.contiguous(), out_grad, score_grad], sizes, scale, cap)
        return grads, Descent(keys, score_grad, queries), Descent(values, weights, out_grad)

    return out, back


def _update_in_c(keys: Descent, values: Descent, norms: Tensor, settings: StepSettings) -> None:
    parts = [x for part in (keys, values) for x in (part.cache, part.weights.contiguous(), part.vectors.contiguous())]
    own_norms = norms.contiguous()
    sizes = [*keys.weights.shape, keys.cache.shape[3], *keys.cache.stride()[:2], *values.cache.stride()[:2]]
    native.call("update", [*parts, *(x.contiguous() for x in settings), own_norms], sizes, SMALLEST_NORM)
    norms.copy_(own_norms)
