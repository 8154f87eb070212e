"""A step in which every row decodes, padded to a bucket so that a CUDA graph can replay it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.executor import ModelAccess
from tiltlm_engine.kv_cache.pages import PAGE
from tiltlm_engine.kv_cache.table import PageTable
from tiltlm_engine.models.fused_attention import FusedAttention
from tiltlm_engine.models.graph_input import row_bucket
from tiltlm_engine.requests.batch import Ending
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.scheduler.base import Schedule
from tiltlm_kernels.attention.tokens import Tokens


class ReplayedSteps:
    """Either graph has one input, with a column for each row: its slot, its position, and its place in the cache."""

    def __init__(self, model: ModelAccess, table: PageTable) -> None:
        self._model, self._table = model, table

    def set_pages(self, slots: Slots, rows: np.ndarray) -> None:
        if len(rows):
            self._table.set(rows, slots.page_table(rows))

    def states(self, slots: Slots, rows: np.ndarray, positions: np.ndarray, newest: Tensor) -> Tensor:
        """The pass alone, for rows whose draw needs more than a graph can do."""
        inputs = [self._columns(slots, rows, positions), self._model.vectors.kind]
        [states] = self._model.graphs.run("a decode pass", lambda own: [self._pass(newest, *own[0])], inputs)
        return states[: len(rows)].clone()

    def whole_step(self, schedule: Schedule, slots: Slots, newest: Tensor, ending: Ending) -> Tensor:
        """The pass, the output head and the draw. Gives the drawn tokens, which last until the next replay."""

        def step(inputs: Any) -> list[Tensor]:
            (at, positions, places, uniforms), *_ = inputs
            self._table.pages[at, positions // PAGE] = places // PAGE  # so a new page needs no upload of its own
            logits = self._model.head(self._pass(newest, at, positions, places))
            return [ending.draw(logits, at, uniforms.view(torch.float32).view(-1, 2))]

        rows = schedule.slots
        if schedule.changes.slots:
            self.set_pages(slots, np.setdiff1d(schedule.changes.slots, rows))
        columns = self._columns(slots, rows, schedule.starts, ending.uniforms.view(np.int64)[:, 0])
        inputs = [columns, ending.kind, self._model.vectors.kind]
        return self._model.graphs.run("a whole step", step, inputs)[0][: len(rows)]

    def _columns(self, slots: Slots, rows: np.ndarray, positions: np.ndarray, *more: np.ndarray) -> np.ndarray:
        columns = np.zeros((3 + len(more), min(row_bucket(len(rows)), slots.size)), np.int64)
        columns[:3] = [[self._table.spare], [-1], [-1]]
        columns[:, : len(rows)] = rows, positions, slots.pages[rows, positions // PAGE] * PAGE + positions % PAGE, *more
        return columns

    def _pass(self, newest: Tensor, at: Tensor, positions: Tensor, places: Tensor) -> Tensor:
        cache, steering = self._model.cache, self._model.vectors.steering(at)
        attention = FusedAttention(cache, Tokens(self._table.pages, at, positions, len(at)), (cache, places))
        return self._model.decoder.hidden_states(newest.index_select(0, at), attention, slice(None), steering)
