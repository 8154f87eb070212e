"""Measures the samples of each setting, and recommends one."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tiltlm.engine import Engine
from tiltlm.evaluation import uncertainty
from tiltlm.evaluation.classifier import Classifier
from tiltlm.evaluation.diversity import distinct, is_looping
from tiltlm.evaluation.judge import classify
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.evaluation.samples import read_samples
from tiltlm.tuning.effects import effect_measure, sentiment_of
from tiltlm.tuning.trials import ProgressCounter, Trials, grid, scaled_strengths, strength_field, tunable_controls
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.requests.request import Request

MAX_EXTRA_LOOPING = 0.05  # how far the fraction of looping samples may exceed the unsteered one


def tune(
    engine: Engine,
    requests: Sequence[Request],
    scales: Sequence[float],
    layers: Sequence[int] | None,
    counter: ProgressCounter,
    *,
    classifier: str | None,
    judge_label: str | None,
    classes: Sequence[str] | None,
    rename: Mapping[str, str],
    perplexity_model: str | None,
    max_perplexity: float,
) -> dict[str, Any]:
    """Samples with the controls' strengths times each scale, and reports fluency and the first control's effect.

    With `layers`, each scale is tried with the vectors at each of those blocks alone.
    """
    controls, settings = tunable_controls(requests[0].controls), grid(scales, layers, len(requests))
    label = (judge_label or sentiment_of(controls[0]) or "").lower()
    if classifier and not label:
        raise TiltError("--classifier needs --judge-label: the label that the steered text should get")
    if judge_name := classifier or (SENTIMENT_CLASSIFIER if label else None):
        judge = partial(classify, Classifier(judge_name, engine.device), rename=rename, classes=classes or ())
        judge(["a"], {label}, float)  # a wrong label should fail before any sampling
        meaning = f"the share of samples that {judge_name} calls {label}"
    else:
        meaning, measure = effect_measure(controls[0])
    scorer = Perplexity(perplexity_model, engine.device) if perplexity_model else None

    trials = Trials(engine, requests, settings, counter)
    texts = [("" if x.messages else y.prompt, y.text) for x, y in zip(trials.requests, trials.samples, strict=True)]
    if scorer:
        perplexities = scorer.score(texts, counter("scoring", len(texts)))
    else:
        perplexities = [math.exp(-logprob) for logprob in trials.unsteered_logprobs]
    if judge_name:
        predictions = judge(list(map("".join, texts)), {label}, counter("judging", len(texts)))
        effects = [float(predicted == label) for predicted in predictions]
    else:
        effects = measure(controls[0], trials)

    per_setting, rows = len(texts) // len(settings), list[dict[str, Any]]()
    for i, (scale, layer) in enumerate(settings):
        part = slice(i * per_setting, (i + 1) * per_setting)
        samples = read_samples(trials.samples[part], "").samples
        if not (scored := [value for value in perplexities[part] if not math.isnan(value)]):
            raise TiltError(f"at the scale {scale:g} no sample has text to score; set --min-tokens")
        row: dict[str, Any] = {
            "scale": scale,
            "layer": layer,
            "strengths": scaled_strengths(controls, scale),
            "effect": (uncertainty.proportion if judge_name else uncertainty.mean)(effects[part]),
            "perplexity": uncertainty.mean(scored),
            "dist_2": uncertainty.jackknife(samples, partial(distinct, n=2), upper=1),
            "looping": uncertainty.proportion([is_looping(sample.tokens) for sample in samples]),
            "sample": dict(zip(("prompt", "text"), texts[part.start], strict=True)),
        }
        rows.append(row)
    for row in rows:
        row["perplexity_ratio"] = row["perplexity"]["value"] / rows[0]["perplexity"]["value"]
    for row in rows:
        row["sound"] = is_sound(row, rows[0], max_perplexity)
    return {
        "tuned": [f"{type(control).__name__} {strength_field(control)}" for control in controls],
        "effect": {"kind": "accuracy" if judge_name else "own measure", "meaning": meaning},
        "perplexity_model": perplexity_model,
        "bound": max_perplexity,
        "samples": per_setting,
        "rows": rows,
        **recommendation(rows),
    }


def is_sound(row: Mapping[str, Any], unsteered: Mapping[str, Any], bound: float) -> bool:
    """Returns whether a setting's text has a perplexity ratio within `bound`, and little extra looping."""
    max_looping = unsteered["looping"]["value"] + MAX_EXTRA_LOOPING
    return bool(row["perplexity_ratio"] <= bound and row["looping"]["value"] <= max_looping)


def recommendation(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of the sound rows whose effect is within the interval of the best, picks the lowest scale, at its best block.

    Both are None if unsteered text wins.
    """
    sound = [row for row in rows if row["sound"]]
    best = max((row["effect"] for row in sound), key=lambda effect: effect["value"])
    threshold = best["value"] if best["low"] is None else best["low"]
    good = (row for row in sound if row["effect"]["value"] >= threshold)
    choice = min(good, key=lambda row: (row["scale"], -row["effect"]["value"]))
    return {"recommended": choice["scale"] or None, "recommended_layer": choice["layer"]}
