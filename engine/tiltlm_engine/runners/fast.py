"""The fast runner: our own forward pass over a paged cache, with every row's tokens laid end to end."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.controls.executor import Executor, Rows, RowSpec
from tiltlm_engine.kv_cache.pages import PAGE
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.attention import Spans, ragged
from tiltlm_engine.requests.batch import Batch, Ending, Steered, runs
from tiltlm_engine.requests.prepared import NEVER
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.scheduler.base import Context, Schedule, Scheduler
from tiltlm_engine.scheduler.paged import PagedScheduler
from tiltlm_kernels.transfer import upload

DECODE = "a decode pass"  # its graphs' name


class FastRunner:
    def __init__(self, model: ModelAccess) -> None:
        self.model, self._device = model, model.cache.keys.device
        self._executors: dict[int, Executor] = {}  # by group, made when its first row comes
        self._pooling = Pooling(model)
        self.whole_step = partial(_whole_step, model) if model.table else None  # it needs no token on the host
        self._uploaded = b"", torch.empty(0)

    def identity(self, name: str) -> ModelIdentity:
        return ModelIdentity.of(name, len(self.model.decoder.layers), self.model.decoder.embedding)

    def restart(self, context: Context) -> Scheduler:
        """Forget every row and all that is cached. Gives an empty scheduler."""
        self.model.graphs.clear()
        self.model.vectors.clear()
        self._executors, cache = {}, self.model.cache
        cache.release(range(cache.pages))
        fit = partial(self.model.head.place.transposes.fit, cache)
        return PagedScheduler(context, cache.pages, cache.page_bytes, fit)

    def run(self, schedule: Schedule, slots: Slots, newest: Tensor) -> Batch | None:
        """The logits of the rows that are due a token, if any is. `newest` has each slot's last token."""
        self._set_up(schedule, slots)
        rows, spans = schedule.slots, Spans(slots.page_table(schedule.slots), schedule.starts, schedule.counts)
        if done := self._before(slots, rows[: schedule.decoding], newest):
            left = ~np.isin(rows, np.concatenate([own for own, _ in done]))
            rows, spans = rows[left], spans[left]
        if schedule.has_prefill:
            done.append(self._prefill(slots, rows, spans, newest, schedule.second))
        elif len(rows):
            done.append((rows, self.model.decode(DECODE, newest, rows, spans)))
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
        if self.model.table:
            _set_pages(self.model, slots, np.array(changes.slots))
        else:
            self.model.cache.clear(changes.new)
        self.model.cache.copy(changes.copies)
        branched = schedule.slots[slots.parent[schedule.slots] >= 0]
        self.model.vectors.fork(slots.parent[branched], branched)
        self.model.vectors.join(schedule.joined, [slots.samples[slot].prepared.vectors for slot in schedule.joined])
        for slot in schedule.joined:
            if plan := (prepared := slots.samples[slot].prepared).plan:
                if (group := plan.executor.number) not in self._executors:
                    self._executors[group] = plan.executor(self.model)
                lengths = len(prepared.prompt_ids), prepared.request.max_tokens, prepared.pools_from
                spec = RowSpec(plan, *lengths, prepared.request.temperature)
                self._executors[group].join(slot, spec, slots.output(slot))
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
            states = self.model.decode(DECODE, newest, rows, spans)
        else:
            owners, steps = ragged(spans.counts[singles:])
            prompts = slots.tokens[rows[singles:][owners], spans.starts[singles:][owners] + steps]
            owners, steps = ragged(kept)
            wanted = upload((spans.counts.cumsum() - kept)[owners] + steps, self._device)
            contexts = rows
            if second:
                at, starts, counts = np.array(second).T
                contexts = np.concatenate([rows, self.model.second_rows(at)])
                spans = spans.followed_by(Spans(slots.lent_table(at), starts, counts))
                prompts = np.concatenate([prompts, *(slots.samples[x].second_context[y : y + z] for x, y, z in second)])
            tokens = torch.cat([newest[self._at(rows[:singles])], upload(prompts, self._device)])
            states = self.model.extend(tokens, contexts, spans, wanted)
        lasts, pooling = kept.cumsum(), np.flatnonzero(judged * slots.prefilling[rows])
        for row in pooling[(pooling < singles).argsort(kind="stable")]:  # in the order that they fill shared pages
            self._pooling.add_prefill(slots, rows[row], int(ends[row]), states[lasts[row] - judged[row] : lasts[row]])
        for row in np.flatnonzero(scored):
            scores, own = slots.samples[rows[row]].prepared.scores, states[lasts[row] - scored[row] : lasts[row]]
            assert scores
            scores.add(scores.next, own, lambda block: self.model.head(block).values)
        return rows[due], states[upload(lasts[due] - 1, self._device)]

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


def _whole_step(model: ModelAccess, schedule: Schedule, slots: Slots, newest: Tensor, ending: Ending) -> Tensor:
    """The pass, the output head and the draw as one graph. Gives the tokens, which last until the next replay."""
    rows, starts = schedule.slots, schedule.starts

    def step(inputs: Any) -> list[Tensor]:
        (at, positions, places, uniforms), *_ = inputs
        assert model.table
        model.table.pages[at, positions // PAGE] = places // PAGE  # so a new page needs no upload of its own
        logits = model.head(model.decode_padded(newest, at, positions, places))
        return [ending.draw(logits, at, uniforms.view(torch.float32).view(-1, 2))]

    if schedule.changes.slots:
        _set_pages(model, slots, np.setdiff1d(schedule.changes.slots, rows))
    pages, uniforms = slots.pages[rows, starts // PAGE], ending.uniforms.view(np.int64)[:, 0]
    inputs = [model.padded(slots.size, rows, starts, pages, uniforms), ending.kind, model.vectors.kind]
    return model.graphs.run("a whole step", step, inputs)[0][: len(rows)]


def _set_pages(model: ModelAccess, slots: Slots, rows: np.ndarray) -> None:
    if model.table and len(rows):
        model.table.set(rows, slots.page_table(rows))


class Pooling:
    """The sum of each row's final states, for the rows that a head judges.

    A sum from position 0 is also kept where another row may take up the prompt without running it.
    """

    def __init__(self, model: ModelAccess) -> None:
        self._sums, self._device = model.pooled, model.pooled.device
        self._by_page = self._sums.new_empty(model.cache.pages, self._sums.shape[1])  # up to the page's end
        self._by_prompt = torch.empty_like(self._sums)  # by slot: up to its prompt's last token

    def follow(self, first: int, slot: int) -> None:
        self._sums[slot] = self._by_prompt[first]

    def add_prefill(self, slots: Slots, slot: int, end: int, states: Tensor) -> None:
        start, pages, sums = end - len(states), slots.pages[slot], states.cumsum(0, dtype=torch.float32)
        by_page = slots.pools_from[slot] == 0
        sums += self._by_page[pages[start // PAGE - 1]] if by_page and start and not start % PAGE else self._sums[slot]
        self._sums[slot], self._by_prompt[slot] = sums[-1], sums[-1] - states[-1]
        if by_page:
            filled = upload(pages[start // PAGE : end // PAGE].copy(), self._device)
            self._by_page[filled] = sums[PAGE - 1 - start % PAGE :: PAGE]

    def add_decoded(self, slots: Slots, rows: Rows, states: Tensor) -> None:
        judged = (rows.lengths > slots.pools_from[rows.slots]) & (slots.prefilling[rows.slots] == 0)
        if judged.any():
            self._sums[rows.at] += states.where(upload(judged[:, None], self._device), 0)
