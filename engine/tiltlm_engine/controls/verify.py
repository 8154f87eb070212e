"""The `Verify` control: a judge scores each finished sample, and one that fails is drawn again."""

import math
import numbers
import os
import reprlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator
from torch import Tensor

from tiltlm_engine.assets.classifier import Classifier
from tiltlm_engine.assets.heads import HeadTarget
from tiltlm_engine.assets.registry import HeadSource
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Flag, Integer, Number, param, refuse
from tiltlm_engine.controls.base import Label, register_control
from tiltlm_engine.controls.judge import MAX_BOOST, JudgeControl, JudgeScope, MissingLabel, TextJudge, Verification

MAX_ATTEMPTS = 64
SENTIMENT_BOOST = 0.35


def _check_function(value: Any) -> Any:
    return value if callable(value) else refuse("function", "a Python function of the text", value)


def _check_classifier(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | Classifier) or value == "":
        refuse("classifier", "a name on Hugging Face, a folder or a registered name", value)
    return value


@register_control("verify")
@dataclass(frozen=True)
class Verify(JudgeControl):
    """Returns the first attempt that scores at least `min_score`, or else the one that scores highest."""

    function: Annotated[
        Callable[[str], Any] | None,
        PlainValidator(_check_function),
        param("In Python: takes the text, and returns its score, or true or false"),
    ] = None
    _: KW_ONLY
    classifier: Annotated[
        str | os.PathLike[str] | Classifier | None,
        PlainValidator(_check_classifier),
        param("A text classifier: a name on Hugging Face, a folder or a registered name"),
    ] = None
    head: Annotated[HeadSource | None, param("A path, a name or a `Head`. With no judge given: the packaged one")] = (
        None
    )
    label: Annotated[Label, param("The class whose probability is the score. Left out: the request's own")] = None
    avoid: Annotated[Flag, param("The text must not have the label: the score is 1 less its probability")] = False
    min_score: Annotated[Number, param("The lowest score that passes")] = 0.7
    attempts: Annotated[Integer, param("The most draws of each sample", ge=1, le=MAX_ATTEMPTS)] = 5
    boost: Annotated[
        Number | None,
        param(
            "Each new attempt adds this share to the strength of `Steer` and `Valence`. "
            f"Left out: {SENTIMENT_BOOST} if the label is their sentiment, and otherwise 0",
            ge=0,
            le=MAX_BOOST - 1,
        ),
    ] = None
    with_prompt: Annotated[
        Flag | None, param("The judge reads the prompt too. Left out: if the output continues it")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(given := [x for x in ("function", "classifier", "head") if getattr(self, x) is not None]) > 1:
            raise RequestError(given[1], f"Verify takes one judge, not a {given[0]} and a {given[1]}")
        if self.function is not None and (self.label is not None or self.avoid):
            raise RequestError("label", "a function gives the score itself, so Verify takes no label or avoid with it")
        if self.function is None and not 0 <= self.min_score <= 1:
            refuse("min_score", "a probability, from 0 to 1", self.min_score)
        if self.avoid and self.label is None:
            raise RequestError("label", "avoid needs the label to avoid")

    def verification(self, scope: JudgeScope) -> Verification:
        judge, label = (FunctionJudge(self.function), None) if self.function is not None else self._labelled(scope)
        is_sentiment = label is not None and label.lower() == scope.sentiment and not self.avoid
        boost = SENTIMENT_BOOST * is_sentiment if self.boost is None else self.boost
        with_prompt = scope.continues_prompt if self.with_prompt is None else self.with_prompt
        prefix = scope.with_prompt if with_prompt else scope.without_prompt
        return Verification(judge, self.avoid, self.min_score, self.attempts, boost, prefix)

    def _labelled(self, scope: JudgeScope) -> tuple[HeadTarget | TextJudge, str]:
        """Returns the judge with its label: the given one, or the first of the request's own that the judge has."""
        wanted = [x for x in (scope.label, scope.sentiment) if x] if self.label is None else [self.label]
        if self.classifier is not None:
            classifier = scope.find_classifier(self.classifier)
            if label := next(filter(None, map(classifier.find_label, wanted)), None):
                return ClassifierJudge(classifier, label), label
            labels: Sequence[str] = classifier.labels
        elif not scope.assets.native_model:
            raise RequestError("head", "Verify can judge with a head only on the fast path; give it a classifier")
        else:
            labels = (head := scope.assets.head_target(self.head, 0).head).labels
            known = [x for x in wanted if self.label is not None or str(x).casefold() in map(str.casefold, labels)]
            if known:
                return (target := HeadTarget.from_label(head, known[0])), target.label
        listed = f"its labels are: {', '.join(labels)}"
        if wanted:
            raise RequestError("label", f"Verify's judge has no label {wanted[0]!r}; {listed}")
        raise MissingLabel("label", f"Verify needs a label for its judge, as the request steers toward none; {listed}")


@dataclass(frozen=True)
class ClassifierJudge(TextJudge):
    classifier: Classifier
    label: str
    batch_size = 64
    may_hang = False

    @property
    def key(self) -> Hashable:
        return self

    def scores(self, texts: Sequence[str]) -> list[float]:
        return self.classifier.probabilities(texts, self.label).tolist()


@dataclass(frozen=True)
class FunctionJudge(TextJudge):
    function: Callable[[str], Any]
    batch_size = 1  # so that an exception fails only its own request
    may_hang = True

    @property
    def key(self) -> Hashable:  # by identity, as a callable need not be hashable. Each access binds a method anew
        return id(getattr(self.function, "__self__", None)), id(getattr(self.function, "__func__", self.function))

    def scores(self, texts: Sequence[str]) -> list[float]:
        return [_as_score(self.function(text)) for text in texts]


def _as_score(result: Any) -> float:
    value = result.item() if isinstance(result, np.generic | Tensor) else result
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        message = f"Verify's function must return a finite number, or true or false, not {reprlib.repr(result)}"
        raise RequestError("controls", message, "control_failed")
    return float(value)
