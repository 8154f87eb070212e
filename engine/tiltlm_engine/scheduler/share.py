"""Keeps PPLM's rows, whose steps are dozens of times as slow, from starving the others."""

import time
from collections.abc import Callable, Sequence

from tiltlm_engine.controls.pplm.control import WITH_HEAD, PplmPlan
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.sample import Row


class PplmBudget:
    """PPLM gets `share` of the batch's seats and of the cache, and of the time while other rows are running."""

    def __init__(self, share: float, seats: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._share, self._seats, self._clock = share, seats, clock
        self._owed = 0.0  # seconds that the other rows have to themselves
        self._started = 0.0

    def allows(self, jobs: Sequence[Job], cache_share: float) -> bool:
        """Whether a row of each of these jobs may run together. A lone one always may."""
        iterations = (job.plan.control.iterations for job in jobs if isinstance(job.plan, PplmPlan))
        seats = sum(max(1, count / WITH_HEAD["iterations"]) for count in iterations)
        return self._share == 1 or len(jobs) == 1 or max(seats / self._seats, cache_share) <= self._share

    def begin_step(self, running: list[Row]) -> list[Row]:
        """The rows that take part in it."""
        self._started = self._clock()
        others = [row for row in running if not row.job.is_pplm] if self._owed > 0 else []
        return others if any(not row.evicted for row in others) else running

    def end_step(self, rows: list[Row]) -> None:
        seconds = self._clock() - self._started
        if any(row.job.is_pplm for row in rows):
            self._owed = seconds * (1 - self._share) / self._share
        else:
            self._owed -= seconds
