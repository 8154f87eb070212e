"""Diversity metrics for a set of texts: Dist-n, n-gram entropy and looping."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from tiltlm.evaluation.samples import Sample


def is_looping(tokens: Sequence[Hashable]) -> bool:
    """Returns whether over a fifth of the 4-grams repeat an earlier one."""
    grams = list(zip(*(tokens[i:] for i in range(4)), strict=False))
    return 5 * (len(grams) - len(set(grams))) > len(grams)


def distinct(samples: Sequence[Sample], n: int) -> float:
    """Returns Dist-n: the fraction of word n-grams that are distinct, averaged over labels."""
    return _mean_over_labels(samples, n, lambda counts: len(counts) / counts.total())


def entropy(samples: Sequence[Sample], n: int) -> float:
    """Returns the entropy of the word n-grams in nats, averaged over labels."""

    def measure(counts: Counter[Hashable]) -> float:
        total = counts.total()
        return math.log(total) - sum(count * math.log(count) for count in counts.values()) / total

    return _mean_over_labels(samples, n, measure)


def _mean_over_labels(samples: Sequence[Sample], n: int, measure: Callable[[Counter[Hashable]], float]) -> float:
    """Applies `measure` to each label's word n-gram counts, and returns the mean, or NaN if there are no n-grams."""
    by_label: dict[str | None, Counter[Hashable]] = {}
    for sample in samples:
        words = sample.text.split()
        by_label.setdefault(sample.label, Counter()).update(zip(*(words[i:] for i in range(n)), strict=False))
    values = [measure(counts) for counts in by_label.values() if counts]
    return statistics.fmean(values) if values else math.nan
