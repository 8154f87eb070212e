"""Appends sampled tokens to their sequences, detects stops, and delivers chunks to each request's outbox."""

import time

import numpy as np

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.beam_search import BeamSearch, Branches
from tiltlm_engine.outputs import Counters
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.sequence import Sequence
from tiltlm_engine.requests.step_outputs import SamplerOutput


class OutputProcessor:
    def __init__(self, batch: InputBatch, counters: Counters) -> None:
        self._batch, self._counters, self.beam_search = batch, counters, BeamSearch(batch, counters)

    def process(self, output: SamplerOutput) -> tuple[list[Sequence], list[Sequence], Branches]:
        """Returns the sequences that have finished, that have entered a new phase, and that branch.

        It adds to `output.failures`. It makes a Python call only for a sequence that finishes or needs its text.
        """
        batch, sequences = self._batch, self._batch.sequences
        slots, token_ids, failures = output.slots, output.token_ids, output.failures
        for slot in slots[token_ids < 0].tolist():
            failure = RequestError(None, "no token can be drawn: every score is NaN or -inf", "no_finite_score")
            failures.setdefault(sequences[slot].request, failure)
        if failures:
            healthy = [sequences[slot].request not in failures for slot in slots.tolist()]
            slots, token_ids = slots[healthy], token_ids[healthy]
        batch.set_pending(slots, token_ids)
        lengths = batch.num_tokens[slots]
        if np.count_nonzero((since_admission := lengths - batch.len_at_admission[slots]) < 2):
            slots, token_ids, lengths = (x[since_admission > 0] for x in (slots, token_ids, lengths))  # not redone
            for slot in slots[lengths == batch.num_prompt_tokens[slots] + 1].tolist():
                sequences[slot].request.first_token_at = sequences[slot].request.first_token_at or time.monotonic()

        filtered = []
        if output.readings is not None:
            probed = slots[batch.has_probes[slots] > 0].tolist()
            if filtered := [x for x in probed if sequences[x].add_readings(output.readings[x])]:
                for slot in filtered:
                    sequences[slot].output_ids = batch.output_ids(slot)[:-1]
                slots, token_ids, lengths = (x[~np.isin(slots, filtered)] for x in (slots, token_ids, lengths))
        if output.logprobs:
            for slot in slots[batch.needs_logprobs[slots] > 0].tolist():
                sequences[slot].logprobs.append(output.logprobs[slot])
        needs_text = batch.needs_text[slots] > 0
        pairs = zip(slots[needs_text].tolist(), token_ids[needs_text].tolist(), strict=True)
        finished, in_new_phase = [sequences[slot] for slot in filtered], []
        for slot, token_id in pairs:
            phase = (sequence := sequences[slot]).phase
            if sequence.append(token_id):
                finished.append(sequence)
            elif sequence.phase is not phase:  # it may also have dropped its last tokens
                in_new_phase.append(sequence)
                self._counters.generated_tokens -= int(batch.num_output_tokens(slot)) - len(sequence.output_ids)
        is_stop, is_last = token_ids[:, None] == batch.stop_token_ids[slots], lengths == batch.max_len[slots]
        if np.count_nonzero(is_stop) or np.count_nonzero(is_last):
            for slot in slots[(is_stop.any(1) | is_last) & ~needs_text].tolist():
                sequences[slot].output_ids = batch.output_ids(slot)
                finished.append(sequences[slot])
        self._counters.generated_tokens += len(slots)
        for sequence in finished:
            sequence.finish()
            self._counters.generated_tokens -= sequence.request.scores_only  # max_tokens=0 discards its one token
        return finished, in_new_phase, self.beam_search.advance(output, finished) if output.candidates else {}

    def fail(self, request: PreparedRequest, error: RequestError) -> None:
        request.finish([request.error_chunk(error, sequence.index) for sequence in _undelivered(request)])

    def cancel(self, request: PreparedRequest) -> None:
        request.finish([sequence.last_chunk(cancelled=True) for sequence in _undelivered(request)])


def _undelivered(request: PreparedRequest) -> list[Sequence]:
    """The outputs that have had no last chunk. A beam search has no outputs until it finishes, so they are empty."""
    if request.uses_beams:
        return [Sequence(request, index) for index in range(request.params.n)]
    return [sequence for sequence in request.sequences if not sequence.finished]
