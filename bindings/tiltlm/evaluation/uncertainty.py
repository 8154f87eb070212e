"""95% confidence intervals, and significance tests."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tiltlm_engine.base.errors import TiltError

try:
    from scipy import stats
except ImportError:
    raise TiltError("evaluation needs scipy; install tiltlm with its `eval` extra") from None

Estimate = dict[str, float | None]  # value, low, high
Item = TypeVar("Item")
RESAMPLES, JACKKNIFE_GROUPS = 2000, 20


def proportion(flags: Sequence[float]) -> Estimate:
    """Returns the fraction of flags that are set, with Wilson's interval."""
    count = int(sum(flags))
    return _estimate(count / len(flags), *stats.binomtest(count, len(flags)).proportion_ci(method="wilson"))


def mean(values: Sequence[float]) -> Estimate:
    """Returns the mean with a percentile bootstrap interval, which suits skewed values such as perplexities."""
    return grouped_mean([[value] for value in sorted(values)], False) if values else _estimate(math.nan)


def grouped_mean(groups: Sequence[Sequence[float]], are_flags: bool) -> Estimate:
    """Returns the mean of all values, with an interval from bootstrapping whole groups. `are_flags` means 0 or 1."""
    sums, counts = np.array([sum(group) for group in groups], float), np.array(list(map(len, groups)))
    value = sums.sum() / counts.sum()
    if are_flags and counts.max() == 1:  # independent 0/1 values, which Wilson's interval suits
        return proportion(sums.tolist())
    if are_flags and value in (0, 1):  # all equal, so a bootstrap's interval would have no width
        return proportion([value] * len(groups))
    if len(groups) < 2 or np.ptp(sums / counts) == 0:
        return _estimate(value)

    def ratio(totals: np.ndarray, sizes: np.ndarray, axis: int) -> np.ndarray:
        return totals.sum(axis) / sizes.sum(axis)

    options = {"paired": True, "n_resamples": RESAMPLES, "batch": 100, "method": "percentile", "rng": 0}
    return _estimate(value, *stats.bootstrap((sums, counts), ratio, **options).confidence_interval)


def jackknife(items: Sequence[Item], measure: Callable[[Sequence[Item]], float], upper: float = math.inf) -> Estimate:
    """Returns `measure(items)` with a jackknife interval. A bootstrap's duplicates would bias diversity metrics."""
    value, num_groups = measure(items), min(len(items), JACKKNIFE_GROUPS)
    if num_groups < 2:
        return _estimate(value)
    shuffled = random.Random(0).sample(list(items), len(items))
    partial = [measure([x for i, x in enumerate(shuffled) if i % num_groups != group]) for group in range(num_groups)]
    margin = stats.t.ppf(0.975, num_groups - 1) * math.sqrt((num_groups - 1) * np.var(partial))
    return _estimate(value, *np.clip([value - margin, value + margin], 0, upper))


def rank_test(one: Sequence[float], other: Sequence[float], paired: bool) -> dict[str, Any]:
    """Returns the two-sided p-value of Wilcoxon's signed-rank test if `paired`, or else of Mann-Whitney's."""
    if paired:
        p = stats.wilcoxon(one, other).pvalue if list(one) != list(other) else 1.0
    else:
        p = stats.mannwhitneyu(one, other).pvalue if len({*one, *other}) > 1 else 1.0
    return {"test": "wilcoxon" if paired else "mann-whitney", "p": finite_or_none(p)}


def t_test(one: Sequence[float], other: Sequence[float]) -> float | None:
    """Returns the two-sided p-value of Welch's t-test, or None where it is undefined."""
    if min(len(one), len(other)) < 2 or len(set(one)) == len(set(other)) == 1:
        return None
    return finite_or_none(stats.ttest_ind(one, other, equal_var=False).pvalue)


def sign_test(wins: int, losses: int) -> float:
    """Returns the one-tailed binomial p-value of this many wins, if a win and a loss were equally likely."""
    return float(stats.binomtest(wins, wins + losses, alternative="greater").pvalue) if wins + losses else 1.0


def weighted_kappa(one: Sequence[float], other: Sequence[float], power: int) -> float | None:
    """Returns Cohen's weighted kappa between two raters. A disagreement weighs its size to this power."""
    (a, a_counts), (b, b_counts) = (np.unique(ratings, return_counts=True) for ratings in (one, other))
    by_chance = a_counts @ np.abs(a[:, None] - b) ** power @ b_counts / len(one) ** 2
    return float(1 - np.mean(np.abs(np.subtract(one, other)) ** power) / by_chance) if by_chance else None


def finite_or_none(value: float) -> float | None:
    """Returns None for NaN and infinity, which JSON cannot hold."""
    return float(value) if math.isfinite(value) else None


def _estimate(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    return {"value": finite_or_none(value), "low": finite_or_none(low), "high": finite_or_none(high)}
