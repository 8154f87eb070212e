"""What a runner hands to the sampler, what the sampler hands back, and how those tokens are taken in."""

import itertools
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.executor import Executor, Rows
from tiltlm_engine.models.output_head import Logits
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots

Failures = dict[PreparedRequest, RequestError]


@dataclass(frozen=True)
class Steered:
    """The rows of one model control."""

    executor: Executor
    rows: Rows
    states: Tensor  # [R, H]: of their newest tokens


@dataclass(frozen=True)
class Batch:
    """The rows that are due a token, in the order of their groups."""

    slots: np.ndarray
    at: Tensor  # the slots, on the device
    logits: Logits
    steered: dict[int, Steered] = field(default_factory=dict)  # by group


@dataclass(frozen=True)
class Sampled:
    slots: np.ndarray
    tokens: np.ndarray  # -1 where nothing could be drawn
    reports: dict[int, Drawn]  # by slot, for the rows that ask
    options: dict[int, list[Drawn]]  # by slot, for beams, which draw nothing: the tokens to take, best first
    failures: Failures


@dataclass(frozen=True)
class Drawing:
    """A draw that has been launched, and whose tokens may still be on the device."""

    slots: np.ndarray
    read: Callable[[], Sampled]  # waits for them. It leaves out the slots that no longer expect a token
    urgent: bool  # the host needs them before the next step


@dataclass(frozen=True)
class Ending:
    """A step's draw in a form that a graph can hold together with the pass."""

    kind: Hashable  # equal wherever `draw` would launch the same work on the same tensors
    uniforms: np.ndarray  # [R, 2] float32
    draw: Callable[[Logits, Tensor, Tensor], Tensor]  # from the logits, the slots and the uniforms to the tokens


def runs(groups: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Each group and its stretch, in a sorted array."""
    if len(groups):
        cuts = [] if groups[0] == groups[-1] else (np.flatnonzero(np.diff(groups)) + 1).tolist()
        for start, end in itertools.pairwise([0, *cuts, len(groups)]):
            yield int(groups[start]), slice(start, end)


def emit(slots: Slots, sampled: Sampled) -> tuple[int, list[Sample]]:
    """The number of new tokens, and the samples that they have ended. A row with no token joins the failures.

    Only a row that ends, or whose text somebody waits for, costs the host a call.
    """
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
