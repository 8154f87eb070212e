"""The fair-share quota, which keeps throttled sequences, such as PPLM's with their slow steps, from starving others."""

import time
from collections.abc import Callable

from tiltlm_engine.requests.input_batch import InputBatch


class FairShareQuota:
    """Throttled sequences get `fraction` of the batch's rows, of the cache, and of the time while others run."""

    def __init__(self, max_rows: int) -> None:
        self.fraction, self._max_rows, self._paused_until = 1.0, max_rows, 0.0  # fraction: their share; 1 is all
        self.clock: Callable[[], float] = time.perf_counter
        self.step_started: float | None = None  # set while a step with throttled sequences runs

    def allows(self, weights: list[float], cache_share: float) -> bool:
        """Whether throttled sequences fit their share of the cache and of the rows, each counting as its weight."""
        share = max(sum(weights) / self._max_rows, cache_share)
        return self.fraction == 1 or len(weights) == 1 or share <= self.fraction  # a lone one always may run

    def is_paused(self, batch: InputBatch) -> bool:
        """Whether throttled sequences sit out this step, so that the others get their share of the time."""
        slots = batch.slots
        others = (batch.is_throttled[slots] == 0) & (batch.num_tokens[slots] < batch.max_len[slots])
        return self.clock() < self._paused_until and bool(others.any())

    def end_step(self) -> None:
        """Pauses throttled sequences for long enough that their last step took only `fraction` of the elapsed time."""
        assert self.step_started is not None
        self._paused_until = self.step_started + (self.clock() - self.step_started) / self.fraction
        self.step_started = None
