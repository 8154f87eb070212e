"""Keeps rationed rows, whose steps are dozens of times as slow, from starving the others."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from tiltlm_engine.requests.slots import Slots


class Share:
    """They get `fraction` of the batch's rows and of the cache, and of the time while other rows are running."""

    def __init__(self, rows: int) -> None:
        self.fraction, self._rows = 1.0, rows
        self.clock: Callable[[], float] = time.perf_counter
        self._owed = 0.0  # seconds that the other rows have to themselves
        self._started, self._rationed_run = 0.0, False

    def allows(self, weights: Sequence[float], of_the_cache: float) -> bool:
        """Whether rationed rows of these weights may run together. A lone one always may."""
        return self.fraction == 1 or len(weights) == 1 or max(sum(weights) / self._rows, of_the_cache) <= self.fraction

    def begin_step(self, slots: Slots) -> np.ndarray:
        """The slots that take part in it."""
        going = slots.going
        if self.fraction == 1:
            return going
        others = slots.rationed[going] == 0
        rows = going[others] if self._owed > 0 and others.any() else going
        self._started, self._rationed_run = self.clock(), len(rows) > int(others.sum())
        return rows

    def end_step(self) -> None:
        seconds = self.clock() - self._started
        self._owed = seconds * (1 - self.fraction) / self.fraction if self._rationed_run else self._owed - seconds
