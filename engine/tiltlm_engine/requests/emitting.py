"""Takes a step's tokens in. Only a row that ends, or whose text somebody waits for, costs the host a call."""

import time

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.batch import Sampled
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots


def emit(slots: Slots, sampled: Sampled) -> tuple[int, list[Sample]]:
    """The number of new tokens, and the samples that they have ended. A row with no token joins the failures."""
    rows, tokens, failures, samples = sampled.slots, sampled.tokens, sampled.failures, slots.samples
    for slot in rows[tokens < 0].tolist():
        failure = RequestError(None, "no token can be drawn: every score is NaN or -inf", "no_finite_score")
        failures.setdefault(samples[slot].prepared, failure)
    if failures:
        going = [samples[slot].prepared not in failures for slot in rows.tolist()]
        rows, tokens = rows[going], tokens[going]
    slots.fill_in(rows, tokens)
    lengths = slots.length[rows]
    if not (new := lengths > slots.known[rows]).all():  # the others are replayed
        rows, tokens, lengths = rows[new], tokens[new], lengths[new]

    for slot in rows[lengths == slots.prompt_length[rows] + 1].tolist():
        samples[slot].prepared.first_token_at = samples[slot].prepared.first_token_at or time.monotonic()
    if sampled.reports:
        for slot in rows[slots.reports[rows] > 0].tolist():
            samples[slot].reports.append(sampled.reports[slot])
    watched = slots.watched[rows] > 0
    pairs = zip(rows[watched].tolist(), tokens[watched].tolist(), strict=True)
    ended = [samples[slot] for slot, token in pairs if samples[slot].push(token)]
    at_end = (tokens[:, None] == slots.ends[rows]).any(1)
    for slot in rows[~watched & (at_end | (lengths == slots.limit[rows]))].tolist():
        samples[slot].output = slots.output(slot)
        ended.append(samples[slot])
    for sample in ended:
        sample.finish()
    return len(rows) - sum([not sample.prepared.writes for sample in ended]), ended
