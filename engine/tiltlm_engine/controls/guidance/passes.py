"""The passes that guidance runs. Each gives final states."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.controls.executor import ModelAccess
from tiltlm_engine.kv_cache.pages import PAGE
from tiltlm_engine.kv_cache.table import PageTable
from tiltlm_engine.models.attention import Spans
from tiltlm_engine.models.fused_attention import FusedAttention, span_attention
from tiltlm_engine.models.graph_input import row_bucket
from tiltlm_kernels.attention.tokens import Tokens


def eager_pass(model: ModelAccess, tokens: Tensor, spans: Spans, owners: np.ndarray) -> Tensor:
    """One token for each context. `owners` are the slots whose vectors steer them."""
    attention = span_attention(model.decoder, model.cache, spans)
    return model.decoder.hidden_states(tokens, attention, slice(None), model.vectors.steering(owners))


class ReplayedPass:
    """The same, padded for a graph. Its page table has a row for each context of the step."""

    def __init__(self, model: ModelAccess, table: PageTable) -> None:
        self._model, self._spare = model, table.spare
        self._table = PageTable(2 * table.spare, table.pages.shape[1], table.pages.device)

    def __call__(self, tokens: Tensor, spans: Spans, owners: np.ndarray) -> Tensor:
        model, count, rows = self._model, len(tokens), np.arange(len(tokens))
        self._table.set(rows, spans.pages[:, : spans.starts.max() // PAGE + 1])
        columns = np.array([[self._table.spare], [self._spare], [-1], [-1]]).repeat(row_bucket(count), 1)
        columns[:, :count] = (
            rows,
            owners,
            spans.starts,
            spans.pages[rows, spans.starts // PAGE] * PAGE + spans.starts % PAGE,
        )

        def run(inputs: Any) -> list[Tensor]:
            ids, (at, slots, positions, places), _ = inputs
            stored = Tokens(self._table.pages, at, positions, len(at))
            attention = FusedAttention(model.cache, stored, (model.cache, places))
            return [model.decoder.hidden_states(ids, attention, slice(None), model.vectors.steering(slots))]

        inputs = [F.pad(tokens, (0, columns.shape[1] - count)), columns, model.vectors.kind]
        return model.graphs.run("guidance's pass", run, inputs)[0][:count].clone()
