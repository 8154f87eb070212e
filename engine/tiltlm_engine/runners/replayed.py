"""A step in which every row decodes, padded to a bucket so that a CUDA graph can replay it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.controls.executor import ModelAccess
from tiltlm_engine.kv_cache.pages import PagedCache, pages_for
from tiltlm_engine.models.graph_input import row_bucket
from tiltlm_kernels.attention import paged_attention
from tiltlm_kernels.transfer import upload

NARROWEST_TABLE = 64  # pages. A row pays only for its own, so few widths will do


class ReplayedSteps:
    def __init__(self, model: ModelAccess) -> None:
        """Captures a first step, which has it compared with the eager one."""
        self._model, self._device = model, model.cache.keys.device
        self._table = torch.zeros(len(model.pooled), NARROWEST_TABLE, dtype=torch.int64, device=self._device)
        model.cache.clear([0])
        self.states(self._table[:1, 0], self._table[:1, 0], np.ones(1, np.int64))

    def set_pages(self, slots: list[int], pages: np.ndarray) -> None:
        if (short := _width(pages.shape[1]) - self._table.shape[1]) > 0:
            self._table = F.pad(self._table, (0, short))
        self._table[upload(slots, self._device), : pages.shape[1]] = upload(pages, self._device)

    def states(self, tokens: Tensor, at: Tensor, positions: np.ndarray) -> Tensor:
        decoder, cache, padding = self._model.decoder, self._model.cache, row_bucket(len(tokens)) - len(tokens)

        def decode(inputs: Sequence[Tensor]) -> list[Tensor]:
            tokens, table, positions = inputs
            return [decoder.hidden_states(tokens, _Decoding(cache, table, positions, decoder.heads), slice(None))]

        table = F.pad(self._table[at, : _width(pages_for(int(positions.max()) + 1))], (0, 0, 0, padding))
        padded = upload(np.pad(positions, (0, padding), constant_values=-1), self._device)
        return self._model.graphs.run("a decode step", decode, [F.pad(tokens, (0, padding)), table, padded])[0][
            : len(tokens)
        ]


def _width(pages: int) -> int:
    return max(NARROWEST_TABLE, 1 << (pages - 1).bit_length())


class _Decoding:
    def __init__(self, cache: PagedCache, table: Tensor, positions: Tensor, heads: int) -> None:
        self._cache, self.positions = cache, positions.clamp(min=0)
        self._attend = paged_attention(table, positions, cache.keys[0], heads, "triton")

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        return self._attend(q, k, v, self._cache.keys[layer], self._cache.values[layer], scale, window).flatten(1)
