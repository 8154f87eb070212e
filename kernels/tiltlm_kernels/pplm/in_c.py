"""PPLM's attention and cache update in C."""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.pplm import SMALLEST_NORM, Back, Descent, StepSettings


def traced_attention(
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


def update_cache_(keys: Descent, values: Descent, norms: Tensor, settings: StepSettings) -> None:
    parts = [x for part in (keys, values) for x in (part.cache, part.weights.contiguous(), part.vectors.contiguous())]
    own_norms = norms.contiguous()
    sizes = [*keys.weights.shape, keys.cache.shape[3], *keys.cache.stride()[:2], *values.cache.stride()[:2]]
    native.call("update", [*parts, *(x.contiguous() for x in settings), own_norms], sizes, SMALLEST_NORM)
    norms.copy_(own_norms)
