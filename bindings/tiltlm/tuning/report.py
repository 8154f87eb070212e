"""Measures the samples of each strength, and recommends one strength."""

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
from tiltlm.tuning.trials import ProgressCounter, Trials, scaled_strengths, strength_field, tunable_controls
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.requests.request import Request

MAX_EXTRA_LOOPING = 0.05  # how far the fraction of looping samples may exceed the unsteered one


def tune(
    engine: Engine,
    requests: Sequence[Request],
    scales: Sequence[float],
    counter: ProgressCounter,
    *,
    classifier: str | None,
    judge_label: str | None,
    classes: Sequence[str] | None,
    rename: Mapping[str, str],
    perplexity_model: str | None,
    max_perplexity: float,
) -> dict[str, Any]:
    """Samples with the controls' strengths times each scale, and reports fluency and the first control's effect."""
    controls, scales = tunable_controls(requests[0].controls), sorted({0.0, *scales})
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

    trials = Trials(engine, requests, scales, counter)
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

    per_scale, rows = len(texts) // len(scales), list[dict[str, Any]]()
    for i, scale in enumerate(scales):
        part = slice(i * per_scale, (i + 1) * per_scale)
        samples = read_samples(trials.samples[part], "").samples
        if not (scored := [value for value in perplexities[part] if not math.isnan(value)]):
            raise TiltError(f"at the scale {scale:g} no sample has text to score; set --min-tokens")
        row: dict[str, Any] = {
            "scale": scale,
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
    return {
        "tuned": [f"{type(control).__name__} {strength_field(control)}" for control in controls],
        "effect": {"kind": "accuracy" if judge_name else "own measure", "meaning": meaning},
        "perplexity_model": perplexity_model,
        "bound": max_perplexity,
        "samples": per_scale,
        "rows": rows,
        "recommended": recommend_scale(rows, max_perplexity),
    }


def recommend_scale(rows: Sequence[Mapping[str, Any]], bound: float) -> float | None:
    """Returns the lowest scale whose effect is within the interval of the best, among those with fluent text.

    Fluent means a perplexity ratio within `bound`, and little extra looping. Returns None if unsteered (row 0) wins.
    """
    max_looping = rows[0]["looping"]["value"] + MAX_EXTRA_LOOPING
    fluent = [row for row in rows if row["perplexity_ratio"] <= bound and row["looping"]["value"] <= max_looping]
    best = max((row["effect"] for row in fluent), key=lambda effect: effect["value"])
    threshold = best["value"] if best["low"] is None else best["low"]
    return next(row["scale"] for row in fluent if row["effect"]["value"] >= threshold) or None
