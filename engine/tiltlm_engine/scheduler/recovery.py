"""How many rows a batch may hold, once memory has run out."""

import logging

import torch

from tiltlm_engine.base.errors import RequestError

CALM_BATCHES = 8  # so many batches' worth of requests must finish before it grows again


class OutOfMemory(RequestError):
    rows = 1  # that were running
    alone = True  # they were one sample's


def step_failure(error: Exception, rows: int, samples: int) -> RequestError:
    """What the requests of a step are told when it raises. torch's CPU allocator has no exception of its own."""
    said = any(words in str(error) for words in ("out of memory", "allocate memory"))
    if not (said or isinstance(error, MemoryError | torch.OutOfMemoryError)):
        return RequestError(None, f"the model failed on this request's batch: {error!r}", "model_failed")
    failure = OutOfMemory(None, f"memory ran out on this request's batch: {error!r}", "out_of_memory")
    failure.rows, failure.alone = rows, samples == 1
    return failure


class Seats:
    def __init__(self, most: int) -> None:
        self.now = self._most = most
        self._calm = 0

    def should_retry(self, error: RequestError | None) -> bool:
        """Told how each request ended, by a caller that can run it again."""
        if not isinstance(error, OutOfMemory):
            self._calm += 1
            if self._calm >= CALM_BATCHES * self._most:
                self.now, self._calm = min(2 * self.now, self._most), 0
            return False
        self._calm = 0
        if error.alone:  # then the batch was not to blame
            self.now = self._most
        elif error.rows // 2 < self.now:
            self.now = error.rows // 2
            logging.getLogger("tiltlm").warning("memory ran out; going on with %d rows at a time", self.now)
        return not error.alone
