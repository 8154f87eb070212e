"""What to run after a pass has raised: a smaller batch, or its requests apart, until one fails alone."""

import logging

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.models.graphs import is_out_of_memory
from tiltlm_engine.requests.batch import Failures
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots

CALM_BATCHES = 8  # so many batches' worth of samples must finish before the batch grows again
FEWEST_PREFILL_TOKENS = 16

Suspects = dict[Sample, int]  # each with the length at which it was when the pass raised


class Recovery:
    def __init__(self, rows: int, prefill_tokens: int) -> None:
        self.rows, self.prefill_tokens = self._most = rows, prefill_tokens  # that a step may have
        self._calm = 0
        self._groups: list[Suspects] = []  # the last runs now, with no other sample beside it

    @property
    def isolated(self) -> Suspects | None:
        return self._groups[-1] if self._groups else None

    def blame(self, error: Exception, slots: Slots, most_prefilled: int) -> Failures:
        """The request that fails for this error, if it is sure by now. Every other sample is to run again."""
        samples = sorted(set(slots.samples.values()), key=lambda sample: sample.age)
        requests = list(dict.fromkeys(sample.prepared for sample in samples))
        if is_out_of_memory(error):
            self._calm = 0
            if len(samples) > 1 or FEWEST_PREFILL_TOKENS < most_prefilled <= self.prefill_tokens:
                self._shrink(len(slots.samples) if len(samples) > 1 else 2 * self.rows, most_prefilled)
                return {}
            self.rows, self.prefill_tokens = self._most  # the batch was not to blame
            return {requests[0]: RequestError(None, f"memory ran out on this request: {error!r}", "out_of_memory")}
        if self._groups and len(requests) == 1:
            return {requests[0]: RequestError(None, f"the model failed on this request: {error!r}", "model_failed")}
        del self._groups[-1:]
        for half in (requests[len(requests) // 2 :], requests[: len(requests) // 2]):
            own = {sample: _reached(slots, sample) for sample in samples if sample.prepared in half}
            self._groups += [own] if own else []
        return {}

    def is_cleared(self, slots: Slots) -> bool:
        """Whether the isolated samples have got past the fault, and must make way for the next suspects."""
        cleared = False
        while self._groups and all(
            not sample.is_open or (sample.slots and _reached(slots, sample) > length)
            for sample, length in self._groups[-1].items()
        ):
            self._groups.pop()
            cleared = True
        return cleared and bool(self._groups)

    def note_ended(self, samples: int) -> None:
        self._calm += samples
        if self._calm >= CALM_BATCHES * self._most[0]:
            self.rows = min(2 * self.rows, self._most[0])
            self.prefill_tokens = min(2 * self.prefill_tokens, self._most[1])
            self._calm = 0

    def _shrink(self, rows: int, most_prefilled: int) -> None:
        if most_prefilled > 1:
            self.prefill_tokens = max(self.prefill_tokens // 2, FEWEST_PREFILL_TOKENS)
        if rows // 2 < self.rows:
            self.rows = rows // 2
            logging.getLogger("tiltlm").warning("memory ran out; going on with %d rows at a time", self.rows)


def _reached(slots: Slots, sample: Sample) -> int:
    return int(max(slots.length[sample.slots[0]], slots.known[sample.slots[0]]))
