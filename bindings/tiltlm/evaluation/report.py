"""Sums samples' scores up into a report, and compares two sets. A prompt's samples count as one observation."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tiltlm.evaluation import inference
from tiltlm.evaluation.diversity import distinct, entropy
from tiltlm.evaluation.samples import Sample

Scores = Mapping[str, Sequence[float]]  # for each measure, a value for each sample; NaN where it has none
FLAGS = "accuracy", "looping"


def summary(samples: Sequence[Sample], scores: Scores) -> dict[str, Any]:
    report: dict[str, Any] = {"samples": len(samples), "prompts": len({sample.prompt for sample in samples})}
    groups = _by_prompt(samples)
    for name, values in scores.items():
        if known := _known(groups, values):
            report[name] = inference.by_group(known, name in FLAGS) | {"count": sum(map(len, known))}
            if name == "perplexity":
                report[name]["median"] = statistics.median(value for own in known for value in own)
    texts = [[samples[place] for place in group] for group in groups]
    for n in (1, 2, 3):
        report[f"dist_{n}"] = inference.jackknife(texts, partial(_of_all, distinct, n), most=1)
    return report | {"ent_2": inference.jackknife(texts, partial(_of_all, entropy, 2))}


def by_label(samples: Sequence[Sample], scores: Scores) -> dict[str, Any]:
    report = {}
    for label in sorted({sample.label for sample in samples if sample.label}):
        places = [place for place, sample in enumerate(samples) if sample.label == label]
        report[label] = summary([samples[place] for place in places], picked(scores, places))
    return report


def picked(scores: Scores, places: Sequence[int]) -> dict[str, list[float]]:
    return {name: [values[place] for place in places] for name, values in scores.items()}


def comparison(
    one: Sequence[Sample], other: Sequence[Sample], first: Scores, second: Scores, paired: bool
) -> dict[str, Any]:
    """If `paired`, the two lists and their scores are in the order of the pairs."""
    report: dict[str, Any] = {"pairs": len(one) * paired}
    for name in (name for name in first if name in second):
        values: Any = first[name], second[name]
        if paired:  # a pair counts only if both have a value
            values = np.where(np.isnan(values).any(0), math.nan, values)
        sides = [_known(_by_prompt(own), x) for own, x in zip((one, one if paired else other), values, strict=True)]
        if all(sides):
            before, after = (statistics.fmean(value for own in side for value in own) for side in sides)
            means = [list(map(statistics.fmean, side)) for side in sides]
            test = inference.rank_test(means[0], means[1], paired)
            report[name] = {"baseline": before, "difference": after - before, **test}
    return report


def _by_prompt(samples: Sequence[Sample]) -> list[list[int]]:
    """Places, in an order that does not depend on the file's. The samples of a lone prompt are independent."""
    order = sorted(range(len(samples)), key=lambda at: (samples[at].prompt, samples[at].key, samples[at].text))
    groups: dict[str, list[int]] = {}
    for place in order:
        groups.setdefault(samples[place].prompt, []).append(place)
    return list(groups.values()) if len(groups) > 1 else [[place] for place in order]


def _known(groups: list[list[int]], values: Sequence[float]) -> list[list[float]]:
    return [own for group in groups if (own := [float(values[at]) for at in group if not math.isnan(values[at])])]


def _of_all(measure: Any, n: int, groups: Sequence[Sequence[Sample]]) -> float:
    return measure([sample for group in groups for sample in group], n)
