"""Attention over the paged cache, for a step's tokens laid end to end. No row is padded to the longest."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, page_table, pages_for
from tiltlm_kernels.attention import in_c as attention_in_c
from tiltlm_kernels.attention import paged_attention
from tiltlm_kernels.transfer import upload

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

    def __init__(
        self, cache: PagedCache, spans: Sequence[Span], heads: int, windows: set[int | None], backend: str = "torch"
    ) -> None:
        self._cache, device = cache, cache.keys.device
        decoding = list(itertools.takewhile(lambda span: span.length == 1, spans))
        in_torch = backend == "torch" and not attention_in_c.takes(cache.keys[0])
        if in_torch and sum(pages_for(span.end) for span in decoding) <= FEW_PAGES:
            decoding = []
        self._decoding, self._in_place = len(decoding), None
        if decoding:
            table = page_table([span.pages for span in decoding], max(pages_for(span.end) for span in decoding))
            starts = torch.tensor([span.start for span in decoding])
            self._in_place = paged_attention(table, starts, cache.keys[0], heads, backend)

        places = [(span.pages[at // PAGE], at) for span in spans for at in range(span.start, span.end)]
        pages, self.positions = upload(places, device).T.contiguous()
        self._places = pages[self._decoding :], self.positions[self._decoding :] % PAGE

        # The other spans go in groups whose lengths lie within a factor of two.
        groups: dict[tuple[int, int], list[tuple[int, Span]]] = {}
        first = self._decoding
        for span in spans[self._decoding :]:
            groups.setdefault((span.length.bit_length(), pages_for(span.end).bit_length()), []).append((first, span))
            first += span.length
        self._gathered = [_Gathered(group, windows, device) for group in groups.values()]
        tokens = torch.cat([torch.arange(self._decoding), *(group.tokens for group in self._gathered)])
        self._order = upload(tokens.argsort(), device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """Store k and v [T, kv heads, D], and attend with q [T, heads, D]. Gives [T, heads * D]."""
        cache, cut = self._cache, self._decoding
        parts = []
        if self._in_place:
            parts.append(
                self._in_place(q[:cut], k[:cut], v[:cut], cache.keys[layer], cache.values[layer], scale, window)
            )
        if self._gathered:
            cache.write(layer, *self._places, k[cut:], v[cut:])
            parts += [group.attend(q, cache, layer, scale, window) for group in self._gathered]
        if len(parts) == 1:
            return parts[0].flatten(1)
        return torch.cat(parts).index_select(0, self._order).flatten(1)


def visible(key_positions: Tensor, query_positions: Tensor, window: int | None) -> Tensor:
    distance = query_positions - key_positions
    return (distance >= 0) & (distance < (window or math.inf))


class _Gathered:
    """Spans of like lengths, padded to one shape. Their pages are copied out, which is little beside a prefill."""

    def __init__(self, group: list[tuple[int, Span]], windows: set[int | None], device: torch.device) -> None:
        spans = [span for _, span in group]
        pages = max(pages_for(span.end) for span in spans)
        # A row is padded with its own page and its own last query, so nothing of another row reaches it.
        self._pages = upload(page_table([span.pages for span in spans], pages), device)
        layout = torch.tensor([(first, span.start, span.length) for first, span in group])
        firsts, starts, lengths = layout.T[:, :, None]
        steps = torch.arange(int(lengths.max()))
        real = (steps < lengths).flatten().nonzero()[:, 0]
        steps = steps.minimum(lengths - 1)  # [R, Q]
        self._queries, self._real = upload(firsts + steps, device), upload(real, device)
        self.tokens = (firsts + steps).flatten()[real]  # on the host
        key_positions, positions = torch.arange(pages * PAGE, device=device), upload(starts + steps, device)
        self._masks = {window: visible(key_positions, positions[:, None, :, None], window) for window in windows}

    def attend(self, q: Tensor, cache: PagedCache, layer: int, scale: float, window: int | None) -> Tensor:
        keys, values = cache.read(layer, self._pages)
        grouped = keys.shape[1] != q.shape[1]
        out = F.scaled_dot_product_attention(
            q[self._queries].transpose(1, 2), keys, values, self._masks[window], scale=scale, enable_gqa=grouped
        )
        return out.transpose(1, 2).flatten(0, 1)[self._real]
