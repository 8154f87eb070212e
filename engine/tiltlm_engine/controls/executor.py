"""The one protocol through which a model control takes part in a step."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.heads.head import Aim
from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.output_head import Logits
from tiltlm_kernels import BiasRows
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.sampling.settings import Sampling, divisor
from tiltlm_kernels.sampling.torch_scores import biased_scores, drop_nan_

Constant = TypeVar("Constant")
_numbers = itertools.count(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """A model control with its assets found: who executes it, and what each of its rows costs and needs."""

    executor: type["Executor"]
    control: Any = None  # its settings, for the executor
    passes: int  # through the model for each token, forward or backward
    weight: float = 0  # if its steps are slow enough to be rationed: the rows of a batch that one counts for
    reserved_pages: int = 0  # the memory that it keeps beside the cache, for each of a row's own pages
    reserved_ahead: int = 0  # tokens for which that memory has room to spare
    lent_pages: int = 0  # that the scheduler lends it, for each of a row's own
    second_prompt: Sequence[int] = ()  # which the scheduler prefills, unsteered and with the output, into lent pages
    replays: bool = False  # its state comes from every earlier step, so a preempted row takes them all again
    reach: int = 0  # positions that it runs past the row's last
    reach_field: str = "horizon"  # the setting that causes those
    uniforms: int = 1  # independent random numbers for each token: 1 or 2
    traces: bool = False  # `annotate` has something to tell
    aim: Aim | None = None  # with a head, the runner keeps the sum of the row's final states
    target: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class RowSpec:
    """What does not change while a sample has its slot."""

    plan: Any  # of the executor's own kind
    prompt_length: int
    max_tokens: int
    pools_from: int  # the first position in a head's mean
    temperature: float


@dataclass(frozen=True)
class Rows:
    """An executor's rows in one step."""

    slots: np.ndarray
    at: Tensor  # the slots, on the device
    lengths: np.ndarray  # tokens, the newest included
    pages: np.ndarray  # [R, width]
    lent: np.ndarray  # [R, another width]: the pages that their plans asked for
    tokens: Tensor  # the newest


@dataclass(frozen=True)
class Outcome:
    ids: Tensor  # [R]
    scores: Callable[[Tensor], Tensor]  # for the rows at these places: the scores whose softmax is reported
    notes: Tensor | None = None  # [R, any] integers, which come to the host with the tokens


@dataclass(frozen=True)
class Draw:
    """What the sampler has ready for some rows' draw."""

    logits: Tensor  # [R, width]
    second: Tensor | None  # the same shape, if the executor gave second logits
    bias: BiasRows
    uniforms: Tensor  # [R, 2]; the second is there only if the row's plan asks for it
    sampling: Sampling
    backend: str | None

    def plain(self) -> Outcome:
        """The fused draw. Its arguments were checked with their requests, so it goes straight to the back end."""
        backend = load_backend(self.backend, self.logits.device)
        ids = backend.sample(self.logits, self.uniforms[:, 0].contiguous(), self.bias, self.sampling)
        return Outcome(ids, lambda at: tempered(self.logits[at], self.bias.select(at), self.sampling.temperature[at]))


class Executor:
    """Serves all rows of one method at once. A step calls `before`, `after`, `rescore`, `draw` and `commit` in turn."""

    number: ClassVar[int] = 0  # a step's rows are grouped by it

    def __init_subclass__(cls) -> None:
        cls.number = next(_numbers)

    def __init__(self, model: ModelAccess) -> None:
        self.model, self.device = model, model.decoder.embedding.device
        self.specs: dict[int, RowSpec] = {}
        self._constants: dict[Hashable, Any] = {}

    def join(self, slot: int, spec: RowSpec, output: Sequence[int]) -> None:
        """A sample has taken this slot. It has an output already if it was preempted and its plan does not replay."""
        self.specs[slot] = spec
        self._constants.clear()

    def release(self, slot: int) -> None:
        del self.specs[slot]
        self._constants.clear()

    def before(self, rows: Rows) -> tuple[np.ndarray, Tensor] | None:
        """The rows, by place, whose newest token it has put into the cache itself, and their final states."""
        return None

    def after(self, rows: Rows, states: Tensor, logits: Tensor) -> Logits | None:
        """Second logits for each row, which get the same penalties and step controls as those of the shared pass."""
        return None

    def rescore(self, rows: Rows, logits: Tensor, bias: BiasRows) -> Tensor:
        """The logits to draw from, once penalties and step controls have had their say."""
        return logits

    def draw(self, rows: Rows, draw: Draw) -> Outcome:
        return draw.plain()

    def commit(self, rows: Rows, tokens: Tensor) -> None:
        """These are the rows' next tokens."""

    def annotate(self, slot: int, drawn: Drawn, notes: list[int]) -> Drawn:
        """A token's report with the row's `Outcome.notes` taken in. Only rows that ask for a report get here."""
        return drawn

    def constant(self, make: Callable[[list[RowSpec], torch.device], Constant], slots: np.ndarray) -> Constant:
        """`make`'s result for these slots' rows, made anew only once a sample has joined or left."""
        key = make, slots.tobytes()
        if key not in self._constants:
            self._constants[key] = make([self.specs[slot] for slot in slots.tolist()], self.device)
        return self._constants[key]


def tempered(logits: Tensor, bias: BiasRows, temperature: Tensor | None) -> Tensor:
    return temper_(biased_scores(logits, bias, torch.empty_like(logits, dtype=torch.float32)), temperature)


def temper_(scores: Tensor, temperature: Tensor | None) -> Tensor:
    drop_nan_(scores)
    scores -= scores.amax(1, keepdim=True)
    return scores if temperature is None else scores.div_(divisor(temperature[:, None]))
