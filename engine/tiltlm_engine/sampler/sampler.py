"""Logits in, tokens out. What it needs of a row is written when the row joins, and then kept up on the device."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.executor import Draw, Executor
from tiltlm_engine.models.output_head import Logits
from tiltlm_engine.requests.batch import Batch, Drawing, Ending, Failures, Sampled, Steered, runs
from tiltlm_engine.requests.checkpoint import Checkpoint
from tiltlm_engine.requests.request import MAX_CONTROLS
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import PLAIN, SEARCHES, Slots
from tiltlm_engine.sampler.beams import Search
from tiltlm_engine.sampler.bias import Biases
from tiltlm_engine.sampler.groups import Group, Needs
from tiltlm_engine.sampler.logprobs import beam_options, read_reports, report_tensors, unique_token
from tiltlm_engine.sampler.masks import Masks
from tiltlm_engine.sampler.penalties import Penalties
from tiltlm_engine.sampler.rules import Rules
from tiltlm_engine.sampler.step_controls import StepControls
from tiltlm_engine.sampler.uniforms import Uniforms
from tiltlm_engine.scheduler.base import Schedule
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels import BiasRows
from tiltlm_kernels.backends import backend_name
from tiltlm_kernels.sampling.settings import Sampling
from tiltlm_kernels.transfer import start_download, upload


@dataclass
class _Part:
    """A group in one step."""

    group: Group
    steered: Steered | None
    own: Tensor  # the model's logits. Only rows that ask for their lift can rely on them
    logits: Tensor
    second: Tensor | None
    bias: BiasRows


class Sampler:
    def __init__(
        self, slots: Slots, vocabulary: Vocabulary, checkpoint: Checkpoint, device: torch.device, backend: str | None
    ) -> None:
        """Each tensor by slot has one more entry, for the rows that pad a graph's batch."""
        backend, size = backend_name(backend, device), slots.size + 1
        dtypes = torch.float32, torch.int32, torch.float32, torch.float32
        self._slots, self._device, self._backend = slots, device, backend
        self._eos = np.array(sorted(checkpoint.eos), np.int64)
        self.rules = Rules(checkpoint, vocabulary.size, device) if checkpoint.rules else None
        self._reads_tokens = bool(self.rules and self.rules.reads_tokens)
        self.newest = torch.zeros(size, dtype=torch.int64, device=device)  # each slot's last token
        self._settings = Sampling(*(torch.zeros(size, dtype=dtype, device=device) for dtype in dtypes))
        self.biases, self._uniforms = Biases(slots, vocabulary, device, backend), Uniforms(slots)
        self._penalties = Penalties(slots, logit_width(vocabulary.size), device, backend)
        self.controls, self.masks = StepControls(slots), Masks(slots, logit_width(vocabulary.size), device)
        self.searches: dict[Sample, Search] = {}
        self._groups: tuple[bytes, list[Group]] | None = None  # with the slots that they were made for

    def join(self, slots: list[int]) -> None:
        if not slots:
            return
        joined, samples = np.array(slots), [self._slots.samples[slot] for slot in slots]
        asked = [(sample.prepared.request, sample.prepared.top_k) for sample in samples]
        settings = [(request.temperature, top_k, request.top_p, request.min_p) for request, top_k in asked]
        at = upload(joined, self._device)
        for tensor, values in zip(self._settings, upload(np.array(settings), self._device).T, strict=True):
            tensor[at] = values.to(tensor.dtype)
        self.newest[at] = upload(self._slots.tokens[joined, self._slots.length[joined] - 1], self._device)
        self._groups = None
        self._uniforms.join(joined)
        self.biases.join(joined, at)
        self._penalties.join(joined)
        self.controls.join(joined)
        self.masks.join(joined)
        self.searches |= {sample: Search.of(sample) for sample in samples if sample.prepared.is_search}

    def release(self, sample: Sample) -> None:
        self.biases.release(sample)
        self.controls.release(sample.slots)
        self.masks.release(sample.slots)
        self.searches.pop(sample, None)
        self._groups = None

    def sample(self, batch: Batch, after_controls: Callable[[], object]) -> Drawing:
        failures: Failures = {}
        parts = self._adjusted(batch, failures)
        after_controls()
        unique, urgent = self._unique_tokens(parts, failures), any(part.group.urgent for part in parts)
        options = self._options(parts.pop(0)) if parts[0].group.number == SEARCHES else {}
        options |= {slot: [drawn] for slot, drawn in unique.items()}
        drawn = [(x.group, x.steered.executor if x.steered else None, self._draw(x, unique)) for x in parts]
        rows = batch.slots[parts[0].group.stretch.start if parts else len(batch.slots) :]
        wait = start_download([tensor for *_, tensors in drawn for tensor in tensors])

        def read() -> Sampled:
            arrays, ids, reports = iter(wait()), [rows[:0]], dict[int, Drawn]()
            for group, executor, tensors in drawn:
                own, *reported = itertools.islice(arrays, len(tensors))
                ids.append(own)
                reports |= self._reports(group, executor, reported) if reported else {}
            expected, tokens = self._slots.still_expected(rows, np.concatenate(ids))
            self.controls.advance(expected, tokens, failures)
            return Sampled(expected, tokens, reports | unique, options, failures)

        return Drawing(rows, read, urgent or self._reads_tokens)

    def tokens_alone(self, rows: np.ndarray, ids: Tensor) -> Drawing:
        """`ids` are what an `Ending` drew."""
        wait = start_download([ids])
        return Drawing(rows, lambda: Sampled(*self._slots.still_expected(rows, *wait()), {}, {}, {}), urgent=False)

    def ending(self, schedule: Schedule) -> Ending | None:
        """If the step's rows all decode, and ask for no more than biases and penalties."""
        rows, slots = schedule.slots, self._slots
        if schedule.joined or schedule.has_prefill or (slots.group[rows] != PLAIN).any():
            return None
        needs = Needs(rows, slots)
        rules = self._reads_tokens or needs.has_end_rules or needs.has_given_tokens or needs.has_unique_tokens
        if rules or needs.controlled or needs.masked or slots.reports[rows].any():
            return None
        penalised, terms = bool(needs.penalised), MAX_CONTROLS if needs.bias_terms or needs.penalised else 0

        def draw(logits: Logits, at: Tensor, uniforms: Tensor) -> Tensor:
            values = logits.restored() if penalised or self.rules else logits.values
            if self.rules:
                values += self.rules.bias
            if penalised:
                self._penalties.apply_to_all_(values, at)
            sampling = Sampling(*(setting.index_select(0, at) for setting in self._settings))
            ids = Draw(values, None, self.biases.rows(at, terms), uniforms, sampling, self._backend).plain().ids
            self._advance(at, ids.clamp(min=0), terms, penalised)
            return ids

        kind = "penalised" if penalised else "biased" if terms else "plain", self.biases.sizes if terms else ()
        return Ending(kind, self._uniforms.next(rows), draw)

    def branch(
        self, old: list[int], parents: np.ndarray, children: np.ndarray, tokens: np.ndarray, failures: Failures
    ) -> None:
        """Beams in the `old` slots have given way to these children, each with one token more than its parent."""
        forked, self._groups = parents != children, None
        beams = Group(SEARCHES, slice(0), children, upload(children, self._device), self._slots, self._settings)
        sources, targets = upload(parents[forked], self._device), upload(children[forked], self._device)
        for tensor in self.biases.by_slot + (self._penalties.by_slot if beams.penalised else []):
            tensor[targets] = tensor[sources]
        for states in (self.controls, self.masks):
            states.release(list(set(old).difference(parents.tolist())))
            for parent, child in zip(parents[forked].tolist(), children[forked].tolist(), strict=True):
                states.fork(parent, child)
        self._advance(beams.at, upload(tokens, self._device), beams.bias_terms, beams.penalised)
        self.controls.advance(children, tokens, failures)

    def _grouped(self, batch: Batch) -> list[Group]:
        if not self._groups or self._groups[0] != batch.slots.tobytes():
            stretches = runs(self._slots.group[batch.slots])
            groups = [
                Group(x, own, batch.slots[own], batch.at[own], self._slots, self._settings) for x, own in stretches
            ]
            self._groups = batch.slots.tobytes(), groups
        return self._groups[1]

    def _adjusted(self, batch: Batch, failures: Failures) -> list[_Part]:
        """All that changes the logits before the draw. A batch that asks for nothing costs nothing."""
        groups, logits, owners, seconds = self._grouped(batch), batch.logits, batch.slots, {}
        own = logits.values.clone() if any(group.lifts for group in groups) else logits.values
        for group in groups:
            steered = batch.steered.get(group.number)
            if steered and (more := steered.executor.after(steered.rows, steered.states, own[group.stretch])):
                seconds[group] = slice(len(owners), len(owners) + len(more.values))
                logits, owners = logits.followed_by(more), np.concatenate([owners, group.slots])
        penalised, controlled = any(group.penalised for group in groups), any(group.controlled for group in groups)
        values = logits.restored() if penalised or controlled or self.rules else logits.values
        if self.rules:
            self.rules.apply_(values, owners, self._slots)
        if penalised:
            self._penalties.apply_(values, owners)
        if controlled:
            self.controls.apply_(values, owners, failures)
        if any(group.masked for group in groups):
            self.masks.finish_(values, owners, failures)
        if any(group.has_end_rules for group in groups):
            self._rule_the_end_(values, owners)

        parts = []
        for group in groups:
            steered, first = batch.steered.get(group.number), values[group.stretch]
            bias = self.biases.rows(group.at, group.bias_terms)
            bias = self.biases.without_waiting_terms(bias, group.slots) if group.opens_replies else bias
            bias = replace(bias, allowed=self.masks.allowed(group.slots)) if group.masked else bias
            first = steered.executor.rescore(steered.rows, first, bias) if steered else first
            second = values[seconds[group]] if group in seconds else None
            parts.append(_Part(group, steered, own[group.stretch], first, second, bias))
        return parts

    def _rule_the_end_(self, logits: Tensor, owners: np.ndarray) -> None:
        """A text may not end before `min_tokens`, and some checkpoints force the token at its limit."""
        slots, lengths = self._slots, self._slots.length[owners]
        early = np.flatnonzero((lengths < slots.min_length[owners]) & ~self.masks.must_end(owners))
        ends = np.concatenate([np.tile(self._eos, (len(early), 1)), slots.ends[owners[early]]], 1)
        rows, tokens = upload(np.stack([early[(ends >= 0).nonzero()[0]], ends[ends >= 0]]), self._device)
        logits[rows, tokens] = logits.new_full((), -math.inf)
        for row in np.flatnonzero((slots.forced_last[owners] >= 0) & (lengths == slots.limit[owners] - 1)).tolist():
            logits[row].fill_(-math.inf)[slots.forced_last[owners[row]]].fill_(0)

    def _unique_tokens(self, parts: list[_Part], failures: Failures) -> dict[int, Drawn]:
        slots, unique = self._slots, {}
        for part in (part for part in parts if part.group.has_unique_tokens):
            rows = part.group.slots
            for row in np.flatnonzero(slots.length[rows] == slots.unique_at[rows]).tolist():
                slot, at = int(rows[row]), slice(row, row + 1)
                try:
                    unique[slot] = unique_token(
                        slots.samples[slot], part.logits[at], part.own[at], part.bias.select(at)
                    )
                except RequestError as error:
                    failures.setdefault(slots.samples[slot].prepared, error)
        return unique

    def _options(self, beams: _Part) -> dict[int, list[Drawn]]:
        slots = beams.group.slots.tolist()
        searches = [self._slots.samples[slot].prepared for slot in slots]
        return dict(zip(slots, beam_options(searches, beams.logits, beams.own, beams.bias), strict=True))

    def _draw(self, part: _Part, unique: dict[int, Drawn]) -> list[Tensor]:
        """Draw and commit. Gives the tokens and, for the rows that ask, five `report_tensors` and the draw's notes."""
        group, steered = part.group, part.steered
        uniforms = upload(self._uniforms.next(group.slots), self._device)
        draw = Draw(part.logits, part.second, part.bias, uniforms, group.sampling, self._backend)
        outcome = steered.executor.draw(steered.rows, draw) if steered else draw.plain()
        if unique or group.has_given_tokens:
            self._overrule_(outcome.ids, group.slots, unique)
        tokens, tensors = outcome.ids.clamp(min=0), [outcome.ids]
        if (at := group.asking_at) is not None:
            logprobs, temperature = outcome.scores(at).log_softmax(1), group.sampling.temperature[at]
            tensors += report_tensors(group.requests, tokens[at, None], logprobs, part.own[at], temperature)
            tensors += [] if outcome.notes is None else [outcome.notes[at]]
        if steered:
            steered.executor.commit(steered.rows, tokens)
        self._advance(group.at, tokens, group.bias_terms, group.penalised)
        return tensors

    def _reports(self, group: Group, executor: Executor | None, arrays: list[np.ndarray]) -> dict[int, Drawn]:
        reports = {slot: x for slot, [x] in zip(group.asking, read_reports(group.requests, arrays[:5]), strict=True)}
        if executor and arrays[5:]:
            for slot, notes in zip(group.asking, arrays[5].tolist(), strict=True):
                if self._slots.unread[slot]:
                    reports[slot] = executor.annotate(slot, reports[slot], notes)
        return reports

    def _overrule_(self, ids: Tensor, rows: np.ndarray, unique: dict[int, Drawn]) -> None:
        """A row that replays takes the token that it had, and one whose token must be unique takes that."""
        lengths = self._slots.length[rows]
        chosen = [unique[slot].token if slot in unique else -1 for slot in rows.tolist()] if unique else -1
        given = np.where(lengths < self._slots.known[rows], self._slots.tokens[rows, lengths], chosen)
        ids[upload(np.flatnonzero(given >= 0), self._device)] = upload(given[given >= 0], self._device)

    def _advance(self, at: Tensor, tokens: Tensor, bias_terms: int, penalised: bool) -> None:
        self.newest.index_copy_(0, at, tokens)
        if bias_terms:
            self.biases.advance(at, tokens, bias_terms)
        if penalised:
            self._penalties.advance(at, tokens)
