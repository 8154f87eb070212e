"""The fused draws of a batch, and the log-probabilities of the rows that ask for them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.lexicons.valences import DIRECTIONS, NEUTRAL, stacked
from tiltlm_engine.controls.pplm.control import PplmPlan
from tiltlm_engine.requests.results import Choice, Drawn
from tiltlm_engine.requests.sample import Row
from tiltlm_kernels import BiasRows, sample, sample_pair
from tiltlm_kernels.sampling.settings import divisor
from tiltlm_kernels.sampling.torch_scores import biased_scores, drop_nan_
from tiltlm_kernels.transfer import download, upload


def draw_tokens(logits: Tensor, own: Tensor, rows: Sequence[Row], bias: BiasRows, backend: str | None) -> list[Drawn]:
    """PPLM's rows stand last, and their steered logits follow all the clean ones.

    `own` are the model's logits before anything changed them, and matter only to rows that ask for their lift.
    """
    plans = [row.job.plan for row in rows if isinstance(row.job.plan, PplmPlan)]
    cut, parts = len(rows) - len(plans), []
    if cut:
        parts.append((rows[:cut], _draw_plain(logits[:cut], own, rows[:cut], bias.select(slice(cut)), backend)))
    if plans:
        clean, steered = logits[cut:].chunk(2)
        pairs = _draw_pairs(clean, steered, own[cut:], rows[cut:], plans, bias.select(slice(cut, None)), backend)
        parts.append((rows[cut:], pairs))
    read = iter(download([tensor for _, tensors in parts for tensor in tensors]))  # a step's one wait for the device
    return [drawn for some, tensors in parts for drawn in _unpacked(some, *(next(read) for _ in tensors))]


def _draw_plain(logits: Tensor, own: Tensor, rows: Sequence[Row], bias: BiasRows, backend: str | None) -> list[Tensor]:
    """The tokens [rows, 1], and the log-probabilities if any row asks."""
    uniform, temperature, top_k, top_p = _uploaded([_settings(row) for row in rows], logits.device)
    ids = sample(logits, uniform, bias=bias, temperature=temperature, top_k=top_k.int(), top_p=top_p, backend=backend)
    if (at := _asking(rows, logits.device)) is None:
        return [ids[:, None]]
    scores = tempered(logits[at], bias.select(at), temperature[at])
    return [ids[:, None], *_reports(rows, ids[at], scores, own[at], temperature[at])]


def _draw_pairs(
    clean: Tensor,
    steered: Tensor,
    own: Tensor,
    rows: Sequence[Row],
    plans: list[PplmPlan],
    bias: BiasRows,
    backend: str | None,
) -> list[Tensor]:
    """As above, with both candidates after each token."""
    settings = [_pair_settings(row, plan) for row, plan in zip(rows, plans, strict=True)]
    first, temperature, top_k, top_p, second, gm_scale, direction, min_change = _uploaded(settings, clean.device)
    # A row with no lexicon always keeps its steered candidate, so any valences will do for it.
    spare = next((plan.valence for plan in plans if plan.valence is not None), torch.full((clean.shape[1],), NEUTRAL))
    valence = stacked([spare if plan.valence is None else plan.valence for plan in plans], clean.device)
    candidates = torch.empty(len(rows), 2, dtype=torch.int64, device=clean.device)
    ids = sample_pair(
        clean,
        steered,
        torch.stack([first, second], 1),
        gm_scale=gm_scale,
        valence=valence,
        direction=direction,
        min_change=min_change,
        bias=bias,
        temperature=temperature,
        top_k=top_k.int(),
        top_p=top_p,
        candidates=candidates,
        backend=backend,
    )
    tokens = torch.cat([ids[:, None], candidates], 1)
    if (at := _asking(rows, clean.device)) is None:
        return [tokens]
    bias, share = bias.select(at), gm_scale[at, None]
    moved, plain = tempered(steered[at], bias, temperature[at]), tempered(clean[at], bias, None)
    fused = (moved * share).where(share > 0, 0) + (plain * (1 - share)).where(share < 1, 0)
    return [tokens, *_reports(rows, ids[at], fused, own[at], temperature[at])]


def _unpacked(rows: Sequence[Row], tokens: list[list[int]], *logprobs: list[Any]) -> list[Drawn]:
    drawn, reports = [], zip(*logprobs, strict=True)
    for row, (token, *pair) in zip(rows, tokens, strict=True):
        plan, count = row.job.plan, row.job.request.logprobs
        choice = _choice(plan, token, *pair) if isinstance(plan, PplmPlan) and row.job.traced else None
        logprob, lift, values, ids = next(reports) if _asks(row) else (0.0, 0.0, (), ())
        best = best_tokens(ids, values, count)
        overruled = bool(pair) and token != pair[1]  # a threshold kept the unsteered candidate
        drawn.append(Drawn(token, logprob, best, choice, 0.0 if overruled else lift))
    return drawn


def best_tokens(ids: Sequence[int], logprobs: Sequence[float], count: int | None) -> tuple[tuple[int, float], ...]:
    """As many as a request asks for, less those that cannot be drawn."""
    return tuple(x for x in zip(ids[:count], logprobs[:count], strict=True) if x[1] > -math.inf) if count else ()


def _settings(row: Row) -> tuple[Any, ...]:
    return row.random.random(dtype=np.float32), row.job.request.temperature, row.job.top_k, row.job.request.top_p


def _pair_settings(row: Row, plan: PplmPlan) -> tuple[Any, ...]:
    """The unsteered candidate takes the number that a plain row would. A threshold needs an independent one too."""
    settings, control = _settings(row), plan.control
    if not control.threshold:
        return *settings, settings[0], control.gm_scale, 1, -math.inf
    second = row.second_random.random(dtype=np.float32)
    return *settings, second, control.gm_scale, DIRECTIONS[str(plan.target)], control.min_valence_change


def _uploaded(settings: list[tuple[Any, ...]], device: torch.device) -> Tensor:
    """[settings, rows] in one upload. Each starts on 16 bytes, since Triton compiles anew for another alignment."""
    packed = np.zeros((len(settings[0]), len(settings) + -len(settings) % 4), np.float32)
    packed[:, : len(settings)] = np.transpose(settings)
    return upload(packed, device)[:, : len(settings)]


def _choice(plan: PplmPlan, token: int, unsteered: int, steered: int) -> Choice:
    assert plan.valence is not None
    valences = (round(valence, 6) for valence in plan.valence[[unsteered, steered]].tolist())
    return Choice("unsteered" if token == unsteered else "steered", unsteered, steered, *valences)


def _asks(row: Row) -> bool:
    return row.job.request.logprobs is not None or row.job.request.lift


def _asking(rows: Sequence[Row], device: torch.device) -> Tensor | None:
    places = [b for b, row in enumerate(rows) if _asks(row)]
    return upload(places, device) if places else None


def tempered(logits: Tensor, bias: BiasRows, temperature: Tensor | None) -> Tensor:
    return _temper_(biased_scores(logits, bias, torch.empty_like(logits, dtype=torch.float32)), temperature)


def _temper_(scores: Tensor, temperature: Tensor | None) -> Tensor:
    drop_nan_(scores)
    scores -= scores.amax(1, keepdim=True)
    return scores if temperature is None else scores.div_(divisor(temperature[:, None]))


def _reports(rows: Sequence[Row], drawn: Tensor, scores: Tensor, own: Tensor, temperature: Tensor) -> list[Tensor]:
    """The drawn tokens' log-probabilities and lifts, and the best tokens' log-probabilities and ids."""
    logprobs, most = scores.log_softmax(1), max(row.job.request.logprobs or 0 for row in rows)
    at = drawn.clamp(min=0)[:, None]
    chosen = logprobs.gather(1, at)
    lifts = lifts_of(logprobs, own, temperature, at) if any(row.job.request.lift for row in rows) else chosen
    return [chosen[:, 0], lifts[:, 0], *logprobs.topk(most)]


def lifts_of(logprobs: Tensor, own: Tensor, temperature: Tensor | None, ids: Tensor) -> Tensor:
    """Among the same tokens: otherwise look-ahead would seem to lift all its candidates, by dropping the rest."""
    plain = _temper_(own.float().where(logprobs > -math.inf, -math.inf), temperature)
    return (logprobs.gather(1, ids) - plain.log_softmax(1).gather(1, ids)).nan_to_num()
