"""The fast path's model with its cache, and the ways to run a pass through it: eagerly, or replayed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, PageTable
from tiltlm_engine.models.attention import Attention, FusedAttention, Spans, span_attention
from tiltlm_engine.models.decoder import Attend, Decoder
from tiltlm_engine.models.graphs import Graphs, coarse_bucket, row_bucket
from tiltlm_engine.models.output_head import OutputHead
from tiltlm_engine.models.steering import SlotVectors
from tiltlm_kernels.attention import Tokens, in_c
from tiltlm_kernels.transfer import upload

MOST_TAPED_ROWS = 4  # a tape keeps every layer's results, which for more rows would cost more than the calls do


@dataclass(frozen=True)
class ModelAccess:
    """`table` and `vectors` have a row for each slot, one for a graph's padding, and one for each second context."""

    decoder: Decoder
    head: OutputHead
    cache: PagedCache
    table: PageTable | None  # on the Triton back end
    graphs: Graphs
    eos: frozenset[int]
    pooled: Tensor  # [slots, H] float32: the sum of the final states that each row's head judges
    vectors: SlotVectors  # which steer every pass over a row's tokens, its executor's too

    @property
    def padding_row(self) -> int:
        return self.pooled.shape[0]

    def second_rows(self, slots: np.ndarray) -> np.ndarray:
        """Of these slots' second contexts. No vector steers them."""
        return self.padding_row + 1 + slots

    def forward(
        self, input_ids: Tensor, attention: Attend, rows: Tensor | np.ndarray, wanted: Tensor | slice = slice(None)
    ) -> Tensor:
        """The final states of the tokens at `wanted`. Each token is steered by the vectors of its entry in `rows`."""
        return self.decoder.hidden_states(input_ids, attention, wanted, self.vectors.steering(rows))

    def extend(self, input_ids: Tensor, rows: np.ndarray, spans: Spans, wanted: Tensor | slice = slice(None)) -> Tensor:
        """Run each row's span into the cache, eagerly."""
        return self.forward(
            input_ids, span_attention(self.decoder, self.cache, spans), rows.repeat(spans.counts), wanted
        )

    def decode(self, name: str, newest: Tensor, rows: np.ndarray, spans: Spans) -> Tensor:
        """The same for the one token `newest[row]` of each row, from the CUDA graph or the tape of this `name`."""
        if self.table:
            pages = spans.pages[np.arange(len(rows)), spans.starts // PAGE]
            inputs = [self.padded(len(newest) - 1, rows, spans.starts, pages), self.vectors.kind]
            [states] = self.graphs.run(name, lambda own: [self.decode_padded(newest, *own[0])], inputs)
            return states[: len(rows)].clone()
        if len(rows) > MOST_TAPED_ROWS or not in_c.takes(self.cache.of_layer(0)[0]):  # torch plans each step anew
            return self.extend(newest.index_select(0, upload(rows, newest.device)), rows, spans)

        def taped(inputs: Any) -> list[Tensor]:
            pages, starts, at, *_ = inputs
            own = Spans(pages.numpy(), starts.numpy(), spans.counts)  # views of what each replay puts there
            attention = Attention(self.cache, own, self.decoder.heads, self.decoder.windows)
            return [self.forward(newest.index_select(0, at), attention, at)]

        table = np.zeros((len(rows), coarse_bucket(spans.pages.shape[1])), np.int64)
        table[:, : spans.pages.shape[1]] = spans.pages
        inputs = [table, spans.starts, rows, self.vectors.kind, torch.get_num_threads()]
        return self.graphs.run(name, taped, inputs)[0].clone()

    def padded(
        self, most: int, rows: np.ndarray, positions: np.ndarray, pages: np.ndarray, *more: np.ndarray
    ) -> np.ndarray:
        """A decode graph's one input. A column has a token's row, position and place in the cache, and `more`."""
        columns = np.zeros((3 + len(more), min(row_bucket(len(rows)), most)), np.int64)
        columns[:3] = [[self.padding_row], [-1], [-1]]
        columns[:, : len(rows)] = rows, positions, pages * PAGE + positions % PAGE, *more
        return columns

    def decode_padded(self, newest: Tensor, rows: Tensor, positions: Tensor, places: Tensor) -> Tensor:
        """What a CUDA graph holds of a decode pass."""
        assert self.table
        attention = FusedAttention(
            self.cache, Tokens(self.table.pages, rows, positions, len(rows)), (self.cache, places)
        )
        return self.forward(newest.index_select(0, rows), attention, rows)
