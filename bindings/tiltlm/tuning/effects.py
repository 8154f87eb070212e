"""Measures a control's effect on each sample by the control's objective, for when no classifier can judge."""

import functools
import operator
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tiltlm.engine import core_of
from tiltlm.evaluation.judge import SENTIMENTS
from tiltlm.training.frozen_model import frozen_model
from tiltlm.training.heads import mean_hidden_states
from tiltlm.tuning.trials import Trials
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.controls.builtin import PPLM, BiasControl, Guidance, Lookahead, Steer, Valence

MIN_BIAS = -20.0  # stands for a ban, which unsteered text may break
Measure = Callable[[Any, Trials], list[float]]


def sentiment_of(control: Any) -> str | None:
    """Returns the sentiment that the control steers toward, or None if it has another goal."""
    if isinstance(control, Valence | Steer):
        label = control.target
    else:
        label = str(control.label).lower() if isinstance(control, Lookahead | PPLM) else None
    return label if label in SENTIMENTS else None


def effect_measure(control: Any) -> tuple[str, Measure]:
    """Returns a description of the measure that suits this control, and the function that computes it."""
    if isinstance(control, BiasControl):
        return "the mean bias of a token, at the given strength", _mean_bias
    if isinstance(control, Steer):
        return "how much likelier the vector makes a token, in nats", _vector_logprob_gain
    if isinstance(control, Guidance):
        return (
            "how much likelier a token is after the prompt than after the other text, in nats",
            _guidance_logprob_gain,
        )
    if isinstance(control, Lookahead) or (isinstance(control, PPLM) and control.has_head):
        return "the head's probability of the label", _head_label_probs
    if isinstance(control, PPLM):
        return "the share of tokens that are in the bag", _fraction_in_bag
    raise TiltError(f"{type(control).__name__} has no measure of its own; give --classifier and --judge-label")


def _mean_bias(control: BiasControl, trials: Trials) -> list[float]:
    """Returns, for each sample, the mean bias that the control gives to its tokens."""
    row = functools.lru_cache(1)(lambda scope: (control.strength * control.bias_row(scope)).clamp(min=MIN_BIAS))
    scopes = (core_of(trials.engine).prepare(request).scope for request in trials.requests)
    biases = (row(scope if control.reads_prompt else replace(scope, prompt=None)) for scope in scopes)
    return [float(bias[sample.token_ids].mean()) for bias, sample in zip(biases, trials.samples, strict=True)]


def _vector_logprob_gain(control: Steer, trials: Trials) -> list[float]:
    """Returns each sample's mean token logprob with the steering vector, minus that without it."""
    return list(map(operator.sub, trials.mean_logprobs(control), trials.unsteered_logprobs))


def _guidance_logprob_gain(control: Guidance, trials: Trials) -> list[float]:
    """Returns each sample's mean logprob after its prompt, minus that after the guidance's negative prompt."""
    text = control.against if isinstance(control.against, str) else None
    prompt_fields = {"prompt": text, "messages": control.against if text is None else None}
    against = trials.mean_logprobs(**prompt_fields, **({"add_bos": True} if text == "" else {}))
    return list(map(operator.sub, trials.unsteered_logprobs, against))


def _head_label_probs(control: Lookahead | PPLM, trials: Trials) -> list[float]:
    """Returns the probability that the control's classifier head gives its target label, for each sample."""
    core, texts = core_of(trials.engine), []
    for request, sample in zip(trials.requests, trials.samples, strict=True):
        texts.append(core.vocabulary.with_bos(core.prepare(request).continued_ids + sample.token_ids))
    target = core.assets.head_target(control.head, control.label)
    means = mean_hidden_states(frozen_model(trials.engine), texts, lambda num_tokens: None)
    return torch.addmm(target.head.bias, means, target.head.weight.T).softmax(1)[:, target.index].tolist()


def _fraction_in_bag(control: PPLM, trials: Trials) -> list[float]:
    """Returns the fraction of each sample's tokens that are in the bag of words that PPLM steers toward."""
    plan: Any = core_of(trials.engine).prepare(trials.requests[0]).plan
    return [statistics.fmean(token in plan.bag for token in sample.token_ids) for sample in trials.samples]
