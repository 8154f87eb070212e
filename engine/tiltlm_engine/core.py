"""The engine core, which every front end drives. It owns the scheduler, runner, sampler and output processor."""

import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from tiltlm_engine.assets.classifier import Classifiers
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.lock import EngineLock, deferring_sigint
from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.models.families import slow_path_reason
from tiltlm_engine.models.loader.pretrained import model_positions, refuse_to_quantise
from tiltlm_engine.models.loader.sources import check_quantisation
from tiltlm_engine.output_processor import OutputProcessor
from tiltlm_engine.outputs import Chunk, Counters, Stats
from tiltlm_engine.requests.chat_sequence import new_sequence
from tiltlm_engine.requests.generation_config import GenerationConfig
from tiltlm_engine.requests.input_batch import BatchUpdate, InputBatch
from tiltlm_engine.requests.prepared import PreparedRequest, Preprocessor
from tiltlm_engine.requests.prompt_states import PromptStates
from tiltlm_engine.requests.request import Request, ServingLimits
from tiltlm_engine.requests.sampling_params import MAX_BEAMS
from tiltlm_engine.requests.step_outputs import AsyncOutput, Failures, SamplerOutput
from tiltlm_engine.resampling import Resampler
from tiltlm_engine.runners.model_runner import ModelRunner
from tiltlm_engine.runners.transformers_runner import TransformersRunner
from tiltlm_engine.sampler.sampler import Sampler
from tiltlm_engine.scheduler.quota import FairShareQuota
from tiltlm_engine.scheduler.recovery import Recovery
from tiltlm_engine.scheduler.scheduler import PagedScheduler, Schedule, Scheduler
from tiltlm_engine.scheduler.static import StaticScheduler
from tiltlm_engine.text.vocabulary import Vocabulary

CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 512, 4096  # a step's budget


class Core:
    """Thread-safe. Only the requests and their sequences are lasting state: `restart` builds the rest anew."""

    scheduler: Scheduler
    _pending: AsyncOutput | None  # the previous step's tokens, under async scheduling

    def __init__(self, model: Any, tokenizer: Any, config: EngineConfig) -> None:
        """Picks the native or the transformers runner for `model`, which is never modified, and builds the rest."""
        model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
        check_quantisation(model)
        self.config = config
        self.name = model.name_or_path or type(model).__name__
        self.positions = model_positions(model)
        self.vocabulary = Vocabulary(tokenizer, model.get_output_embeddings().weight.shape[0])
        self.generation = GenerationConfig.of(model, tokenizer, self.vocabulary.size)
        self._num_slots = max(config.max_batch, MAX_BEAMS)  # a lone beam search may be wider than the batch
        prefill_tokens = CPU_PREFILL_TOKENS if config.device.type == "cpu" else GPU_PREFILL_TOKENS
        self.runner: ModelRunner | TransformersRunner
        if not (reason := slow_path_reason(model)):
            sizes = self.vocabulary.size, self._num_slots, prefill_tokens
            self.runner = ModelRunner(model, config, self.generation.eos, *sizes)
        elif config.weights:
            refuse_to_quantise(self.name, reason)
        elif config.kv_cache_dtype not in (None, config.dtype):
            raise TiltError(f"{self.name} takes no kv_cache_dtype but its dtype, since {reason}")
        else:
            self.runner = TransformersRunner(model, config, self.vocabulary.size)
            if not model.config.is_encoder_decoder:  # for which that is the only path
                logging.getLogger("tiltlm").warning("%s runs on the slower general path, since %s", self.name, reason)
        identity = self.runner.identity(self.name)
        self.assets = Assets(self.vocabulary, config.allow_paths, identity, is_native=bool(self.runner.model))
        num_embeddings = model.get_input_embeddings().weight.shape[0]
        self.classifiers = Classifiers(config.device)
        known = self.assets, self.classifiers, self.generation, self.positions, num_embeddings
        self._preprocessor = Preprocessor(*known, config, self.runner.model)
        tokenizer.encode("a")  # a tokenizer initialises itself on first use, which is not thread-safe

        self.outbox: list[Chunk] = []  # for the requests of a caller that drives `step` itself
        self.quota = FairShareQuota(config.max_batch)
        self.on_phase_end: Callable[[str], None] = lambda phase: None  # for profiling
        self.captures_sampling = True  # where it can, one graph or tape holds a pass and its sampling
        # Launch a step before reading the last one.
        self.async_scheduling = isinstance(self.runner, ModelRunner) and config.backend == "triton"
        self._requests: dict[int, PreparedRequest] = {}  # by handle
        self._handles, self._counters, self._lock = itertools.count(), Counters(), EngineLock()
        self._resampler = Resampler(self._handles, self.positions)
        self._recovery = Recovery(config.max_batch, prefill_tokens)
        self._run_locked(self._build_parts)

    def step(self) -> None:
        """Advances every running sequence. With none, it waits briefly for a judge, and holds no lock meanwhile."""
        if not self._run_locked(self._step):
            raise TiltError("a control cannot generate with the engine that is running it")
        if self._resampler.jobs and not (self._requests or self._lock.queued_calls):
            self._resampler.wait()

    def _step(self) -> None:
        self._run_batch()
        if self._resampler.requests:
            update = self._resampler.advance(self.prepare)
            for handle in update.cancelled:
                self._cancel(handle)
            for request in update.added:
                self._add_request(request)

    def _run_batch(self) -> None:
        # After a step raises, its requests rerun in halves to find the faulty one. Each half starts on an empty batch.
        if self._recovery.retry_groups and self._recovery.advance_bisection(self.batch):
            self._restart()
        schedule = self.scheduler.schedule()
        # An accepted speculative token is a plain decode step whose logits exist, so every control sees it as one.
        while self._run_schedule(schedule) and schedule and schedule.spec_token_ids:
            if not (schedule := self.scheduler.schedule_accepted(schedule)):
                break

    def _run_schedule(self, schedule: Schedule | None) -> bool:
        """Runs the model, samples, and processes the outputs. Returns False if that failed and the core restarted."""
        runner, sampler, sampled, failures = self.runner, self.sampler, None, None
        try:
            self._apply_batch_update()
            if (
                schedule
                and self.captures_sampling
                and isinstance(runner, ModelRunner)
                and runner.can_capture_sampling(schedule)
                and (graph_sampler := sampler.graph_sampler(schedule))
            ):
                token_ids = runner.execute_and_sample(schedule, sampler.last_token_ids, graph_sampler)
                sampled = sampler.download(graph_sampler.slots, token_ids)
            elif schedule:
                sampler.start_masks(schedule.slots)
                if output := runner.execute(schedule, sampler.last_token_ids):
                    self.on_phase_end("model")
                    runner.run_controls(output)
                    groups = sampler.process_logits(output)
                    runner.rescore(groups)
                    self.on_phase_end("controls")
                    sampled = sampler.sample(groups)
                    self.on_phase_end("draw")
            if sampled and np.count_nonzero(self.batch.has_probes[sampled.slots]):
                sampled.readings = runner.download_readings()
        except Exception as error:
            longest_query = int(schedule.query_lens.max()) if schedule else 0
            failures = self._recovery.handle_step_error(error, self.batch, longest_query)
        if failures is not None:  # outside the handler, whose traceback holds the pass's memory
            self._restart()
            self._fail(failures)
            return False
        if schedule:
            self.scheduler.update_after_step(schedule)
        if schedule and sampled and schedule.spec_token_ids:
            sampled.blocks_next_step = True
        self._collect(sampled)
        return True

    def prepare(self, request: Request, limits: ServingLimits | None = None) -> PreparedRequest:
        """Tokenises and validates a request, and computes its biases. It does not wait for a running step."""
        handle, scheduler = next(self._handles), self.scheduler
        prepared = self._preprocessor.prepare(request, handle, limits or ServingLimits(), scheduler.max_tokens_that_fit)
        scheduler.check_fits(prepared)
        return prepared

    def read_hidden_states(self, request: PreparedRequest, layers: Any, pool: Any) -> PromptStates:
        """Makes a prepared `hidden_states_request` gather the prompt's states, and returns what gets them."""
        return self._preprocessor.read_hidden_states(request, layers, pool)

    def add_request(self, request: PreparedRequest, outbox: list[Chunk], streams: bool) -> None:
        """Queues a request. `outbox` gets its chunks: one for each token if it `streams`, else one for each output."""
        request.outbox, request.streams, request.num_unfinished = outbox, streams, request.params.n
        self._lock.queued_calls.append(partial(self._add_request, request))

    def cancel(self, handle: int) -> None:
        """Frees the request's resources, and delivers its last chunks. A running step does so as it ends.

        It never waits, since it may be called from a finaliser on a thread that the step is waiting for.
        """
        self._lock.queued_calls.append(partial(self._cancel, handle))
        self._run_locked(lambda: None, wait=False)

    def cancel_all(self, outbox: list[Chunk] | None = None) -> None:
        """Cancels the requests that deliver to this outbox, or every request."""
        self._lock.queued_calls.append(partial(self._cancel_all, outbox))  # whoever next holds the lock runs the queue
        self._run_locked(lambda: None, wait=outbox is None)  # runs it now; for one outbox, only if the lock is free

    def reset_prefix_cache(self) -> None:
        self._run_locked(lambda: self.scheduler.reset_prefix_cache())

    def reset_counters(self) -> None:
        self._run_locked(lambda: vars(self._counters).update(vars(Counters())))

    def restart(self) -> None:
        """Drops the cache, the graphs and the controls' executors. Unfinished requests resume."""
        self._run_locked(self._restart)

    @property
    def has_work(self) -> bool:
        return bool(self._lock.queued_calls or self._requests or self._resampler.requests)  # calls add or cancel some

    @property
    def queue_is_short(self) -> bool:
        """Whether a step could admit more sequences than are waiting, for a slot or for a judge."""
        num_waiting = len(self.scheduler.waiting) + len(self._lock.queued_calls) + len(self._resampler.jobs)
        return num_waiting < self.config.max_batch

    def stats(self) -> Stats:
        """Returns the queue and cache statistics, read under the lock unless this thread is already inside a step."""
        found: list[Stats] = []
        return found[0] if self._run_locked(lambda: found.append(self._stats())) else self._stats()

    def _stats(self) -> Stats:
        return Stats(
            waiting=len(self.scheduler.waiting),
            running=len(self.batch.sequences),
            cache_bytes_used=self.scheduler.bytes_used,
            cache_bytes_total=self.scheduler.bytes_total,
            bias_rows=len(self.sampler.biases.table.ref_counts),
            **vars(self._counters),
        )

    def _run_locked(self, work: Callable[[], object], wait: bool = True) -> bool:
        """Runs `work` under the engine lock, after a restart if earlier work raised. Returns whether it ran."""
        with deferring_sigint(), torch.inference_mode():
            return self._lock.run(work, self._restart, wait)

    def _add_request(self, request: PreparedRequest) -> None:
        request = self._resampler.add(request)
        request.sequences = [new_sequence(request, index) for index in range(request.num_sequences)]
        self._requests[request.handle] = request
        self.scheduler.add(request.sequences)

    def _apply_batch_update(self) -> None:
        """Tells the runner and the sampler which slots have been removed, forked or added."""
        if (update := self.batch.update).removed or update.children or update.added:
            self.batch.update = BatchUpdate()
            for part in (self.runner, self.sampler):
                if update.removed:
                    part.remove(update.removed)
                if update.children:
                    part.fork(update.parents, update.children)
                if update.added:
                    part.add(update.added)

    def _collect(self, sampled: AsyncOutput | None) -> None:
        """Processes the previous step's tokens while the device runs this one, and this step's if they cannot wait."""
        previous, self._pending = self._pending, None
        if previous:
            self._process_output(previous.result())
        if sampled:
            self.batch.append_pending(sampled.slots)
            if self.async_scheduling and not sampled.blocks_next_step:
                self._pending = sampled
            else:
                self._process_output(sampled.result())
        if self.quota.step_started is not None:  # this step ran throttled sequences, so its time is charged
            self.quota.end_step()

    def _process_output(self, output: SamplerOutput) -> None:
        """Delivers a step's tokens, removes the sequences that finish or fail, and forks those that branch."""
        finished, in_new_phase, branches = self.output_processor.process(output)
        for sequence in in_new_phase:
            self.scheduler.requeue(sequence)
        for sequence in finished:
            self.scheduler.remove(sequence)
            self._recovery.count_finished()
            if not sequence.request.num_unfinished:
                self._forget(sequence.request)
        if branches:
            slots = np.concatenate([self.scheduler.branch(x, [slot for slot, _ in y]) for x, y in branches.items()])
            token_ids = np.array([token_id for moves in branches.values() for _, token_id in moves])
            self.batch.append_pending(slots)
            self.batch.set_pending(slots, token_ids)
            self._apply_batch_update()
            self.sampler.force_tokens(slots, token_ids, output.failures)
        if output.failures:
            self._fail(output.failures)
        if finished or in_new_phase or output.failures:
            self._apply_batch_update()

    def _fail(self, failures: Failures) -> None:
        """Ends each request with its error. One that a shared KV block may have broken is queued again instead."""
        for request, error in failures.items():
            if request.handle not in self._requests:  # the previous step's output has finished it
                continue
            blames_model = error.code != "control_failed"
            for sequence in request.sequences:
                self.scheduler.remove(sequence, corrupt=blames_model)
            if blames_model and request.prefix_cache_salt and any(x.shares_blocks for x in request.sequences):
                # A NaN in another request's prompt may have corrupted a shared block, so it is retried without sharing.
                request.prefix_cache_salt, request.first_tokens = None, None
                for sequence in request.sequences:
                    sequence.hypotheses = None
                self.scheduler.add([sequence for sequence in request.sequences if sequence.is_unfinished])
            else:
                self.output_processor.fail(request, error)
                self._forget(request)

    def _cancel(self, handle: int) -> None:
        for child in self._resampler.cancel(handle):
            self._cancel(child)
        if request := self._requests.get(handle):
            for sequence in request.sequences:
                self.scheduler.remove(sequence)
            self.output_processor.cancel(request)
            self._forget(request)
            self._apply_batch_update()

    def _cancel_all(self, outbox: list[Chunk] | None) -> None:
        for handle, request in [*self._resampler.requests.items(), *self._requests.items()]:
            if outbox is None or request.outbox is outbox:
                self._cancel(handle)

    def _forget(self, request: PreparedRequest) -> None:
        """Drops a finished request, and breaks its cycle with its sequences so that they are freed at once."""
        self._requests.pop(request.handle, None)
        request.sequences = []

    def _restart(self) -> None:
        """Saves the running sequences' tokens and rebuilds all other state, from which they then resume."""
        for sequence in self.scheduler.running:
            self.scheduler.save_output(sequence)
        self._requests = {handle: request for handle, request in self._requests.items() if request.num_unfinished}
        self._build_parts()

    def _build_parts(self) -> None:
        """Builds a new batch, scheduler, sampler and output processor, and queues every unfinished sequence."""
        self.batch, self._pending = InputBatch(self._num_slots), None
        # With Triton, what the runner and the sampler upload of new sequences waits for the runner's next pass.
        writes = StagedWrites(is_deferred=isinstance(self.runner, ModelRunner) and self.config.backend == "triton")
        self.runner.reset(self.batch, writes)
        shared = self.batch, self._counters, self._recovery
        if isinstance(self.runner, ModelRunner):
            model_facts = self.runner.kv_cache, self.runner.model.short_rope_len, self.runner.step_costs
            self.scheduler = PagedScheduler(*shared, self.quota, *model_facts)
        else:
            self.scheduler = StaticScheduler(*shared, self.runner.cache_limits)
        self.sampler = Sampler(self.batch, self.vocabulary, self.generation, self.config, writes)
        self.output_processor = OutputProcessor(self.batch, self._counters)
        self.scheduler.add([x for request in self._requests.values() for x in request.sequences if x.is_unfinished])
