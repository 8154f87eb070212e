"""Attention over the paged cache, for a step's tokens laid end to end. No row is padded to the longest."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.model.cache import PAGE, PagedCache, page_table, pages_for

FEW_PAGES = 8  # up to this many, copying them out costs less than the extra operations of reading in place


@dataclass(frozen=True)
class Span:
    """The positions of one row that a step runs."""

    pages: list[int]
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class Attention:
    """Planned once a step, and called once a layer. Spans of one token are fastest when they come first."""

    def __init__(self, cache: PagedCache, spans: Sequence[Span], heads: int, windows: set[int | None]) -> None:
        self._cache, device = cache, cache.keys.device
        places = [(span.pages[at // PAGE], at) for span in spans for at in range(span.start, span.end)]
        self._pages, self.positions = torch.tensor(places, device=device).T.contiguous()
        self._offsets = self.positions % PAGE

        decoding = list(itertools.takewhile(lambda span: span.length == 1, spans))
        if sum(pages_for(span.end) for span in decoding) <= FEW_PAGES:
            decoding = []
        self._decoding = len(decoding)
        self._in_place = _InPlace(cache, decoding, heads, windows) if decoding else None

        # The other spans go in groups whose lengths lie within a factor of two.
        groups: dict[tuple[int, int], list[tuple[int, Span]]] = {}
        first = self._decoding
        for span in spans[self._decoding :]:
            groups.setdefault((span.length.bit_length(), pages_for(span.end).bit_length()), []).append((first, span))
            first += span.length
        self._gathered = [_Gathered(group, windows, device) for group in groups.values()]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Store k and v [T, kv heads, D], and attend with q [T, heads, D]. Gives [T, heads * D]."""
        self._cache.write(layer, self._pages, self._offsets, k, v)
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        out = q.new_empty(q.shape)
        if self._in_place:
            out[: self._decoding] = self._in_place.attend(q[: self._decoding] * scale, keys, values, window)
        for group in self._gathered:
            out[group.tokens] = group.attend(q, self._cache, layer, scale, window)
        return out.flatten(1)


def visible(key_positions: Tensor, query_positions: Tensor, window: int | None) -> Tensor:
    distance = query_positions - key_positions
    return (distance >= 0) & (distance < (window or math.inf))


class _InPlace:
    """One query a row. Each (page, head) is a bag of `embedding_bag`, which reads the cache where it lies."""

    def __init__(self, cache: PagedCache, spans: Sequence[Span], heads: int, windows: set[int | None]) -> None:
        device, (kv_heads, head_dim) = cache.keys.device, cache.keys.shape[2:4]
        held = [
            (row, page, place * PAGE, span.start)
            for row, span in enumerate(spans)
            for place, page in enumerate(span.pages[: pages_for(span.end)])
        ]
        self._rows, pages, firsts, queries = torch.tensor(held, device=device).T.contiguous()  # each [E]
        blocks = (pages[:, None] * kv_heads + torch.arange(heads, device=device) // (heads // kv_heads)).int()
        self._key_bags, self._value_bags = (
            blocks.view(-1, 1) * size + torch.arange(size, dtype=torch.int32, device=device)
            for size in (head_dim, PAGE)
        )
        positions = firsts[:, None, None] + torch.arange(PAGE, device=device)
        self._hidden = {window: ~visible(positions, queries[:, None, None], window) for window in windows}
        self._page_counts = torch.tensor([pages_for(span.end) for span in spans], device=device)

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        _, heads, head_dim = q.shape
        queries = q.index_select(0, self._rows).view(-1, head_dim)
        scores = F.embedding_bag(self._key_bags, keys.view(-1, PAGE), mode="sum", per_sample_weights=queries)
        scores = scores.view(-1, heads, PAGE).float().masked_fill_(self._hidden[window], -math.inf)
        peaks = self._by_row(scores.amax(2), "max")
        weights = scores.sub_(peaks.index_select(0, self._rows)[:, :, None]).exp_()
        weights /= self._by_row(weights.sum(2), "sum").index_select(0, self._rows)[:, :, None]
        shares = weights.view(-1, PAGE).to(q.dtype)
        parts = F.embedding_bag(self._value_bags, values.view(-1, head_dim), mode="sum", per_sample_weights=shares)
        parts = parts.view(-1, heads, head_dim).float()
        if parts.is_cpu:  # faster there; on a GPU its atomic adds would make a seed's text vary
            return parts.new_zeros(q.shape).index_add_(0, self._rows, parts)
        return self._by_row(parts, "sum")

    def _by_row(self, by_page: Tensor, reduce: str) -> Tensor:
        return torch.segment_reduce(by_page, reduce, lengths=self._page_counts, unsafe=True)


class _Gathered:
    """Spans of like lengths, padded to one shape. Their pages are copied out, which is little beside a prefill."""

    def __init__(self, group: list[tuple[int, Span]], windows: set[int | None], device: torch.device) -> None:
        spans = [span for _, span in group]
        pages = max(pages_for(span.end) for span in spans)
        # A row is padded with its own page and its own last query, so nothing of another row reaches it.
        self._pages = page_table([span.pages for span in spans], pages, device)
        layout = torch.tensor([(first, span.start, span.length) for first, span in group])
        firsts, starts, lengths = layout.T[:, :, None]
        steps = torch.arange(int(lengths.max()))
        real = (steps < lengths).flatten().nonzero()[:, 0]
        steps = steps.minimum(lengths - 1)  # [R, Q]
        self._queries, self._real = (firsts + steps).to(device), real.to(device)
        self.tokens = self._queries.flatten()[self._real]
        key_positions, positions = torch.arange(pages * PAGE, device=device), (starts + steps).to(device)
        self._masks = {window: visible(key_positions, positions[:, None, :, None], window) for window in windows}

    def attend(self, q: Tensor, cache: PagedCache, layer: int, scale: float, window: int | None) -> Tensor:
        keys, values = cache.read(layer, self._pages)
        grouped = keys.shape[1] != q.shape[1]
        out = F.scaled_dot_product_attention(
            q[self._queries].transpose(1, 2), keys, values, self._masks[window], scale=scale, enable_gqa=grouped
        )
        return out.transpose(1, 2).flatten(0, 1)[self._real]
