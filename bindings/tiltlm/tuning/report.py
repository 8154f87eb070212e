"""Measures each strength, and recommends one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tiltlm.engine import Engine
from tiltlm.evaluation import inference
from tiltlm.evaluation.classifier import Classifier
from tiltlm.evaluation.diversity import distinct, loops
from tiltlm.evaluation.judging import verdicts
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.evaluation.samples import read_samples
from tiltlm.tuning.effects import Evidence, own_measure, sentiment_of
from tiltlm.tuning.forced import mean_logprobs
from tiltlm.tuning.trials import Counter, Trial, knob, run_trials, strengths, tunable
from tiltlm_engine.assets.heads.sentiment import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.requests.request import Request, unsteered

MORE_LOOPING = 0.05  # of the samples, over the unsteered ones


@dataclass(frozen=True)
class Judging:
    classifier: str | None = None
    label: str | None = None
    classes: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    perplexity_model: str | None = None  # by default, the engine's own
    bound: float = 1.25  # of the perplexity, against unsteered text's


def tune(
    engine: Engine, requests: Sequence[Request], scales: Sequence[float], judging: Judging, counter: Counter
) -> dict[str, Any]:
    """The requests have the same controls, which are scaled together. The first of those gives the goal."""
    controls, scales = tunable(requests[0].controls), sorted({0.0, *scales})
    label = (judging.label or sentiment_of(controls[0]) or "").lower()
    if judging.classifier and not label:
        raise TiltError("--classifier needs --judge-label: the label that the steered text should get")
    name = judging.classifier or (SENTIMENT_CLASSIFIER if label else None)
    if name:  # a wrong label should not wait for the samples
        judge = partial(verdicts, Classifier(name, engine.device), rename=judging.rename, classes=judging.classes)
        judge(["a"], {label}, float)
        meaning = f"the share of samples that {name} calls {label}"
    else:
        meaning, measure = own_measure(controls[0])
    scorer = Perplexity(judging.perplexity_model, engine.device) if judging.perplexity_model else None

    trials = run_trials(engine, requests, scales, counter)
    texts = [("" if x.request.messages else x.sample.prompt, x.sample.text) for x in trials]
    plain: list[float] = []
    if not (name and scorer):
        bare, outputs = [unsteered(x.request) for x in trials], [x.sample.token_ids for x in trials]
        plain = mean_logprobs(engine, bare, outputs, counter("scoring", len(trials)))
    perplexities = scorer.of(texts, float) if scorer else [math.exp(-own) for own in plain]
    advance = counter("judging", len(trials))
    if name:
        given = judge(list(map("".join, texts)), {label}, lambda count: [advance() for _ in range(round(count))])
        effects = [float(own == label) for own in given]
    else:
        effects = measure(controls[0], Evidence(engine, trials, plain, advance))

    size, rows = len(trials) // len(scales), []
    for own in (slice(start, start + size) for start in range(0, len(trials), size)):
        effect = (inference.share if name else inference.mean)(effects[own])
        rows.append(_row(trials[own], effect, [x for x in perplexities[own] if not math.isnan(x)]))
    for row in rows:
        row["perplexity_ratio"] = row["perplexity"]["value"] / rows[0]["perplexity"]["value"]
    return {
        "tuned": [f"{type(control).__name__} {knob(control)}" for control in controls],
        "effect": {"kind": "accuracy" if name else "own measure", "meaning": meaning},
        "perplexity_model": judging.perplexity_model,
        "bound": judging.bound,
        "samples": size,
        "rows": rows,
        "recommended": recommended(rows, judging.bound),
    }


def _row(trials: Sequence[Trial], effect: inference.Estimate, perplexities: list[float]) -> dict[str, Any]:
    if not perplexities:
        raise TiltError(f"at the scale {trials[0].scale:g} no sample has text to score; set --min-tokens")
    first, samples = trials[0], read_samples([trial.sample for trial in trials], "").samples
    return {
        "scale": first.scale,
        "strengths": strengths(first.request.controls, first.scale),
        "effect": effect,
        "perplexity": inference.mean(perplexities),
        "dist_2": inference.jackknife(samples, partial(distinct, n=2), most=1),
        "looping": inference.share([loops(sample.tokens) for sample in samples]),
        "sample": {"prompt": "" if first.request.messages else first.sample.prompt, "text": first.sample.text},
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
