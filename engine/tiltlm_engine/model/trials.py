"""Look-ahead's work: run each row's candidates in one pass, score them, and keep the one that is drawn."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tiltlm_engine.controls.lookahead import LookaheadPlan
from tiltlm_engine.heads.batch import HeadBatch
from tiltlm_engine.model.branching import Branching
from tiltlm_engine.model.cache import PAGE, PagedCache
from tiltlm_engine.model.decoder import Decoder
from tiltlm_engine.model.held import Held, Trial
from tiltlm_engine.row import Row
from tiltlm_kernels import BiasRows
from tiltlm_kernels.torch_scores import biased_scores, drop_nan_

Trying = tuple[Row, LookaheadPlan, Held]


def try_candidates(
    decoder: Decoder, cache: PagedCache, rows: Sequence[Trying], logits: Tensor, bias: BiasRows, eos: frozenset[int]
) -> Tensor:
    """The rows' float32 logits with the head's bonus on each candidate, and -inf elsewhere."""
    candidates, device = _candidates(rows, logits, bias), logits.device
    counts = [len(own) for own in candidates]
    owners = [at for at, count in enumerate(counts) for _ in range(count)]
    # An end-of-text token's state says nothing of the text, so the head judges the text as it would stand.
    ends = [token in eos for own in candidates for token in own]
    tokens = torch.tensor([token for own in candidates for token in own], device=device)

    attention = Branching(cache, [held for _, _, held in rows], counts, decoder.windows)
    states = decoder.hidden_states(tokens, attention, slice(None))
    for (_, _, held), *parts in zip(
        rows, candidates, *(x.split(counts) for x in (attention.keys, attention.values, states)), strict=True
    ):
        held.trial = Trial(*parts)

    settings = [
        (len(row.tokens) + 1 - row.job.first_judged, x.control.strength, x.control.softness) for row, x, _ in rows
    ]
    lengths, strengths, softness = logits.new_tensor(settings)[owners].T
    added = 1 - logits.new_tensor(ends)
    sums = torch.stack([held.state_sum for _, _, held in rows])[owners] + added[:, None] * states
    heads = HeadBatch([plan.aim for _, plan, _ in rows if plan.aim], device)
    verdicts = heads.logprobs(sums / (lengths - 1 + added).clamp(min=1)[:, None], owners, softness)
    rescored = torch.full_like(logits, -math.inf)
    rescored[owners, tokens] = logits[owners, tokens] + strengths * lengths * softness * verdicts
    return rescored


def _candidates(rows: Sequence[Trying], logits: Tensor, bias: BiasRows) -> list[list[int]]:
    """Each row's best tokens with its bias, less those too improbable to win. Never none."""
    most = min(max(plan.control.candidates for _, plan, _ in rows), logits.shape[1])
    best = drop_nan_(biased_scores(logits, bias, torch.empty_like(logits))).topk(most)
    chosen = []
    for (row, plan, _), scores, ids in zip(rows, best.values.tolist(), best.indices.tolist(), strict=True):
        control, spread = plan.control, max(row.job.request.temperature, 1)
        floor = scores[0] + spread * math.log(control.cutoff) if control.cutoff else -math.inf
        kept = sum(score >= floor and score > -math.inf for score in scores[: control.candidates])
        chosen.append(ids[:kept] or [0])
    return chosen


def keep_winners(cache: PagedCache, rows: Mapping[Row, Held]) -> dict[Row, Tensor]:
    """Append each row's drawn candidate to its cache, which has the page for it. Gives the winners' states."""
    places, keys, values, states = [], [], [], {}
    for row, held in rows.items():
        assert held.trial
        winner = held.trial.tokens.index(row.tokens[-1])
        places.append((held.pages[held.cached // PAGE], held.cached % PAGE))
        keys.append(held.trial.keys[winner])
        values.append(held.trial.values[winner])
        states[row] = held.trial.states[winner]
        held.cached, held.state_sum, held.trial = held.cached + 1, held.state_sum + states[row], None
    pages, offsets = torch.tensor(places, device=cache.keys.device).T
    cache.write(slice(None), pages, offsets, torch.stack(keys), torch.stack(values))
    return states
