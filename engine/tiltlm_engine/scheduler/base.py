"""The queue and the running samples, whatever kind of cache holds them."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.scheduler.recovery import Recovery
from tiltlm_engine.scheduler.share import Share

_age = attrgetter("age")


@dataclass
class Counts:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


@dataclass(frozen=True)
class Context:
    """What a scheduler works with. All but the slots outlive it."""

    slots: Slots
    counts: Counts
    recovery: Recovery
    share: Share
    on_release: Callable[[Sample], None]  # told before a sample gives up its slots


@dataclass
class PageChanges:
    """What a runner must do to the cache before a step."""

    new: list[int] = field(default_factory=list)  # pages to clear
    copies: list[tuple[int, int]] = field(default_factory=list)  # of pages, to make after that
    followers: list[tuple[int, int]] = field(default_factory=list)  # slots: the second takes up the first's prompt
    slots: list[int] = field(default_factory=list)  # that have other pages than before


@dataclass(frozen=True)
class Schedule:
    """One step. Decoding rows come first, in the order of their groups; then prefills of one token; then the rest."""

    slots: np.ndarray
    starts: np.ndarray  # the first position to run
    counts: np.ndarray  # of tokens to run
    decoding: int
    joined: list[int]  # slots that have a new sample, whether it runs in this step or not
    changes: PageChanges = field(default_factory=PageChanges)
    second: list[tuple[int, int, int]] = field(default_factory=list)  # prefills of second contexts: slot, start, count

    @property
    def has_prefill(self) -> bool:
        return self.decoding < len(self.slots) or bool(self.second)

    @property
    def longest(self) -> int:
        return max([*self.counts.tolist(), *(count for *_, count in self.second)])


class Scheduler(ABC):
    """The oldest sample is admitted first and preempted last, so none starves."""

    bytes_total: int

    def __init__(self, context: Context) -> None:
        self.slots, self.counts, self._context = context.slots, context.counts, context
        self.waiting: list[Sample] = []  # oldest first
        self.running: dict[Sample, None] = {}
        self._rows = 0  # that the running samples may come to have

    @property
    @abstractmethod
    def bytes_used(self) -> int: ...

    @abstractmethod
    def bytes_needed(self, prepared: PreparedRequest) -> int:
        """To run to its end, one sample at a time. Any thread may ask this, and the next."""

    @abstractmethod
    def most_tokens(self, prepared: PreparedRequest) -> int:
        """The `max_tokens` to give a request that has none of its own."""

    @abstractmethod
    def schedule(self) -> Schedule | None: ...

    def clear_cache(self) -> None:  # noqa: B027
        """Forget the cached prefixes, if it keeps any."""

    def check(self, prepared: PreparedRequest) -> None:
        if (needed := self.bytes_needed(prepared)) > self.bytes_total:
            message = f"the prompt, max_tokens and controls need {needed:,} bytes of cache, "
            raise RequestError("max_tokens", f"{message}but cache_memory gives {self.bytes_total:,}", "too_long")

    def add(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            sample.slots = []
            bisect.insort(self.waiting, sample, key=_age)

    def ran(self, schedule: Schedule) -> None:
        slots, rows, ends = self.slots, schedule.slots, schedule.starts + schedule.counts
        slots.cached[rows], slots.parent[rows] = ends, -1
        if schedule.decoding < len(rows):
            slots.prefilling[rows] = ends < slots.length[rows]

    def remove(self, sample: Sample, spoiled: bool = False) -> None:
        """Wherever it is. Nobody else is to read the pages of a `spoiled` sample."""
        if sample in self.running:
            self.save(sample)
            self._context.on_release(sample)
            for slot in sample.slots:
                self._release(slot, spoiled)
            del self.running[sample]
            sample.slots, self._rows = [], self._rows - sample.prepared.request.num_beams
        elif self.waiting[(place := bisect.bisect_left(self.waiting, sample.age, key=_age)) : place + 1] == [sample]:
            del self.waiting[place]

    def preempt(self, sample: Sample) -> None:
        self.remove(sample)
        self.add([sample])
        self.counts.preemptions += 1

    def save(self, sample: Sample) -> None:
        """Give a running sample what it needs to resume. A search starts again."""
        sample.resumed, slot = True, sample.slots[0]
        self.slots.drop_unread(slot)
        if sample.is_open and not sample.prepared.is_search and self.slots.length[slot] > self.slots.known[slot]:
            sample.output = self.slots.output(slot)

    def branch(self, sample: Sample, parents: Sequence[int]) -> list[int]:
        """A search's next slots, one for each of these. A beam's first child takes over its slot."""
        for slot in set(sample.slots).difference(parents):
            self._release(slot, False)
        sample.slots = [self._fork(slot) if slot in parents[:place] else slot for place, slot in enumerate(parents)]
        return sample.slots

    def _candidates(self) -> list[Sample]:
        """Those that may be admitted, oldest first."""
        isolated = self._context.recovery.isolated
        return self.waiting if isolated is None else [x for x in isolated if x.is_open and not x.slots]

    def _has_rows_for(self, sample: Sample) -> bool:
        return not self.running or self._rows + sample.prepared.request.num_beams <= self._context.recovery.rows

    def _start(self, sample: Sample, replay: bool) -> int:
        """It stays in the queue until `_dequeue`."""
        sample.slots = [self.slots.add(sample, replay)]
        self.running[sample], self._rows = None, self._rows + sample.prepared.request.num_beams
        return sample.slots[0]

    def _dequeue(self, joined: list[int]) -> None:
        if joined:
            end = bisect.bisect(self.waiting, self.slots.samples[joined[-1]].age, key=_age)
            self.waiting[:end] = [sample for sample in self.waiting[:end] if not sample.slots]

    def _fork(self, parent: int) -> int:
        return self.slots.fork(parent)

    def _release(self, slot: int, spoiled: bool) -> None:
        self.slots.free(slot)
