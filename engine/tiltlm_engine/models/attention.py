"""Attention for a pass's tokens, laid end to end, on each back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, Pages, octaves, own_pages, pages_for
from tiltlm_engine.models.decoder import Attend, Decoder, TracedAttend
from tiltlm_kernels.attention import Scoring, Tokens, in_c, tiles_of
from tiltlm_kernels.attention.in_torch import capped, paged_attention
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.layers import Pullback, Target
from tiltlm_kernels.pplm import PagedStep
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
    """In C or torch, planned once a pass. A row may read pages that a longer span fills in the same pass."""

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
        tokens = np.concatenate([np.arange(cut), *(group.padding.tokens for group in self._gathered)])
        self._order = upload(tokens.argsort(), device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Store k and v [T, kv heads, D], and attend with q [T, heads, D]. Gives [T, heads * D]."""
        cache, cut = self._cache, self._decoding
        parts = []
        if self._gathered:
            cache.write(layer, *self._places, k[cut:], v[cut:])
        if self._in_place:
            newest = (q[:cut], k[:cut], v[:cut]) if self._gathered else (q, k, v)
            parts.append(self._in_place(*newest, cache.keys[layer], cache.values[layer], scoring))
        for group in self._gathered:
            parts.append(group.padding.attend(q, *cache.read(layer, group.pages), group.masks[scoring.window], scoring))
        if len(parts) == 1:
            return parts[0].flatten(1)
        return torch.cat(parts).index_select(0, self._order).flatten(1)


def visible(key_positions: Tensor, query_positions: Tensor, window: int | None) -> Tensor:
    distance = query_positions - key_positions
    return (distance >= 0) & (distance < (window or math.inf))


class Padding:
    """Rows of `counts` tokens, which start at `firsts` in a pass, as [R, Q]. Each is padded with its own last token."""

    def __init__(self, firsts: np.ndarray, counts: np.ndarray, device: torch.device) -> None:
        steps = np.arange(counts.max())
        self.steps = np.minimum(steps, counts[:, None] - 1)  # [R, Q]: each token's place in its row
        indices, real = firsts[:, None] + self.steps, np.flatnonzero(steps < counts[:, None])
        self._indices, self._real = upload(indices, device), upload(real, device)
        self.tokens = indices.flatten()[real]  # the places in the pass of what `attend` gives

    def pad(self, x: Tensor) -> Tensor:
        """[T, heads, D] to [R, heads, Q, D]."""
        return x[self._indices].transpose(1, 2)

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
        """`q` is the whole pass's, and the keys and values are [R, kv heads, K, D]. Gives [tokens, heads, D]."""
        queries, group = self.pad(q), q.shape[1] // keys.shape[1]
        if scoring.cap:  # torch's fused attention has none
            keys, values = (x.float().repeat_interleave(group, 1) for x in (keys, values))
            scores = capped(queries.float() @ keys.mT * scoring.scale, scoring.cap)
            out = (scores.masked_fill(~mask, -math.inf).softmax(3) @ values).to(q.dtype)
        else:
            out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale, enable_gqa=group > 1)
        return out.transpose(1, 2).flatten(0, 1)[self._real]


class _Gathered:
    """Spans of like lengths, padded to one shape. Their pages are copied out, which is little beside a prefill."""

    def __init__(self, spans: Spans, firsts: np.ndarray, windows: set[int | None], device: torch.device) -> None:
        self.pages = upload(own_pages(spans.pages, spans.starts + spans.counts), device)
        self.padding = Padding(firsts, spans.counts, device)
        key_positions = torch.arange(self.pages.shape[1] * PAGE, device=device)
        positions = upload(spans.starts[:, None] + self.padding.steps, device)
        self.masks = {window: visible(key_positions, positions[:, None, :, None], window) for window in windows}


class TextAttention(TracedAttend):
    """Within whole texts, laid end to end, which need no cache. It cannot trace in inference mode."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        counts = np.array(lengths)
        self.positions, self._steps = upload(ragged(counts)[1], device), torch.arange(max(lengths), device=device)
        self._padding = Padding(counts.cumsum() - counts, counts, device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        mask = visible(self._steps, self._steps[:, None], scoring.window)  # no real token sees the padding after it
        return self._padding.attend(q, self._padding.pad(k), self._padding.pad(v), mask, scoring).flatten(1)

    def traced(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Pullback]:
        joined = torch.cat([q, k, v], 1).float().requires_grad_()
        with torch.enable_grad():
            queries, keys, values = joined.split([x.shape[1] for x in (q, k, v)], 1)
            out = self(layer, queries, keys, values, scoring)
        return out.detach().to(q.dtype), lambda grad: torch.autograd.grad(out, joined, grad.float())[0].to(grad.dtype)


class FusedAttention(TracedAttend):
    """In Triton. It reads the pages in place for any number of tokens a row, and needs no mask."""

    def __init__(
        self, pages: Pages, tokens: Tokens, into: tuple[Pages, Tensor] | None = None, step: PagedStep | None = None
    ) -> None:
        """The tokens' keys and values go `into` those pages at those places. The norms of `step` are by layer."""
        self._pages, self._tokens, self._into, self._step, self.positions = pages, tokens, into, step, tokens.positions
        self._attend = load_backend("triton", pages.keys.device, "attention").attend

    def target(self, layer: int) -> Target | None:
        return self._into and Target(*self._into[0].of_layer(layer), self._into[1])

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return self._attend(q, *self._pages.of_layer(layer), self._tokens, scoring)[0].flatten(1)

    def traced(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Pullback]:
        step = self._step and self._step._replace(norms=self._step.norms[layer])
        traced = load_backend("triton", q.device, "pplm").traced_attention
        out, back = traced(q, *self._pages.of_layer(layer), self._tokens, scoring, step)
        return out.flatten(1), back


def span_attention(decoder: Decoder, cache: PagedCache, spans: Spans) -> Attend:
    """For a pass that runs these spans into the cache, on the decoder's back end."""
    if decoder.backend == "torch":
        return Attention(cache, spans, decoder.heads, decoder.windows)
    (owners, steps), singles, device = ragged(spans.counts), int(np.count_nonzero(spans.counts == 1)), cache.keys.device
    positions, tiles = spans.starts[owners] + steps, None
    places = spans.pages[owners, positions // PAGE] * PAGE + positions % PAGE
    if singles < len(spans.counts):
        group = decoder.heads // decoder.kv_heads
        tiles = upload(tiles_of(spans.counts[singles:], singles, group, cache.keys.dtype), device)
    rows, at, stored = upload(np.stack([owners, positions, places]), device)
    return FusedAttention(
        cache, Tokens(upload(spans.pages, device).contiguous(), rows, at, singles, tiles), (cache, stored)
    )
