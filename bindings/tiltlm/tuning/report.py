"""Measures the samples of each setting, and recommends one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tiltlm.engine import Engine
from tiltlm.evaluation import model_name, uncertainty
from tiltlm.evaluation.diversity import distinct
from tiltlm.evaluation.judge import classify
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.evaluation.questions import last_user_turn
from tiltlm.evaluation.relevance import MIN_SIMILARITY, RELEVANCE_MODEL, Relevance
from tiltlm.evaluation.samples import read_samples
from tiltlm.evaluation.verdicts import verdict_scores
from tiltlm.tuning.effects import effect_measure, sentiment_of
from tiltlm.tuning.trials import ProgressCounter, Trials, grid, scaled_strengths, strength_field, tunable_controls
from tiltlm_engine.assets.classifier import Classifier
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.requests.request import Request

MAX_EXTRA_FAULTS = 0.05  # how far the share of samples that loop, or that do not answer, may exceed the unsteered one


def tune(
    engine: Engine,
    requests: Sequence[Request],
    scales: Sequence[float],
    layers: Sequence[int] | None,
    counter: ProgressCounter,
    *,
    rename: Mapping[str, str],
    max_perplexity: float,
    classifier: str | None = None,
    judge_label: str | None = None,
    classes: Sequence[str] = (),
    perplexity_model: str | None = None,
    relevance_model: str = RELEVANCE_MODEL,
    min_similarity: float = MIN_SIMILARITY,
) -> dict[str, Any]:
    """Samples with the controls' strengths times each scale, and reports the first control's effect and its costs.

    With `layers`, each scale is tried with the vectors at each of those blocks alone.
    """
    controls, settings = tunable_controls(requests[0].controls), grid(scales, layers, len(requests))
    label = (judge_label or sentiment_of(controls[0]) or "").lower()
    if classifier and not label:
        raise TiltError("--classifier needs --judge-label: the label that the steered text should get")
    if judge_name := classifier or (SENTIMENT_CLASSIFIER if label else None):
        judge = partial(classify, Classifier(judge_name, engine.device), rename=rename, classes=classes)
        judge(["a"], {label}, float)  # a wrong label should fail before any sampling
        meaning = f"the share of samples that {judge_name} calls {label}"
    else:
        meaning, measure = effect_measure(controls[0])
    scorer = Perplexity(perplexity_model, engine.device) if perplexity_model else None
    relevance_name = model_name(relevance_model) if any(last_user_turn(x.messages) for x in requests) else None
    relevance = Relevance(relevance_name, engine.device, min_similarity) if relevance_name else None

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
    pairs = zip(read_samples(trials.samples, "").samples, trials.requests, strict=True)
    pooled = [replace(sample, question=last_user_turn(request.messages)) for sample, request in pairs]
    answers = relevance.answers(pooled, counter("relevance", len(pooled))) if relevance else [None] * len(pooled)
    verdicts = verdict_scores(pooled, effects if judge_name else None, answers)

    per_setting, rows = len(texts) // len(settings), list[dict[str, Any]]()
    for i, (scale, layer) in enumerate(settings):
        part = slice(i * per_setting, (i + 1) * per_setting)
        if not (scored := [value for value in perplexities[part] if not math.isnan(value)]):
            raise TiltError(f"at the scale {scale:g} no sample has text to score; set --min-tokens")
        row: dict[str, Any] = {
            "scale": scale,
            "layer": layer,
            "strengths": scaled_strengths(controls, scale),
            "effect": (uncertainty.proportion if judge_name else uncertainty.mean)(effects[part]),
            "perplexity": uncertainty.mean(scored),
            "dist_2": uncertainty.jackknife(pooled[part], partial(distinct, n=2), upper=1),
            "sample": dict(zip(("prompt", "text"), texts[part.start], strict=True)),
        }
        for name in ("answering", "looping", "success"):
            flags = [flag for flag in verdicts[name][part] if not math.isnan(flag)]
            row[name] = uncertainty.proportion(flags) if flags else None
        rows.append(row)
    for row in rows:
        row["perplexity_ratio"] = row["perplexity"]["value"] / rows[0]["perplexity"]["value"]
    for row in rows:
        row["sound"] = is_sound(row, rows[0], max_perplexity)
    return {
        "tuned": [f"{type(control).__name__} {strength_field(control)}" for control in controls],
        "effect": {"kind": "accuracy" if judge_name else "own measure", "meaning": meaning},
        "perplexity_model": perplexity_model,
        "relevance_model": relevance_name,
        "bound": max_perplexity,
        "samples": per_setting,
        "rows": rows,
        **recommendation(rows),
    }


def is_sound(row: Mapping[str, Any], unsteered: Mapping[str, Any], bound: float) -> bool:
    """Returns whether a setting's text has a perplexity ratio within `bound`, and few more loops or non-answers."""
    extra_faults = [row["looping"]["value"] - unsteered["looping"]["value"]]
    if row["answering"] and unsteered["answering"]:
        extra_faults.append(unsteered["answering"]["value"] - row["answering"]["value"])
    return bool(row["perplexity_ratio"] <= bound and round(max(extra_faults), 9) <= MAX_EXTRA_FAULTS)


def _merit(row: Mapping[str, Any]) -> Any:
    """Returns the estimate that settings are ranked by: the share of successes with a judge, or else the effect."""
    return row.get("success") or row["effect"]


def recommendation(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of the sound rows whose merit is within the interval of the best, picks the lowest scale, at its best block.

    Both are None if unsteered text wins.
    """
    sound = [row for row in rows if row["sound"]]
    best = max(map(_merit, sound), key=lambda estimate: estimate["value"])
    threshold = best["value"] if best["low"] is None else best["low"]
    good = (row for row in sound if _merit(row)["value"] >= threshold)
    choice = min(good, key=lambda row: (row["scale"], -_merit(row)["value"]))
    return {"recommended": choice["scale"] or None, "recommended_layer": choice["layer"]}
