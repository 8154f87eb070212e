"""Accuracy of steering: whether a classifier gives each text its target label."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from tiltlm.evaluation.samples import Sample
from tiltlm_engine.assets.classifier import HYPOTHESIS, Classifier
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.errors import TiltError

SENTIMENTS = ("negative", "positive")
_logger = logging.getLogger("tiltlm")


def classify(
    classifier: Classifier,
    texts: Sequence[str],
    targets: set[str],
    advance: Callable[[float], object],
    rename: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    hypothesis: str = HYPOTHESIS,
) -> list[str]:
    """Returns each text's predicted label. An entailment model chooses zero-shot among `classes` and `targets`."""
    if "entailment" not in classifier.labels:
        renamed = {old.lower(): new.lower() for old, new in (rename or {}).items()}
        names = [renamed.get(label, label) for label in classifier.labels]
        if unknown := targets - set(names):
            raise TiltError(
                f"the classifier has no label {min(unknown)!r}, only {', '.join(names)}; "
                "name one so with --rename OLD=NEW, or choose another --classifier"
            )
        return [names[index] for index in classifier.logits(texts, advance).argmax(1).tolist()]

    names = sorted({*targets, *map(str.lower, classes), *(SENTIMENTS if targets <= set(SENTIMENTS) else ())})
    if len(names) < 2 or "{}" not in hypothesis:
        raise TiltError("a zero-shot judge needs two classes or more (--class), and a hypothesis with {} for the class")
    logits = [
        classifier.logits(texts, lambda count: advance(count / len(names)), hypothesis.replace("{}", name))
        for name in names
    ]
    entailment = torch.stack(logits)[:, :, classifier.labels.index("entailment")]  # [names, texts]
    return [names[index] for index in entailment.argmax(0).tolist()]


@dataclass
class Judge:
    """Classifies sets of samples, so that no set's predictions depend on another's labels."""

    name: str | None
    device: torch.device
    rename: Mapping[str, str] | None
    classes: Sequence[str]
    hypothesis: str
    sees_prompt: bool | None  # None: only where the text continues it, and is no reply to a question
    labels: set[str]  # of all the sets
    advance: Callable[[float], object]
    predictions: dict[frozenset[str], dict[str, str]] = field(default_factory=dict)  # by target labels, then by text

    def accuracy(self, samples: Sequence[Sample]) -> dict[str, list[float]]:
        """Returns whether each sample gets its target label (NaN if it has none), or {} if they cannot be judged."""
        targets = {sample.label for sample in samples if sample.label}
        if not (self.name and targets):
            return {}
        if self.name == SENTIMENT_CLASSIFIER and not self.rename and targets - {*SENTIMENTS}:
            _logger.info("accuracy is left out for %s: that needs a --classifier", sorted(targets))
            return {}
        # A zero-shot (entailment) classifier needs two classes to choose from, so a lone label borrows other sets'.
        if len({*targets, *self.classes}) < 2 and targets - {*SENTIMENTS} and "entailment" in self._classifier.labels:
            _logger.info("%r is judged against the other files' labels; fix them with --class", *targets)
            targets = self.labels
        cache = self.predictions.setdefault(frozenset(targets), {})
        texts = [
            x.prompt * (not x.question if self.sees_prompt is None else self.sees_prompt) + x.text for x in samples
        ]
        new = sorted(set(texts) - cache.keys())
        labels = classify(self._classifier, new, targets, self.advance, self.rename, self.classes, self.hypothesis)
        cache.update(zip(new, labels, strict=True))
        correct = [x.label == cache[text] if x.label else math.nan for x, text in zip(samples, texts, strict=True)]
        return {"accuracy": correct}

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(str(self.name), self.device)
