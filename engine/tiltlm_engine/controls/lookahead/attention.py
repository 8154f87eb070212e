"""Attention for several candidates for a row's next position, in C or torch. Each sees the row's cache and itself."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PagedCache, length_classes, own_pages
from tiltlm_engine.models.attention import Spans, masked_attention, visible
from tiltlm_engine.models.decoder import Attend, Scoring
from tiltlm_kernels.attention import in_c
from tiltlm_kernels.transfer import upload


class CandidateAttention(Attend):
    """Candidates lie end to end, row by row. Their keys and values go to `keys` and `values`, not into the cache."""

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
            return self._in_place(q, k, v, self._cache.keys[layer], self._cache.values[layer], *scoring).flatten(1)
        out = q.new_empty(q.shape)
        for group in self._groups:
            queries, own_keys, own_values = (x[group.places].transpose(1, 2) for x in (q, k, v))
            keys, values = (x[:, :, : group.longest] for x in self._cache.read(layer, group.pages))
            keys, values = torch.cat([keys, own_keys], 2), torch.cat([values, own_values], 2)
            attended = masked_attention(queries, keys, values, group.masks[scoring.window], scoring)
            out[group.tokens] = attended.transpose(1, 2).flatten(0, 1)[group.real]
        return out.flatten(1)


class _Group:
    """Rows of like length, each padded with its own last candidate."""

    def __init__(self, spans: Spans, first: np.ndarray, windows: set[int | None], device: torch.device) -> None:
        self.longest = int(spans.starts.max())
        self.pages = upload(own_pages(spans.pages, spans.starts), device)
        lengths, firsts, counts = (torch.from_numpy(x[:, None]) for x in (spans.starts, first, spans.counts))
        steps, cached = torch.arange(int(counts.max())), torch.arange(self.longest)
        self.places = upload(firsts + steps.minimum(counts - 1), device)  # [R, Q]
        self.real = upload((steps < counts).flatten().nonzero()[:, 0], device)
        self.tokens = self.places.flatten()[self.real]
        itself = (steps[:, None] == steps).expand(len(first), 1, -1, -1)
        self.masks = {}
        for window in windows:
            seen = (visible(cached, lengths, window) & (cached < lengths))[:, None, None]
            self.masks[window] = upload(torch.cat([seen.expand(-1, -1, len(steps), -1), itself], 3), device)
