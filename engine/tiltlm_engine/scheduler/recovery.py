"""Recovery from a step that raised: a smaller batch after running out of memory, or else bisection of its requests."""

import logging

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.models.graphs import is_out_of_memory
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.sequence import Sequence
from tiltlm_engine.requests.step_outputs import Failures

CALM_BATCHES = 8  # this many batches' worth of sequences must finish before the limits grow again
MIN_PREFILL_TOKENS = 16


class Recovery:
    def __init__(self, max_rows: int, prefill_tokens: int) -> None:
        self.max_rows, self.prefill_tokens = max_rows, prefill_tokens  # a step's current limits
        self._max_batch, self.max_prefill_tokens = max_rows, prefill_tokens  # the configured ones
        self._num_finished = 0
        # Halves of a failed batch, each sequence with its length at the failure. The last group runs on its own.
        self.retry_groups: list[dict[Sequence, int]] = []

    def handle_step_error(self, error: Exception, batch: InputBatch, longest_query: int) -> Failures:
        """Returns the request that fails with this error, once that is certain. All other sequences run again."""
        logging.getLogger("tiltlm").debug("a step failed", exc_info=error)
        sequences = sorted(set(batch.sequences.values()), key=lambda sequence: sequence.priority)
        requests = list(dict.fromkeys(sequence.request for sequence in sequences))
        if is_out_of_memory(error):
            self._num_finished = 0
            if len(sequences) > 1 or MIN_PREFILL_TOKENS < longest_query <= self.prefill_tokens:
                self._shrink(len(batch.sequences) // 2 if len(sequences) > 1 else self.max_rows, longest_query > 1)
                return {}
            self.max_rows, self.prefill_tokens = self._max_batch, self.max_prefill_tokens  # size was not the cause
            return {requests[0]: RequestError(None, f"memory ran out on this request: {error!r}", "out_of_memory")}
        if self.retry_groups and len(requests) == 1:
            return {requests[0]: RequestError(None, f"the model failed on this request: {error!r}", "model_failed")}
        del self.retry_groups[-1:]
        for half in (requests[len(requests) // 2 :], requests[: len(requests) // 2]):
            group = {sequence: _longest_len(batch, sequence) for sequence in sequences if sequence.request in half}
            self.retry_groups += [group] if group else []
        return {}

    def advance_bisection(self, batch: InputBatch) -> bool:
        """Pops the retry groups that have got past the failing step. Returns whether the next group must now run."""
        depth = len(self.retry_groups)
        while self.retry_groups and all(
            not sequence.is_unfinished or (sequence.slots and _longest_len(batch, sequence) > length)
            for sequence, length in self.retry_groups[-1].items()
        ):
            self.retry_groups.pop()
        return 0 < len(self.retry_groups) < depth

    def count_finished(self) -> None:
        """Doubles the limits, up to the configured ones, once enough sequences have finished without a fault."""
        self._num_finished += 1
        if self._num_finished >= CALM_BATCHES * self._max_batch:
            self.max_rows = min(2 * self.max_rows, self._max_batch)
            self.prefill_tokens, self._num_finished = min(2 * self.prefill_tokens, self.max_prefill_tokens), 0

    def _shrink(self, max_rows: int, had_prefill: bool) -> None:
        if had_prefill:
            self.prefill_tokens = max(self.prefill_tokens // 2, MIN_PREFILL_TOKENS)
        if max_rows < self.max_rows:
            self.max_rows = max_rows
            logging.getLogger("tiltlm").warning("memory ran out; going on with %d rows at a time", max_rows)


def _longest_len(batch: InputBatch, sequence: Sequence) -> int:
    """The most tokens that the sequence has had. Its current length is less while it redoes a preempted output."""
    return int(max(batch.num_tokens[sequence.slots[0]], batch.len_at_admission[sequence.slots[0]]))
