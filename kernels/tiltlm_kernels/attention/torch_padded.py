"""Attention in torch for R queries that are padded to Q tokens, each over a gathered copy of its K keys and values."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.attention import NORM_EPS, AttentionMetadata, AttentionParams, CacheUpdate, LayerCache
from tiltlm_kernels.layers.torch_ops import softcap
from tiltlm_kernels.transfer import upload


class PaddedAttention:
    """R queries of up to Q tokens. The K keys of each are its cached context, and then its Q tokens' keys."""

    def __init__(
        self, host: AttentionMetadata, tiles: np.ndarray, window: int | None, block_size: int, device: torch.device
    ) -> None:
        """Prepares the padding indices, the KV blocks to gather and the attention mask, from metadata on the CPU.

        `tiles` [R, 2] has each query's first index in the flat batch, and its length; `tokens` lists all those indices.
        Draft tokens are not cached, and each sees at most `draft_len` of them.
        """
        firsts, lengths = tiles.T
        offsets, context_lens = np.arange(lengths.max()), host.positions.numpy()[firsts][:, None]
        indices = firsts[:, None] + np.minimum(offsets, lengths[:, None] - 1)  # padded with the query's last token
        valid = np.flatnonzero(offsets < lengths[:, None])
        self._indices, self._valid, self.tokens = (upload(x, device) for x in (indices, valid, indices.flat[valid]))

        first_blocks = (context_lens + 1 - window).clip(min=0) // block_size if window else 0 * context_lens
        last_blocks = (context_lens - 1) // block_size
        columns = first_blocks + np.arange((last_blocks + 1 - first_blocks).max())
        self._blocks, self._used = None, columns <= last_blocks
        if host.block_tables is not None and columns.size:  # padded with the row's first block: others may hold NaN
            rows = host.rows.numpy()[firsts][:, None]
            self._blocks = upload(host.block_tables.numpy()[rows, np.where(self._used, columns, first_blocks)], device)
        self._key_positions = upload(first_blocks * block_size + np.arange(columns.shape[1] * block_size), device)
        self._rows = upload(host.rows[firsts], device)

        self._mask = None  # [R, 1, Q, K]; None where it is plainly causal
        if self._blocks is not None or host.draft_len or (window and window < len(offsets)):
            steps, span = torch.arange(len(offsets), device=device), window or math.inf
            distances, keys = steps[:, None] - steps, self._key_positions[:, None]
            among_tokens = (distances >= 0) & (distances < min(span, host.draft_len or span))
            queries = upload(host.positions.numpy()[indices], device)[:, :, None]
            in_context = (keys < queries[:, :1]) & (keys > queries - span)
            self._mask = torch.cat([in_context, among_tokens.expand(len(firsts), -1, -1)], 2)[:, None]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache | None, params: AttentionParams) -> Tensor:
        """Pads the queries, attends over their cached and new keys, and returns the unpadded [tokens, heads, D]."""
        keys, values = self._keys_and_values(k, v, cache)
        if params.softcap:  # torch's fused attention has none
            probs = self._probs(self._group_queries(q, keys.shape[1]) * params.scale, keys.float(), params)[0]
            return self._unpad((probs @ values.float()).view(len(keys), q.shape[1], -1, q.shape[2]))
        inputs, gqa = (self._pad(q).to(keys.dtype), keys, values, self._mask), q.shape[1] > k.shape[1]
        inputs = inputs if params.sinks is None else _with_sink_key(*inputs, params.sinks / params.scale)
        out = F.scaled_dot_product_attention(*inputs, is_causal=inputs[3] is None, scale=params.scale, enable_gqa=gqa)
        return self._unpad(out[..., : q.shape[2]])

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: LayerCache | None,
        params: AttentionParams,
        update: CacheUpdate | None,
    ) -> Tensor:
        """Returns dq, dk and dv as one float32 [tokens, all heads, D], recomputing the softmax.

        With `update`, it also takes PPLM's gradient step on the cached K and V, within PPLM's window of positions.
        """
        keys, values = (x.float() for x in self._keys_and_values(k, v, cache))
        (num_rows, width), kv_heads = self._indices.shape, k.shape[1]
        is_valid = torch.zeros(num_rows * width, device=q.device).index_fill_(0, self._valid, 1)
        queries = self._group_queries(q, kv_heads) * params.scale
        grad = (self._pad(grad).float() * is_valid.view(num_rows, 1, -1, 1)).reshape(queries.shape)
        probs, scores = self._probs(queries, keys, params)
        score_grads = (grad @ values.mT).mul_(probs)
        score_grads.addcmul_(probs, score_grads.sum(3, keepdim=True), value=-1)
        if params.softcap:
            score_grads *= 1 - (scores / params.softcap).square()
        dq = (score_grads @ keys * params.scale).view(num_rows, -1, width, q.shape[2])
        dk, dv = score_grads[..., -width:].mT @ queries, probs[..., -width:].mT @ grad
        if update and cache and self._blocks is not None:
            mask = self._update_mask(update)  # by cached position; the last score below is the query's own key
            key_grads, value_grads = (score_grads[..., :-1] * mask).mT @ queries, (probs[..., :-1] * mask).mT @ grad
            self._update_cache(cache, update, key_grads, value_grads)
        return self._unpad(torch.cat([dq, dk, dv], 1))

    def _pad(self, x: Tensor) -> Tensor:
        """Gathers [T, heads, D] into [R, heads, Q, D]."""
        return x[self._indices].transpose(1, 2)

    def _unpad(self, x: Tensor) -> Tensor:
        """Flattens [R, heads, Q, D] to [tokens, heads, D], dropping the padding tokens."""
        return x.transpose(1, 2).flatten(0, 1)[self._valid]

    def _group_queries(self, q: Tensor, kv_heads: int) -> Tensor:
        """Gathers [T, heads, D] into float32 [R, kv heads, group size * Q, D]."""
        return self._pad(q).float().reshape(len(self._indices), kv_heads, -1, q.shape[2])

    def _keys_and_values(self, k: Tensor, v: Tensor, cache: LayerCache | None) -> tuple[Tensor, Tensor]:
        """Returns the cached keys and values followed by the new ones, each [R, kv heads, K, D]."""
        if not cache or self._blocks is None:
            return self._pad(k), self._pad(v)
        keys = cache.keys[self._blocks].permute(0, 2, 1, 4, 3).flatten(2, 3)
        values = cache.values[self._blocks].transpose(1, 2).flatten(2, 3)
        return torch.cat([keys, self._pad(k)], 2), torch.cat([values, self._pad(v)], 2)

    def _probs(self, queries: Tensor, keys: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor]:
        """Returns the softmax and the unmasked scores, each [R, kv heads, group size * Q, K]."""
        scores, width = softcap(queries @ keys.mT, params.softcap), self._indices.shape[1]
        causal = torch.ones(width, width, dtype=torch.bool, device=keys.device).tril_()
        mask = causal if self._mask is None else self._mask[:, :, None]
        masked = scores.unflatten(2, (-1, width)).masked_fill(~mask, -math.inf)  # [R, kv heads, group size, Q, K]
        probs = masked.softmax(4)
        if params.sinks is not None:  # the keys' share of a softmax that includes the sink
            probs *= (masked.logsumexp(4, keepdim=True) - params.sinks.view(keys.shape[1], -1, 1, 1)).sigmoid_()
        return probs.flatten(2, 3), scores

    def _update_mask(self, update: CacheUpdate) -> Tensor:
        """Returns PPLM's gradient mask [R, 1, 1, cached keys]: 0 outside a window, and in it 1 or a ramp up to 1."""
        start, length, rises = update.settings[self.tokens, 3:].T[:, :, None]
        ranks = self._key_positions + 1 - start
        weights = torch.where(rises > 0, ranks / length.clamp(min=1), 1)
        return weights.where((ranks > 0) & (ranks <= length), 0)[:, None, None]

    def _update_cache(self, cache: LayerCache, update: CacheUpdate, key_grads: Tensor, value_grads: Tensor) -> None:
        """Takes PPLM's step on the cached keys and values, -= step_size * grad / norm**gamma, and stores the norms."""
        assert self._blocks is not None
        step_size, gamma, keeps_max = update.settings[self.tokens, :3].T
        norms = torch.hypot(key_grads.flatten(1).norm(dim=1), value_grads.flatten(1).norm(dim=1)) + NORM_EPS
        update.norms[self._rows] = norms = norms.maximum(update.norms[self._rows] * keeps_max)
        # Kept finite, so that a gradient of zero moves nothing.
        steps = (step_size / norms.pow(gamma)).clamp_(max=torch.finfo(torch.float32).max)[:, None, None, None]
        in_use = upload(np.flatnonzero(self._used), steps.device)
        for blocks, grads in ((cache.keys.mT, key_grads), (cache.values, value_grads)):
            by_block = (grads * steps).unflatten(2, (self._blocks.shape[1], -1)).transpose(1, 2).flatten(0, 1)
            blocks[self._blocks.flatten()[in_use]] -= by_block[in_use]


def _with_sink_key(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scores: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Adds a key that every query sees, with value 0. In a new dimension of the heads, it gets each head's score."""
    dim, width = q.shape[3], q.shape[2]
    q, k, v = F.pad(q, (0, 8)), F.pad(k, (0, 8, 0, 1)), F.pad(v, (0, 8, 0, 1))  # 8 keeps the heads aligned
    q[..., dim], k[:, :, -1, dim] = scores[:, None], 1
    mask = torch.ones(width, width, dtype=torch.bool, device=q.device).tril_() if mask is None else mask
    return q, k, v, F.pad(mask, (0, 1), value=True)
