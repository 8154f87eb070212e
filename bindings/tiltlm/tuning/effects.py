"""A control's own measure of what it did to a sample, for when no classifier can judge."""

import functools
import operator
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tiltlm.engine import core_of
from tiltlm.evaluation.judging import SENTIMENTS
from tiltlm.training.head_fit import mean_states
from tiltlm.training.heads import trainable
from tiltlm.tuning.trials import Trials
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.controls.builtin import PPLM, BiasControl, Guidance, Lookahead, Steer, Valence

LOWEST_BIAS = -20.0  # stands for a ban, which unsteered text may break
Measure = Callable[[Any, Trials], list[float]]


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


def _mean_bias(control: BiasControl, trials: Trials) -> list[float]:
    row = functools.lru_cache(1)(lambda scope: (control.strength * control.bias_row(scope)).clamp(min=LOWEST_BIAS))
    scopes = (core_of(trials.engine).prepare(request).scope for request in trials.requests)
    rows = (row(scope if control.reads_prompt else replace(scope, prompt=None)) for scope in scopes)
    return [float(own[sample.token_ids].mean()) for own, sample in zip(rows, trials.samples, strict=True)]


def _vector_gain(control: Steer, trials: Trials) -> list[float]:
    return list(map(operator.sub, trials.mean_logprobs(control), trials.unsteered_logprobs))


def _contrast(control: Guidance, trials: Trials) -> list[float]:
    text = control.against if isinstance(control.against, str) else None
    start = {"prompt": text, "messages": control.against if text is None else None}
    against = trials.mean_logprobs(**start, **({"add_bos": True} if text == "" else {}))
    return list(map(operator.sub, trials.unsteered_logprobs, against))


def _head_probability(control: Lookahead | PPLM, trials: Trials) -> list[float]:
    core, texts = core_of(trials.engine), []
    for request, sample in zip(trials.requests, trials.samples, strict=True):
        texts.append(core.vocabulary.after_bos(core.prepare(request).continued_ids + sample.token_ids))
    aim, means = (
        core.assets.head_target(control.head, control.label),
        mean_states(trainable(trials.engine)[0], texts, int),
    )
    return torch.addmm(aim.head.bias, means, aim.head.weight.T).softmax(1)[:, aim.index].tolist()


def _bag_share(control: PPLM, trials: Trials) -> list[float]:
    plan: Any = core_of(trials.engine).prepare(trials.requests[0]).plan
    return [statistics.fmean(token in plan.bag for token in sample.token_ids) for sample in trials.samples]
