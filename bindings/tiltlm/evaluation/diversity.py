"""How varied a set of texts is."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from tiltlm.evaluation.samples import Sample


def loops(tokens: Sequence[Hashable]) -> bool:
    return len(set(tokens)) < len(tokens) / 2


def distinct(samples: Sequence[Sample], n: int) -> float:
    """Distinct n-grams as a share of all."""
    return _over_classes(samples, n, lambda counts: len(counts) / counts.total())


def entropy(samples: Sequence[Sample], n: int) -> float:
    """Of the n-grams, in nats."""

    def measure(counts: Counter[Hashable]) -> float:
        total = counts.total()
        return math.log(total) - sum(count * math.log(count) for count in counts.values()) / total

    return _over_classes(samples, n, measure)


def _over_classes(samples: Sequence[Sample], n: int, measure: Callable[[Counter[Hashable]], float]) -> float:
    """The mean over labels of a measure of their samples' n-grams of words. NaN if there are none."""
    classes: dict[str | None, Counter[Hashable]] = {}
    for sample in samples:
        words = sample.text.split()
        classes.setdefault(sample.label, Counter()).update(zip(*(words[at:] for at in range(n)), strict=False))
    values = [measure(counts) for counts in classes.values() if counts]
    return statistics.fmean(values) if values else math.nan
