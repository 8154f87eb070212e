"""PPLM in Triton. The steered caches lie in pages that the scheduler lends, and the clean ones are read in place.

So nothing moves as rows join, leave or grow, and a graph depends only on the padded number of rows and their losses.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tiltlm_engine.controls.executor import Rows, RowSpec
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.pplm.executor import PplmExecutor, stages
from tiltlm_engine.controls.pplm.losses import HeadLoss, Losses, LossSettings
from tiltlm_engine.controls.pplm.rows import PplmRows, Settings
from tiltlm_engine.kv_cache.pages import PAGE, PageTable, pages_for
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.attention import FusedAttention
from tiltlm_engine.models.graphs import GraphInput
from tiltlm_engine.models.output_head import Logits
from tiltlm_kernels.attention import Tokens
from tiltlm_kernels.backends import power_of_two
from tiltlm_kernels.pplm import PagedStep
from tiltlm_kernels.transfer import upload

LENT_BYTES = 4  # float32 whatever the model's precision: an iteration moves a key by far less than 16 bits resolve
PAGES_AT_ONCE = 64  # of a prompt, as it is copied
_padded_heads, _padded_losses = partial(HeadBatch.of_rows, padded=True), partial(LossSettings, padded=True)


@dataclass(frozen=True)
class _Iteration(GraphInput):
    tokens: Tensor
    where: Any  # [2, R]: each row's slot, and its newest position
    steps: Any  # [R, 6]
    losses: Losses
    head_loss: HeadLoss | None
    soft: Any  # [2, R * span]: the same as `where`, for the soft tokens
    vectors: Hashable  # their kind


class PagedExecutor(PplmExecutor):
    def __init__(self, model: ModelAccess) -> None:
        super().__init__(model)
        assert model.table
        self._clean, self._steered = model.table, model.cache.in_float32()
        self._size = self._steered.keys.shape[4]  # tokens a page
        self._table = PageTable(model.padding_row + 1, model.table.pages.shape[1] * PAGE // self._size, self.device)
        # What each gradient was last divided by.
        self._norms = model.pooled.new_zeros(len(model.decoder.layers), len(self._table.pages))
        self._fresh = np.zeros(len(model.pooled), bool)  # it has no steered cache yet

    def join(self, slot: int, spec: RowSpec, output: Sequence[int]) -> None:
        super().join(slot, spec, output)
        self._norms[:, slot].zero_()
        self._fresh[slot] = True

    def after(self, rows: Rows, states: Tensor, logits: Tensor) -> Logits:
        model, own = self.model, self.constant(Settings, rows.slots).this_step(rows)
        self._table.set(rows.slots, rows.lent)
        for row in np.flatnonzero(self._fresh[rows.slots]):  # the two caches are equal after the prompt
            self._copy(rows.pages[row, : pages_for(rows.lengths[row])], rows.lent[row])
        self._fresh[rows.slots] = False
        for least, times in stages(own):
            iteration = self._iteration(own[own.iterations >= least], rows, states, logits)
            model.graphs.run("PPLM's iteration", self._replayed, iteration, times)

        padded, (slots, positions) = self._padded(own)
        places = rows.lent[padded.places, positions // self._size] * self._size + positions % self._size
        places[len(own) :] = -1
        inputs = [rows.tokens[upload(padded.places, self.device)], np.stack([slots, positions, places])]
        [steered] = model.graphs.run("PPLM's last pass", self._last_pass, [*inputs, model.vectors.kind])
        return model.head(steered[: len(own)].clone())

    def _copy(self, pages: np.ndarray, lent: np.ndarray) -> None:
        cache, parts = self.model.cache, PAGE // self._size
        sources, targets = upload(pages.copy(), self.device), upload(lent[: len(pages) * parts].copy(), self.device)
        for source, target in zip(sources.split(PAGES_AT_ONCE), targets.split(PAGES_AT_ONCE * parts), strict=True):
            for clean, steered, axis in ((cache.keys, self._steered.keys, 4), (cache.values, self._steered.values, 3)):
                steered[:, target] = (
                    clean[:, source].unflatten(axis, (parts, -1)).movedim(axis, 2).flatten(1, 2).float()
                )

    def _padded(self, own: PplmRows) -> tuple[PplmRows, np.ndarray]:
        """The rows with the last repeated, and their `where`. A repeat stands at position 0, so it touches no page."""
        padded = own[np.arange(power_of_two(len(own))).clip(max=len(own) - 1)]
        where = np.stack([padded.slots, padded.lengths - 1])
        where[:, len(own) :] = [[self.model.padding_row], [0]]
        return padded, where

    def _iteration(self, own: PplmRows, rows: Rows, states: Tensor, clean: Tensor) -> _Iteration:
        (own, where), head_loss, soft = self._padded(own), None, None
        places = upload(own.places, self.device)
        at = rows.at[places]
        if span := int(own.horizons.max()):  # then all rows run them, which costs little while memory bounds a pass
            heads = self.constant(_padded_heads, own.slots)
            head_loss = HeadLoss(own, heads, self.model.pooled[at], states[places], span)
            firsts = np.where(where[0] == self.model.padding_row, 0, own.lengths)
            soft = np.stack([where[0].repeat(span), (firsts[:, None] + np.arange(span)).flatten()])
        losses = self._losses(own, self.constant(_padded_losses, own.slots), clean.index_select(0, places), at)
        return _Iteration(rows.tokens[places], where, own.steps, losses, head_loss, soft, self.model.vectors.kind)

    def _replayed(self, own: _Iteration) -> list[Tensor]:
        rows, head = len(own.tokens), None
        tried = Tokens(self._table.pages, own.where[0], own.where[1], rows, tried=1)
        attention = FusedAttention(self._steered, tried, step=PagedStep(own.steps, self._norms))
        if own.head_loss:
            slots, positions = own.soft
            soft = Tokens(self._clean.pages, slots, positions, len(slots), tried=len(slots) // rows)
            head = own.head_loss, FusedAttention(self.model.cache, soft)
        self._iterate(self.model.decoder.embedded(own.tokens), own.where[0], attention, own.losses, head)
        return []

    def _last_pass(self, inputs: Any) -> list[Tensor]:
        """It also leaves the token in the steered cache."""
        tokens, (slots, positions, places), _ = inputs
        tried = Tokens(self._table.pages, slots, positions, len(tokens), tried=1)
        attention = FusedAttention(self._steered, tried, (self._steered, places))
        return [self.model.forward(tokens, attention, slots)]
