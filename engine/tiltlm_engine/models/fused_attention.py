"""Attention in Triton. It reads the pages in place for any number of tokens a row, and needs no mask."""

import numpy as np
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, Pages
from tiltlm_engine.models.attention import Attention, Spans, ragged
from tiltlm_engine.models.decoder import Attend, Decoder
from tiltlm_engine.models.gradients import TracedAttend
from tiltlm_kernels.attention import Scoring, Tokens, tiles_of
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.layers import Pullback, Target
from tiltlm_kernels.pplm import PagedStep
from tiltlm_kernels.transfer import upload


class FusedAttention(TracedAttend):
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
