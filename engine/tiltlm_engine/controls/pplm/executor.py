"""One token's PPLM work: move the steered caches down the gradient, run the token on them, and draw from both."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.controls.draw import Draw, Outcome
from tiltlm_engine.controls.executor import Executor, ModelAccess, Rows, RowSpec
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.pplm.caches import Group, Homes
from tiltlm_engine.controls.pplm.losses import HeadLoss, Losses, LossSettings
from tiltlm_engine.controls.pplm.pair import PairSettings, annotated, draw_pair
from tiltlm_engine.controls.pplm.rows import PplmRows, Settings
from tiltlm_engine.controls.pplm.update import Update, UpdateSettings
from tiltlm_engine.kv_cache.pages import length_classes
from tiltlm_engine.models.gradients import traced_states
from tiltlm_engine.models.graph_input import GraphInput
from tiltlm_engine.models.output_head import Logits
from tiltlm_engine.models.working_attention import WorkingAttention
from tiltlm_kernels.transfer import upload


@dataclass(frozen=True)
class _Pass(GraphInput):
    inputs: Tensor  # [R, H]: the newest tokens, embedded
    attention: WorkingAttention


@dataclass(frozen=True)
class _Iteration(_Pass):
    losses: Losses
    head_loss: HeadLoss | None


class PplmExecutor(Executor):
    def __init__(self, model: ModelAccess) -> None:
        super().__init__(model)
        self._homes: Homes = {}
        self._valence_sums = torch.zeros(len(model.pooled), dtype=torch.float64, device=self.device)  # of the output

    def join(self, slot: int, spec: RowSpec, output: Sequence[int]) -> None:
        super().join(slot, spec, output)
        self._valence_sums[slot].zero_()

    def release(self, slot: int) -> None:
        super().release(slot)
        if slot in self._homes:
            self._homes.pop(slot)[0].made_for = None

    def after(self, rows: Rows, states: Tensor, logits: Tensor) -> Logits:
        """The steered logits of rows whose newest token has just run on the clean cache."""
        model, own = self.model, PplmRows.of(rows, self.constant(Settings, rows.slots))
        kinds = length_classes(own.lengths) - 64 * own.horizons  # rows that look ahead for a head sort first
        order = np.lexsort((own.slots, -own.iterations, kinds))
        groups = [
            Group(model.cache, self._homes, own[order[kinds[order] == kind]], model.graphs.enabled)
            for kind in np.unique(kinds)
        ]
        padded = own[np.concatenate([group.rows.places for group in groups])]
        # Rows leave as their iterations run out. Those that stay are always the first of their group.
        for done, until in itertools.pairwise(sorted({0, *own.iterations.tolist()})):
            counts = [(group, int(np.count_nonzero(group.rows.iterations >= until))) for group in groups]
            staying = [(group, count) for group, count in counts if count]
            iteration = self._iteration(staying, padded[padded.iterations >= until], rows, states, logits)
            norms = model.graphs.run("PPLM's iteration", self._iterate, iteration, until - done)
            for update, moved in zip(iteration.attention.updates, norms, strict=True):
                update.norms.copy_(moved)

        inputs = model.decoder.embedding[rows.tokens[upload(padded.places, self.device)]]
        last = _Pass(inputs, WorkingAttention([group.steered for group in groups], model.decoder.windows))
        [steered] = model.graphs.run("PPLM's last pass", self._run, last)
        for group in groups:
            group.store()
        return model.head(steered[upload(np.unique(padded.places, return_index=True)[1], self.device)])

    def draw(self, rows: Rows, draw: Draw) -> Outcome:
        return draw_pair(draw, self.constant(PairSettings, rows.slots))

    def commit(self, rows: Rows, tokens: Tensor) -> None:
        if (valences := self.constant(PairSettings, rows.slots).valences) is not None:
            self._valence_sums[rows.at] += valences.gather(1, tokens[:, None])[:, 0]

    def annotate(self, slot: int, drawn: Drawn, notes: list[int]) -> Drawn:
        return annotated(self.spec(slot), drawn, *notes)

    def _iteration(
        self, groups: list[tuple[Group, int]], own: PplmRows, rows: Rows, states: Tensor, clean: Tensor
    ) -> _Iteration:
        """`own` are the first so many rows of each group."""
        model, places, updates, head_loss = self.model, upload(own.places, self.device), [], None
        for group, count in groups:
            settings, columns = self.constant(UpdateSettings, group.rows.slots[:count]), group.steered.entries.shape[4]
            updates.append(Update(settings, group.rows.lengths[:count], columns, group.norms[:count], model.backend))
        windows = model.decoder.windows
        attention = WorkingAttention([group.steered.first(count) for group, count in groups], windows, updates)
        if ahead := [group.clean.first(count) for group, count in groups if group.clean]:
            judged = own[own.horizons > 0]
            heads, at = self.constant(HeadBatch, judged.slots), places[: len(judged)]
            head_loss = HeadLoss(judged, heads, WorkingAttention(ahead, windows), model.pooled[rows.at[at]], states[at])
        sums, loss_settings = self._valence_sums[rows.at[places]], self.constant(LossSettings, own.slots)
        losses = Losses(own, loss_settings, clean.index_select(0, places), sums, model.head.vocab)
        return _Iteration(model.decoder.embedding[rows.tokens[places]], attention, losses, head_loss)

    def _iterate(self, iteration: _Iteration) -> list[Tensor]:
        """Nothing in here passes between host and device."""
        model = self.model
        states, back = traced_states(model.decoder, iteration.inputs, iteration.attention)
        logprobs = model.head(states).values.float().log_softmax(1)
        shares, judged = logprobs.exp(), None
        if head := iteration.head_loss:
            judged = head.gradient(model.decoder, model.embedding, shares[: head.rows], states[: head.rows])
        back(model.head.back(iteration.losses.gradient(logprobs, shares, judged)))
        return [update.norms for update in iteration.attention.updates]

    def _run(self, last: _Pass) -> list[Tensor]:
        return [self.model.decoder.embedded_states(last.inputs, last.attention, slice(None))]
