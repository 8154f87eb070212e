"""The kind of control that judges finished samples, and what it resolves to for `resampling.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tiltlm_engine.assets.classifier import Classifier
from tiltlm_engine.assets.heads import HeadTarget
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import OutputControl, Scope

MAX_BOOST = 2  # of the steering's strength. Text is seldom readable beyond that


class MissingLabel(RequestError):
    """Neither the judge nor another control names a label. A preset may leave that to its requests."""


class TextJudge(ABC):
    """Scores texts on a thread of its own, outside the engine's steps."""

    batch_size: ClassVar[int]
    may_hang: ClassVar[bool]  # so the process does not wait for its thread at exit

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """Judges with equal keys give equal scores, and share one thread."""

    @abstractmethod
    def scores(self, texts: Sequence[str]) -> list[float]: ...


@dataclass(frozen=True)
class Verification:
    judge: HeadTarget | TextJudge
    avoids: bool  # the score is 1 less the judge's
    min_score: float
    attempts: int
    boost: float  # the share of the steering's strength that each new attempt adds
    prefix: str  # what the judge reads before the output

    def strength_factor(self, attempt: int) -> float:  # attempts count from 0
        return min(1 + self.boost * attempt, MAX_BOOST)


@dataclass(frozen=True, kw_only=True)
class JudgeScope(Scope):
    label: str | None  # that the request's other controls steer toward
    sentiment: str | None
    continues_prompt: bool  # the output is no chat reply or encoder-decoder's answer
    with_prompt: str  # the text before the output, for a judge that reads the prompt
    without_prompt: str  # for one that does not: the part of a chat reply that the request gave
    find_classifier: Callable[[Any], Classifier]


@dataclass(frozen=True)
class JudgeControl(OutputControl):
    @abstractmethod
    def verification(self, scope: JudgeScope) -> Verification:
        """Resolves the control for one request. Loading a judge belongs here."""
