"""Sums samples' scores up into a report, and compares two sets."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tiltlm.evaluation import inference
from tiltlm.evaluation.diversity import distinct, entropy
from tiltlm.evaluation.samples import SampleSet, pair_up

Scores = Mapping[str, Sequence[float]]  # for each measure, a value for each sample; NaN where it has none


def summary(own: SampleSet, scores: Scores) -> dict[str, Any]:
    report: dict[str, Any] = {"name": own.name, "samples": len(own.samples), "failed": own.failed}
    for name, values in scores.items():
        if known := _known(values):
            report[name] = (inference.mean if name == "perplexity" else inference.share)(known) | {"count": len(known)}
            if name == "perplexity":
                report[name]["median"] = statistics.median(known)
    ordered = sorted(own.samples, key=lambda sample: (sample.key, sample.text))  # a batch ends in any order
    for n in (1, 2, 3):
        report[f"dist_{n}"] = inference.jackknife(ordered, partial(distinct, n=n), most=1)
    return report | {"ent_2": inference.jackknife(ordered, partial(entropy, n=2))}


def comparison(one: SampleSet, other: SampleSet, first: Scores, second: Scores) -> dict[str, Any]:
    pairs = pair_up(one, other)
    report: dict[str, Any] = {"pairs": len(pairs)}
    for name in (name for name in first if name in second):
        if pairs:
            both = [(first[name][a], second[name][b]) for a, b in pairs]
            sides = [[pair[side] for pair in both if not math.isnan(sum(pair))] for side in (0, 1)]
        else:
            sides = [_known(first[name]), _known(second[name])]
        if all(sides):
            difference = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
            report[name] = {"difference": difference, **inference.rank_test(sides[0], sides[1], paired=bool(pairs))}
    return report


def _known(values: Sequence[float]) -> list[float]:
    return [float(value) for value in values if not math.isnan(value)]
