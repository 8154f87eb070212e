"""A control's own measure of what it did to a sample, for when no classifier can judge."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tiltlm.engine import Engine, core_of
from tiltlm.evaluation.judging import SENTIMENTS
from tiltlm.heads import trainable
from tiltlm.tuning.forced import mean_logprobs
from tiltlm.tuning.trials import Trial
from tiltlm_engine.assets.heads.features import mean_states
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.controls.builtin import PPLM, BiasControl, Guidance, Lookahead, Steer, Valence
from tiltlm_engine.requests.request import unsteered

LOWEST_BIAS = -20.0  # stands for a ban, which unsteered text may break


@dataclass(frozen=True)
class Evidence:
    engine: Engine
    trials: Sequence[Trial]
    plain: Sequence[float]  # each one's mean log-probability, unsteered
    advance: Callable[[], object]


Measure = Callable[[Any, Evidence], list[float]]


def sentiment_of(control: Any) -> str | None:
    """If that is its goal."""
    if isinstance(control, Valence | Steer):
        return control.target
    label = str(control.label).lower() if isinstance(control, Lookahead | PPLM) else None
    return label if label in SENTIMENTS else None


def own_measure(control: Any) -> tuple[str, Measure]:
    """What it means, and how it is taken."""
    if isinstance(control, BiasControl):
        return "the mean bias of a token, at the given strength", _mean_bias
    if isinstance(control, Steer):
        return "how much likelier the vector makes a token, in nats", _vector_gain
    if isinstance(control, Guidance):
        return "how much likelier a token is after the prompt than after the other text, in nats", _contrast
    if isinstance(control, Lookahead) or (isinstance(control, PPLM) and control.has_head):
        return "the head's probability of the label", _head_probability
    if isinstance(control, PPLM):
        return "the share of tokens that are in the bag", _bag_share
    raise TiltError(f"{type(control).__name__} has no measure of its own; give --classifier and --judge-label")


def _mean_bias(control: BiasControl, given: Evidence) -> list[float]:
    row = functools.lru_cache(1)(lambda scope: (control.strength * control.bias_row(scope)).clamp(min=LOWEST_BIAS))
    scopes = (core_of(given.engine).prepare(trial.request).scope for trial in given.trials)
    rows = (row(scope if control.reads_prompt else replace(scope, prompt=None)) for scope in scopes)
    return [float(own[trial.sample.token_ids].mean()) for own, trial in zip(rows, given.trials, strict=True)]


def _vector_gain(control: Steer, given: Evidence) -> list[float]:
    return _gains(given, controls=[control])


def _contrast(control: Guidance, given: Evidence) -> list[float]:
    text = control.against if isinstance(control.against, str) else None
    start = {"prompt": text, "messages": control.against if text is None else None}
    return [-gain for gain in _gains(given, **start, **({"add_bos": True} if text == "" else {}))]


def _gains(given: Evidence, **changes: Any) -> list[float]:
    requests = [replace(unsteered(trial.request), **changes) for trial in given.trials]
    changed = mean_logprobs(given.engine, requests, [trial.sample.token_ids for trial in given.trials], given.advance)
    return [one - other for one, other in zip(changed, given.plain, strict=True)]


def _head_probability(control: Lookahead | PPLM, given: Evidence) -> list[float]:
    core, texts = core_of(given.engine), []
    for trial in given.trials:
        texts.append(core.vocabulary.after_bos(core.prepare(trial.request).continued_ids + trial.sample.token_ids))
    aim, means = core.assets.aim(control.head, control.label), mean_states(trainable(given.engine)[0], texts, int)
    return torch.addmm(aim.head.bias, means, aim.head.weight.T).softmax(1)[:, aim.index].tolist()


def _bag_share(control: PPLM, given: Evidence) -> list[float]:
    plan: Any = core_of(given.engine).prepare(given.trials[0].request).plan
    return [statistics.fmean(token in plan.bag for token in trial.sample.token_ids) for trial in given.trials]
