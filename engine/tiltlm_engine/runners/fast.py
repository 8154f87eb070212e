"""The fast runner: our own forward pass over a paged cache, with every row's tokens laid end to end."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.controls.executor import Executor, ModelAccess, Rows, RowSpec
from tiltlm_engine.models.attention import Spans, ragged
from tiltlm_engine.models.fused_attention import span_attention
from tiltlm_engine.requests.batch import Batch, Steered, runs
from tiltlm_engine.requests.prepared import NEVER
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.runners.pooling import Pooling
from tiltlm_engine.runners.replayed import ReplayedSteps
from tiltlm_engine.runners.taped import can_tape, taped_states
from tiltlm_engine.scheduler.base import Context, Schedule, Scheduler
from tiltlm_engine.scheduler.paged import PagedScheduler
from tiltlm_kernels.transfer import upload


class FastRunner:
    def __init__(self, model: ModelAccess) -> None:
        self.model, self._device = model, model.cache.keys.device
        self._executors: dict[int, Executor] = {}  # by group, made when its first row comes
        self._pooling = Pooling(model)
        self.replayed = ReplayedSteps(model, model.table) if model.table else None
        self._uploaded = b"", torch.empty(0)

    def identity(self, name: str) -> ModelIdentity:
        return ModelIdentity.of(name, len(self.model.decoder.layers), self.model.decoder.embedding)

    def restart(self, context: Context) -> Scheduler:
        self.model.graphs.clear()
        self.model.vectors.clear()
        self._executors, cache = {}, self.model.cache
        cache.release(range(cache.pages))
        fit = partial(self.model.head.place.transposes.fit, cache)
        return PagedScheduler(context, cache.pages, cache.page_bytes, cache.keys.element_size(), fit)

    def run(self, schedule: Schedule, slots: Slots, newest: Tensor) -> Batch | None:
        self._set_up(schedule, slots)
        rows, spans = schedule.slots, Spans(slots.page_table(schedule.slots), schedule.starts, schedule.counts)
        if done := self._before(slots, rows[: schedule.decoding], newest):
            left = ~np.isin(rows, np.concatenate([own for own, _ in done]))
            rows, spans = rows[left], spans[left]
        if schedule.has_prefill:
            done.append(self._prefill(slots, rows, spans, newest, schedule.second))
        elif len(rows):
            done.append((rows, self._decode(slots, rows, spans, newest)))
        due, states = done[0]
        if done[1:]:
            due, states = np.concatenate([own for own, _ in done]), torch.cat([own for _, own in done])
        if done[1:] or schedule.has_prefill:
            order = slots.group[due].argsort(kind="stable")
            due, states = due[order], states.index_select(0, upload(order, self._device))
        if not len(due):
            return None
        return Batch(due, self._at(due), self.model.head(states), self._steered(slots, due, states, newest))

    def release(self, sample: Sample) -> None:
        if sample.prepared.vectors:
            self.model.vectors.release(sample.prepared.vectors)
        if plan := sample.prepared.plan:
            self._executors[plan.executor.number].release(sample.slots[0])

    def _set_up(self, schedule: Schedule, slots: Slots) -> None:
        changes = schedule.changes
        if self.replayed:
            self.replayed.set_pages(slots, np.array(changes.slots))
        else:
            self.model.cache.clear(changes.new)
        self.model.cache.copy(changes.copies)
        branched = schedule.slots[slots.parent[schedule.slots] >= 0]
        self.model.vectors.fork(slots.parent[branched], branched)
        self.model.vectors.join(schedule.joined, [slots.samples[slot].prepared.vectors for slot in schedule.joined])
        for slot in schedule.joined:
            prepared, request = slots.samples[slot].prepared, slots.samples[slot].prepared.request
            if plan := prepared.plan:
                if plan.executor.number not in self._executors:
                    self._executors[plan.executor.number] = plan.executor(self.model)
                lengths = len(prepared.prompt_ids), request.max_tokens, prepared.pools_from
                self._executors[plan.executor.number].join(
                    slot, RowSpec(plan, *lengths, request.temperature), slots.output(slot)
                )
                self.model.pooled[slot].zero_()
        for first, slot in changes.followers:
            if slots.pools_from[slot] == 0:
                self._pooling.follow(first, slot)

    def _before(self, slots: Slots, rows: np.ndarray, newest: Tensor) -> list[tuple[np.ndarray, Tensor]]:
        """The decoding rows that their executors have run already, with their final states."""
        done = []
        for group, stretch in self._model_groups(slots, rows):
            if ran := self._executors[group].before(self._rows(slots, rows[stretch], newest)):
                done.append((rows[stretch][ran[0]], ran[1]))
        return done

    def _decode(self, slots: Slots, rows: np.ndarray, spans: Spans, newest: Tensor) -> Tensor:
        if self.replayed:
            return self.replayed.states(slots, rows, spans.starts, newest)
        tokens = newest.index_select(0, self._at(rows))
        if can_tape(self.model, len(rows)):
            return taped_states(self.model, rows, tokens, spans)
        return self._states(rows, tokens, spans, slice(None))

    def _prefill(
        self, slots: Slots, rows: np.ndarray, spans: Spans, newest: Tensor, second: list[tuple[int, int, int]]
    ) -> tuple[np.ndarray, Tensor]:
        """A pass with prompts in it. Gives the rows that it brings up to their newest token, and their final states."""
        singles, ends = int(np.count_nonzero(spans.counts == 1)), spans.starts + spans.counts
        due, judged = ends == slots.length[rows], (ends - slots.pools_from[rows]).clip(0, spans.counts)
        scores_from = np.full(len(rows), NEVER)
        scores_from[singles:] = [slots.samples[slot].prepared.scores_from for slot in rows[singles:].tolist()]
        scored = (ends - scores_from).clip(0, spans.counts)
        kept = np.maximum(np.maximum(judged, scored), due)  # the last layer is spared the other tokens
        if singles == len(rows) and not second:
            states = self._decode(slots, rows, spans, newest)
        else:
            owners, steps = ragged(spans.counts[singles:])
            prompts = slots.tokens[rows[singles:][owners], spans.starts[singles:][owners] + steps]
            owners, steps = ragged(kept)
            wanted = upload((spans.counts.cumsum() - kept)[owners] + steps, self._device)
            if second:
                at, starts, counts = np.array(second).T
                spans = spans.followed_by(Spans(slots.lent_table(at), starts, counts))
                prompts = np.concatenate([prompts, *(slots.samples[x].second_context[y : y + z] for x, y, z in second)])
            tokens = torch.cat([newest[self._at(rows[:singles])], upload(prompts, self._device)])
            owners = np.concatenate([rows, np.full(len(second), slots.size)])  # no vector steers the spare slot
            states = self._states(owners, tokens, spans, wanted)
        lasts, pooling = kept.cumsum(), np.flatnonzero(judged * slots.prefilling[rows])
        for row in pooling[(pooling < singles).argsort(kind="stable")]:  # in the order that they fill shared pages
            self._pooling.add_prefill(slots, rows[row], int(ends[row]), states[lasts[row] - judged[row] : lasts[row]])
        for row in np.flatnonzero(scored):
            scores, own = slots.samples[rows[row]].prepared.scores, states[lasts[row] - scored[row] : lasts[row]]
            assert scores
            scores.add(scores.next, own, lambda block: self.model.head(block).values)
        return rows[due], states[upload(lasts[due] - 1, self._device)]

    def _states(self, rows: np.ndarray, tokens: Tensor, spans: Spans, wanted: Tensor | slice) -> Tensor:
        decoder, steering = self.model.decoder, self.model.vectors.steering(rows.repeat(spans.counts))
        return decoder.hidden_states(tokens, span_attention(decoder, self.model.cache, spans), wanted, steering)

    def _steered(self, slots: Slots, due: np.ndarray, states: Tensor, newest: Tensor) -> dict[int, Steered]:
        steered = {}
        for group, stretch in self._model_groups(slots, due):
            steered[group] = Steered(self._executors[group], self._rows(slots, due[stretch], newest), states[stretch])
            self._pooling.add_decoded(slots, steered[group].rows, steered[group].states)
        return steered

    def _model_groups(self, slots: Slots, rows: np.ndarray) -> list[tuple[int, slice]]:
        return [run for run in runs(slots.group[rows]) if run[0] in self._executors] if self._executors else []

    def _rows(self, slots: Slots, rows: np.ndarray, newest: Tensor) -> Rows:
        at = self._at(rows)
        return Rows(rows, at, slots.length[rows], slots.page_table(rows), slots.lent_table(rows), newest[at])

    def _at(self, rows: np.ndarray) -> Tensor:
        """On the device. Most steps have the rows of the step before."""
        if (key := rows.tobytes()) != self._uploaded[0] or not key:
            self._uploaded = key, upload(rows.copy(), self._device)
        return self._uploaded[1]
