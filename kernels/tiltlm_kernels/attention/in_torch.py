"""Decode attention in torch operations. Each (page, head) is a bag of `embedding_bag`, which copies nothing."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.attention import PAGE, Scoring, in_c
from tiltlm_kernels.transfer import upload


def capped(scores: Tensor, cap: float) -> Tensor:
    return (scores / cap).tanh() * cap if cap else scores


def paged_attention(table: Tensor, positions: Tensor, keys: Tensor, heads: int) -> "Attention | in_c.Attention":
    """Planned once a step, and called once a layer. `table` [B, width] has each row's pages. `keys` are any layer's."""
    return in_c.Attention(table, positions) if in_c.takes(keys) else Attention(table, positions, keys, heads)


class Attention:
    def __init__(self, table: Tensor, positions: Tensor, keys: Tensor, heads: int) -> None:
        table, positions, device, (kv_heads, head_dim) = table.cpu(), positions.cpu(), keys.device, keys.shape[1:3]
        last = positions // PAGE
        rows, places = (torch.arange(table.shape[1]) <= last[:, None]).nonzero(as_tuple=True)  # each [E]
        blocks = table[rows, places, None] * kv_heads + torch.arange(heads) // (heads // kv_heads)
        self._key_bags, self._value_bags = (
            upload(blocks, device, torch.int32).view(-1, 1) * size + torch.arange(size, device=device).int()
            for size in (head_dim, PAGE)
        )
        self._distances = upload((positions[rows] - places * PAGE)[:, None, None] - torch.arange(PAGE), device)
        self._masks: dict[int | None, Tensor] = {}
        self._rows, self._page_counts = upload(rows, device), upload(last + 1, device)
        self._pages = upload(table.gather(1, last[:, None])[:, 0], device)
        self._offsets = upload(positions % PAGE, device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Store k and v [B, kv heads, D] at the rows' positions, and attend with q [B, heads, D]. Gives q's shape.

        One layer's `keys` are [pages, kv heads, D, PAGE], and its `values` [pages, kv heads, PAGE, D].
        """
        keys[self._pages, :, :, self._offsets] = k
        values[self._pages, :, self._offsets] = v
        (_, heads, head_dim), (scale, window, cap) = q.shape, scoring
        queries = (q * scale).index_select(0, self._rows).view(-1, head_dim)
        scores = F.embedding_bag(self._key_bags, keys.view(-1, PAGE), mode="sum", per_sample_weights=queries)
        scores = capped(scores.view(-1, heads, PAGE).float(), cap).masked_fill_(self._hidden(window), -math.inf)
        peaks = self._by_row(scores.amax(2), "max")
        weights = scores.sub_(peaks.index_select(0, self._rows)[:, :, None]).exp_()
        weights /= self._by_row(weights.sum(2), "sum").index_select(0, self._rows)[:, :, None]
        shares = weights.view(-1, PAGE).to(q.dtype)
        parts = F.embedding_bag(self._value_bags, values.view(-1, head_dim), mode="sum", per_sample_weights=shares)
        parts = parts.view(-1, heads, head_dim).float()
        if parts.is_cpu:  # faster there; on a GPU its atomic adds would make a seed's text vary
            return parts.new_zeros(q.shape).index_add_(0, self._rows, parts).to(q.dtype)
        return self._by_row(parts, "sum").to(q.dtype)

    def _hidden(self, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = (self._distances < 0) | (self._distances >= (window or math.inf))
        return self._masks[window]

    def _by_row(self, by_page: Tensor, reduce: str) -> Tensor:
        return torch.segment_reduce(by_page, reduce, lengths=self._page_counts, unsafe=True)
