"""The one loop that every front end drives: schedule, run the model, sample, emit. docs/engine.md follows it."""

import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.turns import Turns, deferring_sigint
from tiltlm_engine.models.loading import Settings, model_positions
from tiltlm_engine.requests.batch import Drawing, Failures, Sampled, emit
from tiltlm_engine.requests.checkpoint import Checkpoint
from tiltlm_engine.requests.prepared import PreparedRequest, Preparer
from tiltlm_engine.requests.request import Request, Terms
from tiltlm_engine.requests.results import Chunk, Completion, Stats
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.sampling_params import MAX_BEAMS
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.runners.building import Runner, build_runner
from tiltlm_engine.sampler.beams import search_results
from tiltlm_engine.sampler.sampler import Sampler
from tiltlm_engine.scheduler.base import Context, Counts, Schedule, Scheduler
from tiltlm_engine.scheduler.recovery import Recovery
from tiltlm_engine.scheduler.share import Share
from tiltlm_engine.text.vocabulary import Vocabulary

CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 512, 4096  # a step


class Core:
    """Any thread may call it. Only the requests and their samples are its state: the rest can be built anew."""

    scheduler: Scheduler
    _unread: Drawing | None  # the last step's, if the core runs ahead

    def __init__(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        self.settings, self.name = settings, model.name_or_path or type(model).__name__
        self.vocabulary = Vocabulary(tokenizer, model.get_output_embeddings().weight.shape[0])
        self.positions, self.checkpoint = model_positions(model), Checkpoint.of(model, tokenizer, self.vocabulary.size)
        self._slot_count = max(settings.max_batch, MAX_BEAMS)  # a lone search may be wider than the batch
        self.runner = build_runner(model, self.vocabulary.size, self.checkpoint.eos, self._slot_count, settings)
        identity = self.runner.identity(self.name)
        self.assets = Assets(self.vocabulary, settings.allow_paths, identity, takes_heads=bool(self.runner.model))
        embeddings = model.get_input_embeddings().weight.shape[0]
        self._preparer = Preparer(self.assets, self.checkpoint, self.positions, embeddings, settings)
        tokenizer.encode("a")  # it sets itself up on first use, which two threads cannot do at once

        self.inbox: list[Chunk] = []  # for the requests of a host that takes the steps itself
        self.share = Share(settings.max_batch)
        self.after: Callable[[str], None] = lambda part: None  # told as each part of a step ends, to time it
        self.runs_ahead = bool(self.runner.whole_step)  # it launches a step before it reads the last one's tokens
        self._requests: dict[int, list[Sample]] = {}  # by handle
        self._handles, self._counts, self._turns = itertools.count(), Counts(), Turns()
        self._recovery = Recovery(
            settings.max_batch, CPU_PREFILL_TOKENS if settings.device.type == "cpu" else GPU_PREFILL_TOKENS
        )
        self._take_turn(self._restart)

    def prepare(self, request: Request, terms: Terms | None = None) -> PreparedRequest:
        """All the work before the queue, such as counting a context's words. It does not wait for a step."""
        prepared = self._preparer.prepare(request, next(self._handles), terms or Terms(), self.scheduler.most_tokens)
        self.scheduler.check(prepared)
        return prepared

    def enqueue(self, prepared: PreparedRequest, inbox: list[Chunk], has_reader: bool) -> None:
        """Its chunks will be appended to `inbox`: one a token if it has a reader, or else one a sample."""
        prepared.inbox, prepared.has_reader, prepared.unfinished = inbox, has_reader, prepared.request.n
        self._turns.commands.append(partial(self._add, prepared))

    def step(self) -> None:
        if not self._take_turn(self._step):
            raise TiltError("a control cannot generate with the engine that is running it")

    def _step(self) -> None:
        if self._recovery.is_cleared(self.slots):
            self._save_and_restart()
        schedule = self.scheduler.schedule()
        try:
            drawing = self._launch(schedule) if schedule else None
        except Exception as error:
            logging.getLogger("tiltlm").debug("a step failed", exc_info=True)
            failures = self._recovery.blame(error, self.slots, schedule.longest if schedule else 0)
        else:
            return self._finish(schedule, drawing)
        self._save_and_restart()  # outside the handler, whose traceback holds the pass's memory
        self._fail(failures)

    def _launch(self, schedule: Schedule) -> Drawing | None:
        self.sampler.join(schedule.joined)
        if self.runs_ahead and self.runner.whole_step and (ending := self.sampler.ending(schedule)):
            ids = self.runner.whole_step(schedule, self.slots, self.sampler.newest, ending)
            return self.sampler.tokens_alone(schedule.slots, ids)
        self.sampler.masks.start(schedule.slots)
        batch = self.runner.run(schedule, self.slots, self.sampler.newest)
        self.after("model")
        drawing = self.sampler.sample(batch, partial(self.after, "controls")) if batch else None
        self.after("draw")
        return drawing

    def _finish(self, schedule: Schedule | None, drawing: Drawing | None) -> None:
        """While the device runs this step, take in the tokens of the one before."""
        if schedule:
            self.scheduler.ran(schedule)
        earlier, self._unread = self._unread, None
        if earlier:
            self._emit(earlier.read())
        if drawing:
            self.slots.expect(drawing.slots)
            if self.runs_ahead and not drawing.urgent:
                self._unread = drawing
            else:
                self._emit(drawing.read())
        if schedule:
            self.share.end_step()

    def cancel(self, handle: int) -> None:
        """Free all that the request holds, and deliver its unfinished samples' last chunks.

        A running step does so as it ends. Waiting for it would deadlock a finaliser on a thread that the step awaits.
        """
        self._turns.commands.append(partial(self._cancel, handle))
        self._take_turn(lambda: None, wait=False)

    def cancel_all(self, inbox: list[Chunk] | None = None) -> None:
        """The requests that deliver to this inbox, or every request."""
        self._turns.commands.append(partial(self._cancel_all, inbox))
        self._take_turn(lambda: None, wait=inbox is None)

    def clear_cache(self) -> None:
        """Forget the cached prefixes that no sample holds."""
        self._take_turn(lambda: self.scheduler.clear_cache())

    def restart(self) -> None:
        """Drop the cache, the graphs and the controls' executors. Open requests resume."""
        self._take_turn(self._save_and_restart)

    def clear_counts(self) -> None:
        self._take_turn(lambda: vars(self._counts).update(vars(Counts())))

    @property
    def has_work(self) -> bool:
        return bool(self._turns.commands or self._requests)

    @property
    def queue_is_short(self) -> bool:
        """Whether a step might admit more than is waiting."""
        return len(self.scheduler.waiting) + len(self._turns.commands) < self.settings.max_batch

    def stats(self) -> Stats:
        found: list[Stats] = []
        return found[0] if self._take_turn(lambda: found.append(self._stats())) else self._stats()

    def _stats(self) -> Stats:
        return Stats(
            waiting=len(self.scheduler.waiting),
            running=len(self.slots.samples),
            cache_bytes_used=self.scheduler.bytes_used,
            cache_bytes_total=self.scheduler.bytes_total,
            bias_rows=len(self.sampler.biases.table.holders),
            **vars(self._counts),
        )

    def _take_turn(self, work: Callable[[], object], wait: bool = True) -> bool:
        with deferring_sigint(), torch.inference_mode():
            return self._turns.take(work, self._save_and_restart, wait)

    def _add(self, prepared: PreparedRequest) -> None:
        self._requests[prepared.handle] = [Sample(prepared, index) for index in range(prepared.starts)]
        self.scheduler.add(self._requests[prepared.handle])

    def _emit(self, sampled: Sampled) -> None:
        generated, ended = emit(self.slots, sampled)
        self._counts.generated_tokens += generated
        if self.sampler.searches:
            ended += self._advance_searches(sampled)
        for sample in ended:
            self.scheduler.remove(sample)
            if not sample.prepared.unfinished:
                self._requests.pop(sample.prepared.handle, None)
        self._recovery.note_ended(len(ended))
        self._fail(sampled.failures)

    def _advance_searches(self, sampled: Sampled) -> list[Sample]:
        """Each search's beams give way to their best continuations. Gives the searches that have ended."""
        ended, old, children, moves = [], [], [], []
        for sample, search in self.sampler.searches.items():
            if sample.slots[0] not in sampled.options or sample.prepared in sampled.failures:
                continue
            if own := search.advance(sampled.options):
                old += sample.slots
                children += self.scheduler.branch(sample, [parent for parent, _ in own])
                moves += own
                continue
            ended.append(sample)
            if not any(other.is_open for other in self._requests[sample.prepared.handle]):
                try:
                    sample.prepared.finish(chunks := search_results(self._requests[sample.prepared.handle]))
                    self._counts.generated_tokens += sum(len(chunk.token_ids) for chunk in chunks)
                except RequestError as error:
                    sampled.failures[sample.prepared] = error
        if moves:
            parents, tokens = np.array(moves).T.copy()
            self.slots.append(np.array(children), tokens)
            self.sampler.branch(old, parents, np.array(children), tokens, sampled.failures)
        return ended

    def _fail(self, failures: Failures) -> None:
        for prepared, failure in failures.items():
            if not (samples := self._requests.get(prepared.handle)):  # the step before has ended it
                continue
            for sample in samples:
                self.scheduler.remove(sample, spoiled=failure.code != "control_failed")
            if prepared.cache_root and failure.code != "control_failed" and any(x.borrowed for x in samples):
                # A NaN in another request's prompt may have spoiled a shared page, so it runs once more on its own.
                prepared.cache_root, prepared.first_tokens = None, None
                for sample in samples:
                    sample.found = None
                self.scheduler.add(sample for sample in samples if sample.is_open)
                continue
            request = prepared.request
            failed = Completion(id=request.id, prompt=prepared.prompt, metadata=request.metadata, error=failure)
            last = partial(Chunk, handle=prepared.handle, finish_reason="error", error=failure, completion=failed)
            prepared.finish([last(index=sample.index) for sample in _outputs(samples)])
            del self._requests[prepared.handle]

    def _cancel(self, handle: int) -> None:
        if samples := self._requests.get(handle):
            for sample in samples:
                self.scheduler.remove(sample)
            samples[0].prepared.finish([sample.last_chunk(cancelled=True) for sample in _outputs(samples)])
            del self._requests[handle]

    def _cancel_all(self, inbox: list[Chunk] | None) -> None:
        for handle, samples in list(self._requests.items()):
            if inbox is None or samples[0].prepared.inbox is inbox:
                self._cancel(handle)

    def _save_and_restart(self) -> None:
        for sample in self.scheduler.running:
            self.scheduler.save(sample)
        self._requests = {handle: own for handle, own in self._requests.items() if own[0].prepared.unfinished}
        self._restart()

    def _restart(self) -> None:
        """With an empty cache, and every open sample in the queue."""
        self.slots, self._unread = Slots(self._slot_count), None
        self.sampler = Sampler(
            self.slots, self.vocabulary, self.checkpoint, self.settings.device, self.settings.backend
        )
        on_release = partial(_release, self.runner, self.sampler)
        self.scheduler = self.runner.restart(Context(self.slots, self._counts, self._recovery, self.share, on_release))
        self.scheduler.add(x for samples in self._requests.values() for x in samples if x.is_open)


def _release(runner: Runner, sampler: Sampler, sample: Sample) -> None:
    runner.release(sample)
    sampler.release(sample)


def _outputs(samples: list[Sample]) -> list[Sample]:
    """A request's samples that have had no last chunk. Searches have none of their own until they all end."""
    prepared = samples[0].prepared
    if prepared.is_search:
        return [Sample(prepared, index) for index in range(prepared.request.n)]
    return [sample for sample in samples if not sample.ended]
