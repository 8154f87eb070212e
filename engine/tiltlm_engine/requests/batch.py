"""What a runner hands to the sampler, and what the sampler hands back."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.executor import Executor, Rows
from tiltlm_engine.models.output_head import Logits
from tiltlm_engine.requests.prepared import PreparedRequest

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
