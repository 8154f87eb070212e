"""Attention for several candidates for a row's next position. Each sees the row's cache and itself."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PagedCache, length_class, page_table, pages_for
from tiltlm_engine.models.attention import visible
from tiltlm_engine.requests.slots import Held
from tiltlm_kernels.attention import in_c as attention_in_c
from tiltlm_kernels.transfer import upload


class Branching:
    """Candidates lie end to end, row by row. Their keys and values go to `keys` and `values`, not into the cache."""

    def __init__(
        self, cache: PagedCache, rows: Sequence[Held], counts: Sequence[int], windows: set[int | None]
    ) -> None:
        self._cache, device = cache, cache.keys.device
        lengths = [held.cached for held, count in zip(rows, counts, strict=True) for _ in range(count)]
        self.positions = upload(lengths, device)
        layers, _, kv_heads, _, head_dim = cache.values.shape
        self.keys, self.values = cache.keys.new_empty(2, len(lengths), layers, kv_heads, head_dim)

        self._in_place, self._groups = None, list[_Group]()
        if attention_in_c.takes(cache.keys[0]):
            table = page_table([held.pages for held in rows], pages_for(max(lengths)))
            by_candidate = table.repeat_interleave(torch.tensor(counts), 0)
            self._in_place = attention_in_c.Attention(by_candidate, self.positions, keep=False)
            return
        groups: dict[int, list[tuple[Held, int, int]]] = {}
        for held, first, count in zip(rows, itertools.accumulate(counts, initial=0), counts, strict=False):
            groups.setdefault(length_class(held.cached), []).append((held, first, count))
        self._groups = [_Group(group, windows, device) for group in groups.values()]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        self.keys[:, layer], self.values[:, layer] = k, v
        if self._in_place:
            return self._in_place(q, k, v, self._cache.keys[layer], self._cache.values[layer], scale, window).flatten(1)
        out = q.new_empty(q.shape)
        for group in self._groups:
            queries, own_keys, own_values = (x[group.places].transpose(1, 2) for x in (q, k, v))
            keys, values = (x[:, :, : group.longest] for x in self._cache.read(layer, group.pages))
            keys, values = torch.cat([keys, own_keys], 2), torch.cat([values, own_values], 2)
            grouped = k.shape[1] != q.shape[1]
            attended = F.scaled_dot_product_attention(
                queries, keys, values, group.masks[window], scale=scale, enable_gqa=grouped
            )
            out[group.tokens] = attended.transpose(1, 2).flatten(0, 1)[group.real]
        return out.flatten(1)


class _Group:
    """Rows of like length, each padded with its own last candidate."""

    def __init__(self, rows: list[tuple[Held, int, int]], windows: set[int | None], device: torch.device) -> None:
        self.longest = max(held.cached for held, _, _ in rows)
        self.pages = upload(page_table([held.pages for held, _, _ in rows], pages_for(self.longest)), device)
        lengths, firsts, counts = torch.tensor([(held.cached, *rest) for held, *rest in rows]).T[:, :, None]
        steps, cached = torch.arange(int(counts.max())), torch.arange(self.longest)
        self.places = upload(firsts + steps.minimum(counts - 1), device)  # [R, Q]
        self.real = upload((steps < counts).flatten().nonzero()[:, 0], device)
        self.tokens = self.places.flatten()[self.real]
        itself = (steps[:, None] == steps).expand(len(rows), 1, -1, -1)
        self.masks = {}
        for window in windows:
            seen = (visible(cached, lengths, window) & (cached < lengths))[:, None, None]
            self.masks[window] = upload(torch.cat([seen.expand(-1, -1, len(steps), -1), itself], 3), device)
