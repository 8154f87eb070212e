"""Scheduling for a model whose cache is one padded block: a batch of like lengths starts together."""

from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.scheduler.base import Context, Schedule, Scheduler

FREE_PADDING = 32  # tokens; past this, prompts share a batch only within a factor of two
FIRST_STEPS = 64  # that a batch has room for when it starts
OPEN_ENDED_TOKENS = 2048  # no row joins a running batch, so more would keep the queue waiting too long


class WholeBatchScheduler(Scheduler):
    """A batch that outgrows the memory is preempted whole, and its oldest samples start again with more room each."""

    def __init__(self, context: Context, memory: int, token_bytes: int, positions: int, padded: int) -> None:
        """Prompts of unlike lengths share a batch only if no row can grow longer than `padded`."""
        super().__init__(context)
        self.bytes_total, self._token_bytes, self._positions, self._padded = memory, token_bytes, positions, padded
        self._height = self._width = 0  # of the block. A row that has ended keeps its place

    @property
    def bytes_used(self) -> int:
        return self._height * self._width * self._token_bytes if self.running else 0

    def bytes_needed(self, prepared: PreparedRequest) -> int:
        return (len(prepared.source_ids) + prepared.most_cached) * prepared.request.num_beams * self._token_bytes

    def most_tokens(self, prepared: PreparedRequest) -> int:
        room = self.bytes_total // (self._token_bytes * prepared.request.num_beams)
        return min(room - len(prepared.given_ids), OPEN_ENDED_TOKENS)

    def schedule(self) -> Schedule | None:
        slots = self.slots
        self._width += 1
        if self.bytes_used > self.bytes_total:
            for sample in list(self.running):
                sample.room = max(
                    sample.room, int(slots.length[sample.slots[0]] - slots.prompt_length[sample.slots[0]])
                )
                self.preempt(sample)
        joined = [] if self.running else self._admit()
        rows = slots.live[slots.group[slots.live].argsort(kind="stable")]
        starts, decoding = slots.cached[rows], 0 if joined else len(rows)
        return Schedule(rows, starts, slots.length[rows] - starts, decoding, joined) if len(rows) else None

    def ran(self, schedule: Schedule) -> None:
        super().ran(schedule)
        self.counts.prompt_tokens += sum(len(self.slots.samples[slot].prepared.given_ids) for slot in schedule.joined)

    def _admit(self) -> list[int]:
        shortest, longest, steps, first_steps, joined = self._positions, 0, 0, 0, list[int]()
        for sample in self._candidates()[: 4 * self._context.recovery.rows]:
            prepared, request = sample.prepared, sample.prepared.request
            low, high = min(shortest, len(prepared.given_ids)), max(longest, len(prepared.given_ids))
            most = max(steps, request.max_tokens)
            first = max(first_steps, min(request.max_tokens, max(FIRST_STEPS, 2 * sample.room)))
            alike = high <= max(2 * low, low + FREE_PADDING) if high + most <= self._padded else high == low
            fits = (self._rows + request.num_beams) * (high + first - 1) * self._token_bytes <= self.bytes_total
            reaches = bool(prepared.source_ids) or high + most <= self._positions
            if not joined or (alike and fits and reaches and self._has_rows_for(sample)):
                shortest, longest, steps, first_steps = low, high, most, first
                joined.append(self._start(sample, replay=True))
        self._height, self._width = self._rows, longest
        self._dequeue(joined)
        return joined
