"""A step in which every row decodes, padded to a bucket so that a CUDA graph can replay it."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PagedCache, page_table
from tiltlm_engine.models.attention import Span
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.runners.graphs import Graphs, row_bucket
from tiltlm_kernels.attention import paged_attention
from tiltlm_kernels.transfer import upload

NARROWEST_TABLE = 64  # pages. A row pays only for its own, so few widths will do


def replayed_states(
    graphs: Graphs, decoder: Decoder, cache: PagedCache, tokens: list[int], spans: Sequence[Span]
) -> Tensor:
    def decode(inputs: Sequence[Tensor]) -> list[Tensor]:
        tokens, table, positions = inputs
        return [decoder.hidden_states(tokens, _Decoding(cache, table, positions, decoder.heads), slice(None))]

    device, padding = cache.keys.device, row_bucket(len(spans)) - len(spans)
    used = max(len(span.pages) for span in spans)
    width = max(NARROWEST_TABLE, 1 << (used - 1).bit_length())
    table = F.pad(page_table([span.pages for span in spans], used), (0, width - used, 0, padding))
    inputs = tokens + [0] * padding, table, [span.start for span in spans] + [-1] * padding
    return graphs.run("a decode step", decode, [upload(part, device) for part in inputs])[0][: len(spans)]


def check_graphs(graphs: Graphs, decoder: Decoder, cache: PagedCache) -> None:
    """Capture a first step at start-up, which has it compared with the eager one."""
    pages = cache.take(1)
    replayed_states(graphs, decoder, cache, [0], [Span(pages, 1, 1)])
    cache.give_back(pages)


class _Decoding:
    def __init__(self, cache: PagedCache, table: Tensor, positions: Tensor, heads: int) -> None:
        self._cache, self.positions = cache, positions.clamp(min=0)
        self._attend = paged_attention(table, positions, cache.keys[0], heads, "triton")

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        return self._attend(q, k, v, self._cache.keys[layer], self._cache.values[layer], scale, window).flatten(1)
