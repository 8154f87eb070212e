"""Trains a steering vector: fits it by one of three methods, and scales it to a KL divergence."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tiltlm.engine import Engine, core_of
from tiltlm.training.contrast import TextOrChat, contrast_directions
from tiltlm.training.frozen_model import FrozenModel, TokenisedText, frozen_model
from tiltlm.training.likelihood import MAX_STEPS, PAIRS_PER_STEP, default_steps, fit_directions
from tiltlm.training.texts import calibration_texts, instructed_replies, select_texts
from tiltlm_engine.assets.vectors import Vector
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Integer, Text, check, refuse
from tiltlm_engine.requests.prompt_states import Pool

TARGET_KL = 0.19  # nats a token
MAX_KL_FACTOR = 3  # with few texts in a set, the target KL grows by up to this factor
AMPLE_TEXTS = {"likelihood": 128, "mean": 800, "pca": 800}  # from which it no longer grows
COMMON_SHARE = 0.5  # of c. With none, a chat model refuses or loops; with all, it copies the examples' style
SCALING_ROUNDS = 4

Method = Literal["likelihood", "mean", "pca"]


def train_vector(
    engine: Engine,
    toward: Iterable[TextOrChat] | None = None,
    away: Iterable[TextOrChat] | None = None,
    *,
    method: Method = "likelihood",
    pool: Pool = None,
    toward_prompt: str | None = None,
    away_prompt: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: Callable[[str, int, int], object] | None = None,
) -> Vector:
    """Fit a vector from two sets of texts, or from two instructions to a chat model, and scale it.

    A text may be a chat's turns, of which the default method learns the last: the assistant's reply.
    The methods "mean" and "pca" read each text once, as its tokens' mean or its last token by `pool`. They take
    two sets of one size as pairs. `training["probe"]` then has a `Probe`'s suggested fields.

    `progress` is called with a stage's name, the work done in it, and its total.
    """
    core, seed = core_of(engine), check("seed", seed, Integer, ge=0, le=2**63)
    if not (identity := core.assets.identity):
        raise TiltError("a vector cannot be trained on this model, since it has no list of blocks to steer")
    steps = None if steps is None else check("steps", steps, Integer, ge=1)
    method, pool = check("method", method, Method), check("pool", pool, Pool)
    if method == "likelihood" and pool:
        raise TiltError("pool is for the methods mean and pca")
    if method != "likelihood" and (steps or toward_prompt is not None or away_prompt is not None):
        raise TiltError(f"the method {method} reads two sets of texts once, so it takes no steps and no instructions")

    def counter(stage: str, total: int) -> Callable[[], object]:
        counts = itertools.count(1)
        return lambda: progress and progress(stage, next(counts), total)

    if toward is not None and away is not None and toward_prompt is None and away_prompt is None:
        sides = _as_list("toward", toward), _as_list("away", away)
        if method != "likelihood":
            differences, report = contrast_directions(engine, *sides, method, pool, seed, counter)
            return _scale_differences(engine, differences, report, seed, counter("scaling", SCALING_ROUNDS))
        sets, report = select_texts(engine, *sides, (steps or MAX_STEPS) * PAIRS_PER_STEP, seed), {}
    elif toward_prompt is not None and away_prompt is not None and toward is None and away is None:
        instructions = check("toward_prompt", toward_prompt, Text), check("away_prompt", away_prompt, Text)
        if toward_prompt == away_prompt:
            raise TiltError("the two instructions are the same")
        sets = instructed_replies(engine, instructions, seed, counter)
        report = {"toward_prompt": toward_prompt, "away_prompt": away_prompt}
    else:
        raise TiltError("give either two sets of texts, toward and away, or two instructions")

    steps = steps or default_steps(max(map(len, sets)))
    target_kl = _target_kl(method, min(map(len, sets)))
    with torch.inference_mode(False), torch.no_grad():
        model = frozen_model(engine)
        fitted = fit_directions(model, (identity.layers, identity.width), sets, steps, seed, counter("fitting", steps))
        texts, advance = calibration_texts(engine, seed), counter("scaling", 2 * SCALING_ROUNDS)
        # Each side has its own scale, as one may move the model much more: rudeness does, and civility does not.
        scaled = [x * _find_scale(model, x[None], texts, target_kl, advance) for x in (fitted[1], -fitted[1])]
    directions, opposite = ({i: COMMON_SHARE * fitted[0, i] + u for i, u in enumerate(x) if u.any()} for x in scaled)
    report |= {"examples": list(map(len, sets)), "steps": steps, "divergence": round(target_kl, 3)}
    return Vector(directions, report, identity, opposite=opposite)


def _as_list(name: str, texts: Iterable[TextOrChat]) -> list[TextOrChat]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        refuse(name, "a list of texts", texts)
    return list(texts)


def _scale_differences(
    engine: Engine, differences: Tensor, report: dict[str, Any], seed: int, advance: Callable[[], object]
) -> Vector:
    """Returns the vector of `differences` [layers, H], scaled like a fitted one. The report gains the factor."""
    target_kl = _target_kl(report["method"], min(report["examples"]))
    share = 2 / len(differences)  # where the search starts. Each block's difference includes those of the blocks before
    with torch.inference_mode(False), torch.no_grad():
        model = frozen_model(engine)
        start = differences.to(model.device) * share
        both_ways = torch.stack([start, -start])
        scale = share * _find_scale(model, both_ways, calibration_texts(engine, seed), target_kl, advance)
    directions = {layer: direction * scale for layer, direction in enumerate(differences) if direction.any()}
    report |= {"divergence": round(target_kl, 3), "scale": scale}
    return Vector(directions, report, core_of(engine).assets.identity)


def _target_kl(method: Method, num_examples: int) -> float:
    """Returns the KL divergence to scale to. It is higher with fewer examples, since more of the vector is noise."""
    return TARGET_KL * min(math.sqrt(max(AMPLE_TEXTS[method] / num_examples, 1)), MAX_KL_FACTOR)


def _find_scale(
    model: FrozenModel, table: Tensor, texts: Sequence[TokenisedText], target_kl: float, advance: Callable[[], object]
) -> float:
    """Returns the scale of `table` [vectors, layers, H] at which its mean KL divergence is `target_kl`.

    That makes strength 1 a good setting for any model and attribute. The vectors take turns over the texts.
    """
    rows = [i % len(table) for i in range(len(texts))]
    unsteered, scale = model.logits(texts, rows, table * 0).log_softmax(1), 1.0
    power, previous, factor = 2.0, 0.0, 1.0  # the divergence grows as some power of the scale: at first, the square
    for _ in range(SCALING_ROUNDS):
        steered = model.logits(texts, rows, table * scale).log_softmax(1)
        divergence = float((steered.exp() * (steered - unsteered)).sum(1).mean())
        if not math.isfinite(divergence):
            raise TiltError("the model's hidden states hold NaN or infinity; try --dtype float32")
        divergence = max(divergence, 1e-12)
        if abs(math.log(factor)) > 0.05:
            power = min(max(math.log(divergence / previous) / math.log(factor), 0.5), 4)
        previous, factor = divergence, min((target_kl / divergence) ** (1 / power), 30)
        scale *= factor
        advance()
    return scale
