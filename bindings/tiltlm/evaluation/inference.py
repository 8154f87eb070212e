"""95% intervals, and tests of significance."""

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


def share(flags: Sequence[float]) -> Estimate:
    """With Wilson's interval."""
    count = int(sum(flags))
    return _estimate(count / len(flags), *stats.binomtest(count, len(flags)).proportion_ci(method="wilson"))


def mean(values: Sequence[float]) -> Estimate:
    """With a bootstrap's percentiles, which follow a skew such as perplexity's."""
    return by_group([[value] for value in sorted(values)], False) if values else _estimate(math.nan)


def by_group(groups: Sequence[Sequence[float]], are_flags: bool) -> Estimate:
    """The mean of all values, with a bootstrap over their groups. Flags that leave it nothing to go on get Wilson's."""
    sums, counts = np.array([sum(own) for own in groups], float), np.array(list(map(len, groups)))
    value = sums.sum() / counts.sum()
    if are_flags and counts.max() == 1:
        return share(sums.tolist())
    if are_flags and value in (0, 1):
        return share([value] * len(groups))
    if len(groups) < 2 or np.ptp(sums / counts) == 0:
        return _estimate(value)

    def ratio(totals: np.ndarray, sizes: np.ndarray, axis: int) -> np.ndarray:
        return totals.sum(axis) / sizes.sum(axis)

    options = {"paired": True, "n_resamples": RESAMPLES, "batch": 100, "method": "percentile", "rng": 0}
    return _estimate(value, *stats.bootstrap((sums, counts), ratio, **options).confidence_interval)


def jackknife(items: Sequence[Item], measure: Callable[[Sequence[Item]], float], most: float = math.inf) -> Estimate:
    """For a measure of diversity, which a bootstrap's repeats would drag down."""
    value, groups = measure(items), min(len(items), JACKKNIFE_GROUPS)
    if groups < 2:
        return _estimate(value)
    mixed = random.Random(0).sample(list(items), len(items))
    partial = [measure([item for at, item in enumerate(mixed) if at % groups != out]) for out in range(groups)]
    margin = stats.t.ppf(0.975, groups - 1) * math.sqrt((groups - 1) * np.var(partial))
    return _estimate(value, *np.clip([value - margin, value + margin], 0, most))


def rank_test(one: Sequence[float], other: Sequence[float], paired: bool) -> dict[str, Any]:
    """Two-sided: Wilcoxon's signed-rank test on pairs, or else Mann-Whitney's."""
    if paired:
        p = stats.wilcoxon(one, other).pvalue if list(one) != list(other) else 1.0
    else:
        p = stats.mannwhitneyu(one, other).pvalue if len({*one, *other}) > 1 else 1.0
    return {"test": "wilcoxon" if paired else "mann-whitney", "p": finite(p)}


def t_test(one: Sequence[float], other: Sequence[float]) -> float | None:
    """Welch's, two-sided."""
    if min(len(one), len(other)) < 2 or len(set(one)) == len(set(other)) == 1:
        return None
    return finite(stats.ttest_ind(one, other, equal_var=False).pvalue)


def sign_test(wins: int, losses: int) -> float:
    """One-tailed binomial: the chance of so many wins, if either were as likely."""
    return float(stats.binomtest(wins, wins + losses, alternative="greater").pvalue) if wins + losses else 1.0


def weighted_kappa(one: Sequence[float], other: Sequence[float], power: int) -> float | None:
    """Cohen's, with a disagreement weighing its size to this power."""
    (a, a_counts), (b, b_counts) = (np.unique(ratings, return_counts=True) for ratings in (one, other))
    by_chance = a_counts @ np.abs(a[:, None] - b) ** power @ b_counts / len(one) ** 2
    return float(1 - np.mean(np.abs(np.subtract(one, other)) ** power) / by_chance) if by_chance else None


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def _estimate(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    return {"value": finite(value), "low": finite(low), "high": finite(high)}
