"""The one decoding loop that every front end drives."""

import itertools
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.models.loading import Settings, build_runner, model_positions
from tiltlm_engine.models.output_head import logit_width
from tiltlm_engine.requests.checkpoint import Checkpoint
from tiltlm_engine.requests.limits import Terms
from tiltlm_engine.requests.prepared import Job, JobMaker
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.results import Chunk, Completion, Drawn, Stats
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.runners.fast import FastPath
from tiltlm_engine.sampler.adjusting import Failures, adjust_logits
from tiltlm_engine.sampler.beams import advance_search, search_results
from tiltlm_engine.sampler.bias_table import BiasTable
from tiltlm_engine.sampler.logprobs import draw_tokens
from tiltlm_engine.sampler.options import list_options
from tiltlm_engine.scheduler.recovery import Seats, step_failure
from tiltlm_engine.scheduler.share import PplmBudget
from tiltlm_engine.text.vocabulary import Vocabulary


class Loop:
    def __init__(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        self.settings, self.name = settings, model.name_or_path or type(model).__name__
        vocabulary = Vocabulary(tokenizer, model.get_output_embeddings().weight.shape[0])
        self.vocabulary, self.positions = vocabulary, model_positions(model)
        self.checkpoint = Checkpoint.of(model, tokenizer, vocabulary.size)
        self.runner = build_runner(model, vocabulary.size, settings)
        identity = None
        if isinstance(self.runner, FastPath):
            decoder = self.runner.decoder
            identity = ModelIdentity.of(self.name, len(decoder.layers), decoder.embedding)
        self.assets = Assets(vocabulary, settings.allow_paths, identity)
        embeddings = model.get_input_embeddings().weight.shape[0]
        self._maker = JobMaker(vocabulary, self.assets, self.checkpoint, self.positions, embeddings)
        self._biases = BiasTable(logit_width(vocabulary.size), settings.device)
        self._eos = self.checkpoint.eos
        self._handles = itertools.count()
        self._jobs: dict[int, Job] = {}
        self._waiting: OrderedDict[int, Job] = OrderedDict()
        self._running: list[Row] = []
        self._generated = 0
        self.seats = Seats(settings.max_batch)
        self.budget = PplmBudget(1, settings.max_batch)
        self.after: Callable[[str], None] = lambda part: None  # told as each part of a step ends, to time it

    @property
    def handles(self) -> list[int]:
        return list(self._jobs)

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    @property
    def queue_is_short(self) -> bool:
        """Whether a step might admit more than is waiting."""
        return len(self._waiting) < self.settings.max_batch

    def prepare(self, request: Request, terms: Terms | None = None) -> Job:
        """All the work before the queue, such as counting a PPMI context. Any thread may call it during a step."""
        job = self._maker.make(request, next(self._handles), terms or Terms(), self.runner.most_tokens)
        self.runner.check(job)
        return job

    def enqueue(self, job: Job) -> int:
        self._jobs[job.handle] = self._waiting[job.handle] = job
        return job.handle

    def submit(self, request: Request, terms: Terms | None = None) -> int:
        return self.enqueue(self.prepare(request, terms))

    @torch.inference_mode()
    def step(self) -> list[Chunk]:
        self._admit()
        if not self._running:
            return []
        active = self.budget.begin_step(self._running)
        try:
            rows, logits = self.runner.forward(active)
            self.after("model")
            if logits is None:
                return []
            own = logits.values.clone() if any(row.job.request.lift for row in rows) else logits.values
            if isinstance(self.runner, FastPath):
                logits = self.runner.steer(rows, logits)
            steered = rows[2 * len(rows) - len(logits.values) :]  # these have two rows of logits
            values, failures = adjust_logits(logits, rows + steered, self._eos)
            bias = self._biases.for_batch([row.bias for row in rows])
            if isinstance(self.runner, FastPath):
                values = self.runner.look_ahead(rows, values, bias, self._eos)
            self.after("controls")
            options = list_options(values, own, rows, bias)
            if not all(row.job.is_search for row in rows):  # a sample uses a random number at every step
                drawn = draw_tokens(values, own, rows, bias, self.settings.backend)
                options = {row: [token] for row, token in zip(rows, drawn, strict=True)} | options
            self.after("draw")
        except Exception as error:  # out of memory, say: the batch is lost, and the queue goes on
            logging.getLogger("tiltlm").debug("a step failed", exc_info=True)
            failure = step_failure(error, len(active), len({(row.job, row.index) for row in active}))
            options, failures = {}, dict.fromkeys((row.job for row in active), failure)
        finally:
            self.budget.end_step(active)
        failures |= {row.job: own for row, own in options.items() if isinstance(own, RequestError)}
        going = {row: own for row, own in options.items() if isinstance(own, list) and row.job not in failures}
        return self._append(going, failures) + self._branch(going, failures) + self._fail(failures)

    def cancel(self, handle: int) -> list[Chunk]:
        """Free all that the request holds, and give its unfinished samples' last chunks."""
        job = self._jobs.get(handle)
        return [row.cancel() for row in self._end(job)] if job else []

    def stats(self) -> Stats:
        return Stats(
            waiting=sum(job.waiting for job in self._waiting.values()),
            running=len(self._running),
            cache_bytes_used=self.runner.cache_bytes_used,
            cache_bytes_total=self.runner.cache_bytes_total,
            bias_rows=len({term.row for row in self._running for term in row.job.biases}),
            prompt_tokens=self.runner.prompt_tokens,
            generated_tokens=self._generated,
        )

    def _admit(self) -> None:
        if not self._waiting:
            return
        taken = sum(job.request.num_beams for job, _ in {(row.job, row.index) for row in self._running})
        rows = self.runner.admit(self._waiting.values(), max(self.seats.now - taken, 0), self.budget)
        self._running += rows
        for row in rows:
            if not row.job.waiting:
                self._waiting.pop(row.job.handle, None)
            elif not row.job.is_pplm:  # it holds its prompt's pages, which a job that it overtook may be waiting for
                self._waiting.move_to_end(row.job.handle, last=False)

    def _append(self, options: dict[Row, list[Drawn]], failures: Failures) -> list[Chunk]:
        chunks, finished = [], []
        for row, own in options.items():
            if row.job in failures or row.job.is_search:
                continue
            try:
                chunks.append(row.append(own[0], self._eos))
            except RequestError as error:
                failures[row.job] = error
                continue
            if chunks[-1].finish_reason:
                finished.append(row)
        self._generated += len(chunks)
        self._retire(finished)
        return chunks

    def _branch(self, options: dict[Row, list[Drawn]], failures: Failures) -> list[Chunk]:
        """Each search's beams give way to their best continuations."""
        searches: dict[tuple[Job, int], dict[Row, list[Drawn]]] = {}
        for row in (row for row in options if row.job.is_search):
            searches.setdefault((row.job, row.index), {})[row] = options[row]
        chunks = []
        for (job, _), beams in searches.items():
            try:
                if children := {} if job in failures else advance_search(beams):
                    self.runner.branch(list(beams), children)
                    self._running = [row for row in self._running if row not in beams] + list(children)
                    continue
                self._retire(list(beams))
                if job.handle not in self._jobs and job not in failures:
                    chunks += search_results(job)
            except RequestError as error:
                failures[job] = error
        self._generated += sum(len(chunk.token_ids) for chunk in chunks)
        return chunks

    def _fail(self, failures: Failures) -> list[Chunk]:
        chunks = []
        for job, failure in failures.items():
            failed = Completion(id=job.request.id, prompt=job.prompt, metadata=job.request.metadata, error=failure)
            for row in self._end(job):
                chunks.append(
                    Chunk(handle=job.handle, index=row.index, finish_reason="error", error=failure, completion=failed)
                )
        return chunks

    def _retire(self, rows: list[Row]) -> None:
        gone = set(rows)
        self._running = [row for row in self._running if row not in gone]
        for row in rows:
            self.runner.release(row)
        for job in {row.job for row in rows} - {row.job for row in self._running}:
            if not job.waiting:
                self._forget(job)

    def _end(self, job: Job) -> list[Row]:
        """Stop a job wherever it is. Gives its unfinished samples, whether they had started or not."""
        running = [row for row in self._running if row.job is job]
        unstarted = [Row.next_of(job) for _ in range(job.waiting)]
        self._retire(running)
        self._forget(job)
        return [Row(job, index) for index in range(job.request.n)] if job.is_search else running + unstarted

    def _forget(self, job: Job) -> None:
        self._waiting.pop(job.handle, None)
        self._jobs.pop(job.handle, None)
        self.runner.forget(job)
