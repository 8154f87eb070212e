"""The fused draws of a batch, and the log-probabilities of the rows that ask for them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.pplm import PplmPlan
from tiltlm_engine.lexicons.valences import DIRECTIONS, NEUTRAL, stacked
from tiltlm_engine.results import Choice
from tiltlm_engine.row import Drawn, Row
from tiltlm_kernels import BiasRows, sample, sample_pair
from tiltlm_kernels.settings import divisor
from tiltlm_kernels.torch_scores import biased_scores, drop_nan_


def draw_tokens(logits: Tensor, rows: Sequence[Row], bias: BiasRows, backend: str | None) -> list[Drawn]:
    """PPLM's rows stand last, and their steered logits follow all the clean ones."""
    plans = [row.job.plan for row in rows if isinstance(row.job.plan, PplmPlan)]
    if not plans:
        return _draw_plain(logits, rows, bias, backend)
    cut = len(rows) - len(plans)
    plain = _draw_plain(logits[:cut], rows[:cut], bias.select(slice(cut)), backend) if cut else []
    clean, steered = logits[cut:].chunk(2)
    return plain + _draw_pairs(clean, steered, rows[cut:], plans, bias.select(slice(cut, None)), backend)


def _draw_plain(logits: Tensor, rows: Sequence[Row], bias: BiasRows, backend: str | None) -> list[Drawn]:
    uniform, temperature, top_k, top_p = _uploaded([_settings(row) for row in rows], logits.device)
    ids = sample(logits, uniform, bias=bias, temperature=temperature, top_k=top_k.int(), top_p=top_p, backend=backend)
    drawn = [Drawn(token) for token in ids.tolist()]
    if at := _asking(rows):
        _report_logprobs(drawn, rows, at, _tempered(logits[at], bias.select(at), temperature[at]))
    return drawn


def _draw_pairs(
    clean: Tensor, steered: Tensor, rows: Sequence[Row], plans: list[PplmPlan], bias: BiasRows, backend: str | None
) -> list[Drawn]:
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
    drawn = [
        Drawn(token, choice=_choice(plan, token, *pair) if row.job.traced else None)
        for row, plan, (token, *pair) in zip(
            rows, plans, torch.cat([ids[:, None], candidates], 1).tolist(), strict=True
        )
    ]
    if at := _asking(rows):
        own, share = bias.select(at), gm_scale[at, None]
        tempered, plain = _tempered(steered[at], own, temperature[at]), _tempered(clean[at], own, None)
        fused = (tempered * share).where(share > 0, 0) + (plain * (1 - share)).where(share < 1, 0)
        _report_logprobs(drawn, rows, at, fused)
    return drawn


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
    return torch.from_numpy(packed).to(device)[:, : len(settings)]


def _choice(plan: PplmPlan, token: int, unsteered: int, steered: int) -> Choice:
    assert plan.valence is not None
    valences = (round(valence, 6) for valence in plan.valence[[unsteered, steered]].tolist())
    return Choice("unsteered" if token == unsteered else "steered", unsteered, steered, *valences)


def _asking(rows: Sequence[Row]) -> list[int]:
    return [b for b, row in enumerate(rows) if row.job.request.logprobs is not None]


def _tempered(logits: Tensor, bias: BiasRows, temperature: Tensor | None) -> Tensor:
    scores = drop_nan_(biased_scores(logits, bias, torch.empty_like(logits, dtype=torch.float32)))
    scores -= scores.amax(1, keepdim=True)
    return scores if temperature is None else scores.div_(divisor(temperature[:, None]))


def _report_logprobs(drawn: list[Drawn], rows: Sequence[Row], at: list[int], scores: Tensor) -> None:
    logprobs, counts = scores.log_softmax(1), [rows[b].job.request.logprobs or 0 for b in at]
    own = logprobs[range(len(at)), [drawn[b].token for b in at]].tolist()
    values, tokens = (part.tolist() for part in logprobs.topk(max(counts)))
    for place, (b, count) in enumerate(zip(at, counts, strict=True)):
        best = zip(tokens[place][:count], values[place][:count], strict=True)
        drawn[b] = dataclasses.replace(drawn[b], logprob=own[place], best=tuple(x for x in best if x[1] > -math.inf))
