"""The pass over each row's candidates. It gives their keys and values [T, layers, kv heads, D], and final states."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.controls.executor import ModelAccess, Rows
from tiltlm_engine.controls.lookahead.attention import CandidateAttention
from tiltlm_engine.kv_cache.pages import Pages
from tiltlm_engine.kv_cache.table import PageTable
from tiltlm_engine.models.attention import Spans
from tiltlm_engine.models.fused_attention import FusedAttention
from tiltlm_engine.models.graph_input import row_bucket
from tiltlm_kernels.attention.tokens import Tokens, tiles_of
from tiltlm_kernels.backends import power_of_two


def eager_pass(model: ModelAccess, rows: Rows, tokens: Tensor, counts: np.ndarray) -> list[Tensor]:
    attention = CandidateAttention(model.cache, Spans(rows.pages, rows.lengths, counts), model.decoder.windows)
    steering = model.vectors.steering(rows.slots.repeat(counts))
    return [attention.keys, attention.values, model.decoder.hidden_states(tokens, attention, slice(None), steering)]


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
            states[:padded] = decoder.hidden_states(ids, attention, slice(None), model.vectors.steering(at))
            return []

        inputs = [F.pad(tokens, (0, padded - count)), columns, tiles, len(states), model.vectors.kind]
        model.graphs.run("look-ahead's pass", run, inputs)
        return [
            x[:count] for x in (pages.keys[..., 0].transpose(0, 1), pages.values[..., 0, :].transpose(0, 1), states)
        ]

    def _buffers(self, size: int) -> tuple[Pages, Tensor]:
        """Each candidate has a page of one token. `size` is part of a graph's key, so none writes to an old one."""
        like, (layers, _, kv_heads, _, dim) = self._model.cache.keys, self._model.cache.values.shape
        pages = Pages(like.new_empty(layers, size, kv_heads, dim, 1), like.new_empty(layers, size, kv_heads, 1, dim))
        return pages, like.new_empty(size, self._model.pooled.shape[1])
