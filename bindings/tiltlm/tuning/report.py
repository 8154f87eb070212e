"""Measures each strength, and recommends one."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tiltlm.engine import Engine
from tiltlm.evaluation import inference
from tiltlm.evaluation.classifier import Classifier
from tiltlm.evaluation.diversity import distinct, loops
from tiltlm.evaluation.judging import verdicts
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.evaluation.samples import read_samples
from tiltlm.tuning.effects import own_measure, sentiment_of
from tiltlm.tuning.trials import Counter, Trials, knob, strengths, tunable
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.requests.request import Request

MORE_LOOPING = 0.05  # of the samples, over the unsteered ones


def tune(
    engine: Engine,
    requests: Sequence[Request],
    scales: Sequence[float],
    counter: Counter,
    *,
    classifier: str | None,
    judge_label: str | None,
    classes: Sequence[str] | None,
    rename: Mapping[str, str],
    perplexity_model: str | None,
    max_perplexity: float,
) -> dict[str, Any]:
    """The requests have the same controls, which are scaled together. The first of those gives the goal."""
    controls, scales = tunable(requests[0].controls), sorted({0.0, *scales})
    label = (judge_label or sentiment_of(controls[0]) or "").lower()
    if classifier and not label:
        raise TiltError("--classifier needs --judge-label: the label that the steered text should get")
    if name := classifier or (SENTIMENT_CLASSIFIER if label else None):
        judge = partial(verdicts, Classifier(name, engine.device), rename=rename, classes=classes or ())
        judge(["a"], {label}, float)  # a wrong label should not wait for the samples
        meaning = f"the share of samples that {name} calls {label}"
    else:
        meaning, measure = own_measure(controls[0])
    scorer = Perplexity(perplexity_model, engine.device) if perplexity_model else None

    trials = Trials(engine, requests, scales, counter)
    texts = [("" if x.messages else y.prompt, y.text) for x, y in zip(trials.requests, trials.samples, strict=True)]
    if scorer:
        perplexities = scorer.of(texts, counter("scoring", len(texts)))
    else:
        perplexities = [math.exp(-logprob) for logprob in trials.unsteered_logprobs]
    if name:
        given = judge(list(map("".join, texts)), {label}, counter("judging", len(texts)))
        effects = [float(verdict == label) for verdict in given]
    else:
        effects = measure(controls[0], trials)

    size, rows = len(texts) // len(scales), list[dict[str, Any]]()
    for place, scale in enumerate(scales):
        part = slice(place * size, (place + 1) * size)
        samples = read_samples(trials.samples[part], "").samples
        if not (scored := [value for value in perplexities[part] if not math.isnan(value)]):
            raise TiltError(f"at the scale {scale:g} no sample has text to score; set --min-tokens")
        row = {
            "scale": scale,
            "strengths": strengths(controls, scale),
            "effect": (inference.share if name else inference.mean)(effects[part]),
            "perplexity": inference.mean(scored),
            "dist_2": inference.jackknife(samples, partial(distinct, n=2), most=1),
            "looping": inference.share([loops(sample.tokens) for sample in samples]),
            "sample": dict(zip(("prompt", "text"), texts[part.start], strict=True)),
        }
        rows.append(row)
    for own in rows:
        own["perplexity_ratio"] = own["perplexity"]["value"] / rows[0]["perplexity"]["value"]
    return {
        "tuned": [f"{type(control).__name__} {knob(control)}" for control in controls],
        "effect": {"kind": "accuracy" if name else "own measure", "meaning": meaning},
        "perplexity_model": perplexity_model,
        "bound": max_perplexity,
        "samples": size,
        "rows": rows,
        "recommended": recommended(rows, max_perplexity),
    }


def recommended(rows: Sequence[Mapping[str, Any]], bound: float) -> float | None:
    """The weakest scale whose effect is within the error of the best, among those that leave the text sound.

    None if even the best is within its error of unsteered text, which is the first row.
    """
    most_looping = rows[0]["looping"]["value"] + MORE_LOOPING
    sound = [row for row in rows if row["perplexity_ratio"] <= bound and row["looping"]["value"] <= most_looping]
    best = max((row["effect"] for row in sound), key=lambda effect: effect["value"])
    enough = best["value"] if best["low"] is None else best["low"]
    return next(row["scale"] for row in sound if row["effect"]["value"] >= enough) or None
