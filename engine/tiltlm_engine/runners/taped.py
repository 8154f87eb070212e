"""A CPU's pass over a few decoding rows, replayed from a tape. Python's calls would take as long as its products."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.executor import ModelAccess
from tiltlm_engine.models.attention import Attention, Spans
from tiltlm_engine.models.graph_input import coarse_bucket
from tiltlm_kernels.attention import in_c

MOST_ROWS = 4  # a tape keeps every layer's results, which for more rows would cost more than the calls do


def can_tape(model: ModelAccess, rows: int) -> bool:
    """Attention in torch is planned anew for each step's lengths."""
    return rows <= MOST_ROWS and in_c.takes(model.cache.of_layer(0)[0])


def taped_states(model: ModelAccess, rows: np.ndarray, tokens: Tensor, spans: Spans) -> Tensor:
    def run(inputs: Any) -> list[Tensor]:
        ids, pages, starts, at, *_ = inputs
        own = Spans(pages.numpy(), starts.numpy(), spans.counts)  # views, so the C reads what each replay puts there
        attention = Attention(model.cache, own, model.decoder.heads, model.decoder.windows)
        return [model.decoder.hidden_states(ids, attention, slice(None), model.vectors.steering(at))]

    table = np.zeros((len(tokens), coarse_bucket(spans.pages.shape[1])), np.int64)
    table[:, : spans.pages.shape[1]] = spans.pages
    inputs = [tokens, table, spans.starts, rows, model.vectors.kind, torch.get_num_threads()]
    return model.graphs.run("a decode pass", run, inputs)[0].clone()
