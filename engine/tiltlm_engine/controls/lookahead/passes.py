"""The pass over each row's candidates. It gives their keys and values [T, layers, kv heads, D], and final states."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.controls.executor import Rows
from tiltlm_engine.kv_cache.pages import PagedCache, Pages, PageTable, length_classes, own_pages
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.attention import FusedAttention, Padding, Spans, visible
from tiltlm_engine.models.decoder import Attend
from tiltlm_engine.models.graphs import row_bucket
from tiltlm_kernels.attention import Scoring, Tokens, in_c, tiles_of
from tiltlm_kernels.backends import power_of_two
from tiltlm_kernels.transfer import upload


def eager_pass(model: ModelAccess, rows: Rows, tokens: Tensor, counts: np.ndarray) -> list[Tensor]:
    attention = CandidateAttention(model.cache, Spans(rows.pages, rows.lengths, counts), model.decoder.windows)
    return [attention.keys, attention.values, model.forward(tokens, attention, rows.slots.repeat(counts))]


class ReplayedPass:
    """Padded for a graph. Its results last until the next call, in a buffer that its graphs share."""

    def __init__(self, model: ModelAccess, table: PageTable) -> None:
        self._model, self._table = model, table
        self._pages, self._states = self._buffers(1)

    def __call__(self, rows: Rows, tokens: Tensor, counts: np.ndarray) -> list[Tensor]:
        model, decoder, count, padded = self._model, self._model.decoder, len(tokens), row_bucket(len(tokens))
        columns = np.zeros((3, padded), np.int64)
        columns[:, :count] = rows.slots.repeat(counts), rows.lengths.repeat(counts), np.arange(count)
        columns[2, count:] = -1
        tiles = tiles_of(counts, 0, decoder.heads // decoder.kv_heads, decoder.dtype)
        tiles = np.pad(tiles, ((0, power_of_two(len(tiles)) - len(tiles)), (0, 0)))
        if padded > len(self._states):
            self._pages, self._states = self._buffers(power_of_two(padded))
        pages, states = self._pages, self._states

        def run(inputs: Any) -> list[Tensor]:
            ids, (at, positions, places), tiled, *_ = inputs
            tried = Tokens(self._table.pages, at, positions, 0, tiled, tried=1)
            attention = FusedAttention(model.cache, tried, (pages, places))
            states[:padded] = model.forward(ids, attention, at)
            return []

        inputs = [F.pad(tokens, (0, padded - count)), columns, tiles, len(states), model.vectors.kind]
        model.graphs.run("look-ahead's pass", run, inputs)
        keys, values = pages.keys[:, :count, :, :, 0], pages.values[:, :count, :, 0]
        return [keys.transpose(0, 1), values.transpose(0, 1), states[:count]]

    def _buffers(self, size: int) -> tuple[Pages, Tensor]:
        """Each candidate has a page of one token. `size` is part of a graph's key, so none writes to an old one."""
        like, (layers, _, kv_heads, _, dim) = self._model.cache.keys, self._model.cache.values.shape
        pages = Pages(like.new_empty(layers, size, kv_heads, dim, 1), like.new_empty(layers, size, kv_heads, 1, dim))
        return pages, like.new_empty(size, self._model.pooled.shape[1])


class CandidateAttention(Attend):
    """In C or torch. A candidate sees its row's cache and itself. It is stored only in `keys` and `values`."""

    def __init__(self, cache: PagedCache, spans: Spans, windows: set[int | None]) -> None:
        """All of a span's tokens stand at its start."""
        self._cache, device = cache, cache.keys.device
        self.positions = upload(spans.starts.repeat(spans.counts), device)
        layers, _, kv_heads, _, head_dim = cache.values.shape
        self.keys, self.values = cache.keys.new_empty(2, len(self.positions), layers, kv_heads, head_dim)

        self._in_place, self._groups = None, list[_Group]()
        if in_c.takes(cache.keys[0]):
            table = torch.from_numpy(spans.pages.repeat(spans.counts, 0))
            self._in_place = in_c.Attention(table, self.positions, keep=False)
            return
        classes, firsts = length_classes(spans.starts), spans.counts.cumsum() - spans.counts
        self._groups = [_Group(spans[classes == x], firsts[classes == x], windows, device) for x in np.unique(classes)]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        self.keys[:, layer], self.values[:, layer] = k, v
        if self._in_place:
            return self._in_place(q, k, v, self._cache.keys[layer], self._cache.values[layer], scoring).flatten(1)
        out = q.new_empty(q.shape)
        for group in self._groups:
            keys, values = (x[:, :, : group.longest] for x in self._cache.read(layer, group.pages))
            keys, values = torch.cat([keys, group.padding.pad(k)], 2), torch.cat([values, group.padding.pad(v)], 2)
            out[group.tokens] = group.padding.attend(q, keys, values, group.masks[scoring.window], scoring)
        return out.flatten(1)


class _Group:
    """Rows of like length. Their keys are the cached ones, and then the candidates'."""

    def __init__(self, spans: Spans, firsts: np.ndarray, windows: set[int | None], device: torch.device) -> None:
        self.longest, self.padding = int(spans.starts.max()), Padding(firsts, spans.counts, device)
        self.pages = upload(own_pages(spans.pages, spans.starts), device)
        self.tokens = upload(self.padding.tokens, device)
        lengths, cached = torch.from_numpy(spans.starts)[:, None, None, None], torch.arange(self.longest)
        itself = torch.eye(spans.counts.max(), dtype=torch.bool).expand(len(firsts), 1, -1, -1)
        self.masks = {}
        for window in windows:
            seen = (visible(cached, lengths, window) & (cached < lengths)).expand(-1, -1, itself.shape[2], -1)
            self.masks[window] = upload(torch.cat([seen, itself], 3), device)
