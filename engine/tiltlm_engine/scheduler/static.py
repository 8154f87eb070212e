"""Static batching, for a model whose cache is one padded tensor: a batch of similar lengths runs to its end."""

from typing import NamedTuple

from tiltlm_engine.outputs import Counters
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.scheduler.recovery import Recovery
from tiltlm_engine.scheduler.scheduler import Schedule, Scheduler

FREE_PADDING = 32  # tokens; with more, prompts share a batch only within a factor of two
INITIAL_STEPS = 64  # that a batch has room for when it starts
OPEN_ENDED_TOKENS = 2048  # nothing joins a running batch, so a longer output would hold up the queue


class CacheLimits(NamedTuple):
    memory: int
    token_bytes: int
    positions: int
    max_padded_len: int  # beyond this length, padding could change a sequence's output


class StaticScheduler(Scheduler):
    def __init__(self, batch: InputBatch, counters: Counters, recovery: Recovery, limits: CacheLimits) -> None:
        super().__init__(batch, counters, recovery)
        self.bytes_total, self._limits = limits.memory, limits
        self._padded_rows = self._padded_len = 0  # the cache's shape; a finished sequence keeps its row

    @property
    def bytes_used(self) -> int:
        return self._padded_rows * self._padded_len * self._limits.token_bytes if self.running else 0

    def bytes_needed(self, request: PreparedRequest, max_tokens: int) -> int:
        num_tokens = len(request.encoder_ids) + len(request.prompt_ids) + max_tokens - 1
        return num_tokens * request.params.num_beams * self._limits.token_bytes

    def max_tokens_that_fit(self, request: PreparedRequest, limit: int) -> int:
        return super().max_tokens_that_fit(request, min(limit, OPEN_ENDED_TOKENS))  # a long output blocks the queue

    def schedule(self) -> Schedule | None:
        batch, self._padded_len = self.batch, self._padded_len + 1
        if self.bytes_used > self.bytes_total:  # the whole batch restarts, with room reserved for longer outputs
            for sequence in list(self.running):
                generated = int(batch.num_output_tokens(sequence.slots[0]))
                sequence.size_at_preemption = max(sequence.size_at_preemption, generated)
                self._preempt(sequence)
        if not (is_decode := bool(self.running)):
            self._admit()
        slots = batch.slots[batch.sampling_group[batch.slots].argsort(kind="stable")]
        starts = batch.num_computed_tokens[slots]
        return Schedule(slots, starts, batch.num_tokens[slots] - starts, len(slots) * is_decode) if len(slots) else None

    def update_after_step(self, schedule: Schedule) -> None:
        super().update_after_step(schedule)
        if not schedule.num_decodes:
            self._counters.prompt_tokens += sum(len(sequence.request.input_ids) for sequence in self.running)

    def _admit(self) -> None:
        """Starts a batch with the oldest sequence, and with later ones whose prompts are of similar length."""
        limits, max_rows = self._limits, self._recovery.max_rows
        shortest, longest, max_tokens, reserved_steps = limits.positions, 0, 0, 0
        for sequence in self._admissible()[: 4 * max_rows]:
            params, length = sequence.request.params, len(sequence.request.input_ids) + sequence.phase.start
            remaining = params.max_tokens - sequence.phase.start
            low, high, steps = min(shortest, length), max(longest, length), max(max_tokens, remaining)
            wanted = max(INITIAL_STEPS, 2 * sequence.size_at_preemption)  # twice the tokens it had written, if any
            reserved = max(reserved_steps, min(remaining, wanted))  # output tokens a row to keep memory for
            similar = high <= max(2 * low, low + FREE_PADDING) if high + steps <= limits.max_padded_len else high == low
            num_rows = self._num_rows + params.num_beams
            fits = num_rows <= max_rows and num_rows * (high + reserved - 1) * limits.token_bytes <= limits.memory
            has_positions = bool(sequence.request.encoder_ids) or high + steps <= limits.positions
            if not self.running or (similar and fits and has_positions):
                shortest, longest, max_tokens, reserved_steps = low, high, steps, reserved
                self._start(sequence, redo_output=True)  # a preempted one decodes its earlier tokens again
        self._padded_rows, self._padded_len = self._num_rows, longest
        self._dequeue_started()
