"""Attention over the paged cache in C or torch, for a step's tokens laid end to end."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, octaves, own_pages, pages_for
from tiltlm_engine.models.decoder import Attend, Scoring
from tiltlm_kernels.attention import in_c, paged_attention
from tiltlm_kernels.attention.in_torch import capped
from tiltlm_kernels.transfer import upload

FEW_PAGES = 8  # up to this many, copying them out costs less than the extra operations of reading in place


@dataclass(frozen=True)
class Spans:
    """The positions of each row that a pass runs. Spans of one token come first."""

    pages: np.ndarray  # [R, width]
    starts: np.ndarray  # [R]
    counts: np.ndarray  # [R]

    def __getitem__(self, rows: np.ndarray | slice) -> "Spans":
        return Spans(self.pages[rows], self.starts[rows], self.counts[rows])

    def followed_by(self, more: "Spans") -> "Spans":
        count, width, more_width = len(self.pages), self.pages.shape[1], more.pages.shape[1]
        pages = np.zeros((count + len(more.pages), max(width, more_width)), np.int64)
        pages[:count, :width], pages[count:, :more_width] = self.pages, more.pages
        return Spans(pages, np.concatenate([self.starts, more.starts]), np.concatenate([self.counts, more.counts]))


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows of so many items laid end to end: each item's row, and its place in that row."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class Attention(Attend):
    """Planned once a step, and called once a layer. A row may read pages that a longer span fills in the same pass."""

    def __init__(self, cache: PagedCache, spans: Spans, heads: int, windows: set[int | None]) -> None:
        self._cache, device = cache, cache.keys.device
        cut = int(np.count_nonzero(spans.counts == 1))
        if not in_c.takes(cache.keys[0]) and pages_for(spans.starts[:cut] + 1).sum() <= FEW_PAGES:
            cut = 0
        self._decoding, self._in_place, self._gathered = cut, None, list[_Gathered]()
        if cut:
            table, starts = torch.from_numpy(spans.pages[:cut]), torch.from_numpy(spans.starts[:cut])
            self._in_place = paged_attention(table, starts, cache.keys[0], heads)
        if cut == len(spans.counts):
            self.positions = upload(spans.starts, device)
            return

        owners, steps = ragged(spans.counts)
        positions = spans.starts[owners] + steps
        self.positions = upload(positions, device)
        self._places = upload(spans.pages[owners, positions // PAGE][cut:], device), self.positions[cut:] % PAGE
        # The other spans go in groups whose lengths lie within a factor of two.
        kinds = (64 * octaves(spans.counts) + octaves(pages_for(spans.starts + spans.counts)))[cut:]
        firsts = spans.counts.cumsum() - spans.counts
        for kind in dict.fromkeys(kinds.tolist()):
            rows = cut + np.flatnonzero(kinds == kind)
            self._gathered.append(_Gathered(spans[rows], firsts[rows], windows, device))
        tokens = np.concatenate([np.arange(cut), *(group.tokens for group in self._gathered)])
        self._order = upload(tokens.argsort(), device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Store k and v [T, kv heads, D], and attend with q [T, heads, D]. Gives [T, heads * D]."""
        cache, cut = self._cache, self._decoding
        parts = []
        if self._gathered:
            cache.write(layer, *self._places, k[cut:], v[cut:])
        if self._in_place:
            newest = (q[:cut], k[:cut], v[:cut]) if self._gathered else (q, k, v)
            parts.append(self._in_place(*newest, cache.keys[layer], cache.values[layer], *scoring))
        parts += [group.attend(q, cache, layer, scoring) for group in self._gathered]
        if len(parts) == 1:
            return parts[0].flatten(1)
        return torch.cat(parts).index_select(0, self._order).flatten(1)


def visible(key_positions: Tensor, query_positions: Tensor, window: int | None) -> Tensor:
    distance = query_positions - key_positions
    return (distance >= 0) & (distance < (window or math.inf))


def masked_attention(q: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scoring: Scoring) -> Tensor:
    """All are [R, their heads, tokens, D]. torch's fused attention has no cap."""
    group = q.shape[1] // keys.shape[1]
    if not scoring.cap:
        return F.scaled_dot_product_attention(q, keys, values, seen, scale=scoring.scale, enable_gqa=group > 1)
    keys, values = (x.float().repeat_interleave(group, 1) for x in (keys, values))
    scores = capped(q.float() @ keys.mT * scoring.scale, scoring.cap)
    return (scores.masked_fill(~seen, -math.inf).softmax(3) @ values).to(q.dtype)


class _Gathered:
    """Spans of like lengths, padded to one shape. Their pages are copied out, which is little beside a prefill."""

    def __init__(self, spans: Spans, firsts: np.ndarray, windows: set[int | None], device: torch.device) -> None:
        self._pages = upload(own_pages(spans.pages, spans.starts + spans.counts), device)
        steps, counts = np.arange(spans.counts.max()), spans.counts[:, None]
        real = np.flatnonzero(steps < counts)
        steps = np.minimum(steps, counts - 1)  # [R, Q]: a row is padded with its own last query
        queries = firsts[:, None] + steps
        self._queries, self._real = upload(queries, device), upload(real, device)
        self.tokens = queries.flatten()[real]  # on the host
        key_positions = torch.arange(self._pages.shape[1] * PAGE, device=device)
        positions = upload(spans.starts[:, None] + steps, device)
        self._masks = {window: visible(key_positions, positions[:, None, :, None], window) for window in windows}

    def attend(self, q: Tensor, cache: PagedCache, layer: int, scoring: Scoring) -> Tensor:
        keys, values = cache.read(layer, self._pages)
        out = masked_attention(q[self._queries].transpose(1, 2), keys, values, self._masks[scoring.window], scoring)
        return out.transpose(1, 2).flatten(0, 1)[self._real]
