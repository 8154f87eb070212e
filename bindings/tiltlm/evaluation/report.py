"""Aggregates per-sample scores into a report, and compares two sets. A prompt's samples count as one observation."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tiltlm.evaluation import uncertainty
from tiltlm.evaluation.diversity import distinct, entropy
from tiltlm.evaluation.samples import Sample

Scores = Mapping[str, Sequence[float]]  # for each measure, a value for each sample; NaN where it has none
FLAGS = "accuracy", "answering", "looping", "success"


def summarise(samples: Sequence[Sample], scores: Scores) -> dict[str, Any]:
    """Returns each measure's mean and the set's diversity, each with its confidence interval."""
    report: dict[str, Any] = {"samples": len(samples), "prompts": len({sample.prompt for sample in samples})}
    groups = _group_by_prompt(samples)
    for name, values in scores.items():
        if known := _group_values(groups, values):
            report[name] = uncertainty.grouped_mean(known, name in FLAGS) | {"count": sum(map(len, known))}
            if name == "perplexity":
                report[name]["median"] = statistics.median(value for group in known for value in group)
    texts = [[samples[i] for i in group] for group in groups]
    for n in (1, 2, 3):
        report[f"dist_{n}"] = _jackknife_groups(texts, partial(distinct, n=n), upper=1)
    return report | {"ent_2": _jackknife_groups(texts, partial(entropy, n=2), upper=math.inf)}


def summarise_by_label(samples: Sequence[Sample], scores: Scores) -> dict[str, Any]:
    report = {}
    for label in sorted({sample.label for sample in samples if sample.label}):
        indices = [i for i, sample in enumerate(samples) if sample.label == label]
        report[label] = summarise([samples[i] for i in indices], select_scores(scores, indices))
    return report


def select_scores(scores: Scores, indices: Sequence[int]) -> dict[str, list[float]]:
    return {name: [values[i] for i in indices] for name, values in scores.items()}


def compare_scores(
    one: Sequence[Sample], other: Sequence[Sample], first: Scores, second: Scores, paired: bool
) -> dict[str, Any]:
    """Returns each shared measure's difference and rank test. If `paired`, all inputs are in the pairs' order."""
    report: dict[str, Any] = {"pairs": len(one) * paired}
    for name in (name for name in first if name in second):
        values: Any = first[name], second[name]
        if paired:  # a pair counts only if both have a value
            values = np.where(np.isnan(values).any(0), math.nan, values)
        sides = [
            _group_values(_group_by_prompt(one), values[0]),
            _group_values(_group_by_prompt(one if paired else other), values[1]),
        ]
        if all(sides):
            before, after = (statistics.fmean(value for group in side for value in group) for side in sides)
            means = [list(map(statistics.fmean, side)) for side in sides]
            test = uncertainty.rank_test(means[0], means[1], paired)
            report[name] = {"baseline": before, "difference": after - before, **test}
    return report


def _group_by_prompt(samples: Sequence[Sample]) -> list[list[int]]:
    """Groups the samples' indices by prompt, whatever the file's order. With one prompt, each sample is a group."""
    order = sorted(range(len(samples)), key=lambda i: (samples[i].prompt, samples[i].key, samples[i].text))
    groups: dict[str, list[int]] = {}
    for index in order:
        groups.setdefault(samples[index].prompt, []).append(index)
    return list(groups.values()) if len(groups) > 1 else [[index] for index in order]


def _group_values(groups: list[list[int]], values: Sequence[float]) -> list[list[float]]:
    """Returns each group's values without the NaNs, and drops the groups that have none left."""
    return [known for group in groups if (known := [float(values[i]) for i in group if not math.isnan(values[i])])]


def _jackknife_groups(groups: list[list[Sample]], measure: Any, upper: float) -> uncertainty.Estimate:
    """Returns `measure` of all samples, with a confidence interval, at most `upper`, from leaving out whole groups."""
    return uncertainty.jackknife(groups, lambda kept: measure([sample for group in kept for sample in group]), upper)
