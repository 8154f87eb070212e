"""Judges sets of samples, so that no set's verdicts depend on another's labels."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from tiltlm.evaluation.classifier import Classifier
from tiltlm.evaluation.judging import SENTIMENTS, verdicts
from tiltlm.evaluation.samples import Sample
from tiltlm_engine.assets.heads.sentiment import SENTIMENT_CLASSIFIER


@dataclass
class Judge:
    name: str | None
    device: torch.device
    rename: Mapping[str, str] | None
    classes: Sequence[str]
    hypothesis: str
    sees_prompt: bool
    labels: set[str]  # of all the sets
    advance: Callable[[float], object]
    given: dict[tuple[str, frozenset[str]], str] = field(default_factory=dict)  # by text, and the classes on offer

    def accuracy(self, samples: Sequence[Sample]) -> dict[str, list[float]]:
        """As a measure, or nothing if they cannot be judged."""
        wanted = {sample.label for sample in samples if sample.label}
        if not (self.name and wanted):
            return {}
        if self.name == SENTIMENT_CLASSIFIER and not self.rename and wanted - {*SENTIMENTS}:
            logging.getLogger("tiltlm").info("accuracy is left out for %s: that needs a --classifier", sorted(wanted))
            return {}
        if len({*wanted, *self.classes}) < 2 and wanted - {*SENTIMENTS} and "entailment" in self._classifier.labels:
            logging.getLogger("tiltlm").info(
                "%r is judged against the other files' labels; fix them with --class", *wanted
            )
            wanted = self.labels
        keys = [(x.prompt * self.sees_prompt + x.text, frozenset(wanted)) for x in samples]
        new = sorted({key[0] for key in keys if key not in self.given})
        found = verdicts(self._classifier, new, wanted, self.advance, self.rename, self.classes, self.hypothesis)
        self.given |= {(text, frozenset(wanted)): verdict for text, verdict in zip(new, found, strict=True)}
        return {
            "accuracy": [
                x.label == self.given[key] if x.label else math.nan for x, key in zip(samples, keys, strict=True)
            ]
        }

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(str(self.name), self.device)
