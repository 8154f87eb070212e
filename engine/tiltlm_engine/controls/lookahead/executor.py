"""Look-ahead's work: run each row's candidates in one pass, score them, and keep the one that is drawn."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.lookahead.attention import Branching
from tiltlm_engine.controls.lookahead.control import LookaheadPlan
from tiltlm_engine.kv_cache.pages import PAGE, PagedCache
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.requests.slots import Held, Trial
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.torch_scores import biased_scores, drop_nan_
from tiltlm_kernels.transfer import upload

Trying = tuple[Row, LookaheadPlan, Held]


def try_candidates(
    decoder: Decoder, cache: PagedCache, rows: Sequence[Trying], logits: Tensor, bias: BiasRows, eos: frozenset[int]
) -> Tensor:
    """The rows' float32 logits with the head's bonus on each candidate, and -inf elsewhere."""
    logits = _without_repeats(rows, logits)
    (ids, likely), device = _candidates(rows, logits, bias), logits.device
    # Dropping the unlikely ones saves a CPU much work. On a GPU, counting them would cost a wait.
    wanted = [min(plan.control.candidates, ids.shape[1]) for _, plan, _ in rows]
    counts = likely.sum(1).clamp_(min=1).tolist() if logits.is_cpu else wanted
    owners, ranks = upload([(at, rank) for at, count in enumerate(counts) for rank in range(count)], device).T
    tokens = ids[owners, ranks]

    attention = Branching(cache, [held for _, _, held in rows], counts, decoder.windows)
    states = decoder.hidden_states(tokens, attention, slice(None))
    for (_, _, held), *parts in zip(
        rows, *(x.split(counts) for x in (tokens, attention.keys, attention.values, states)), strict=True
    ):
        held.trial = Trial(*parts)

    settings = [
        (len(row.tokens) + 1 - row.job.first_judged, x.control.strength, x.control.softness) for row, x, _ in rows
    ]
    lengths, strengths, softness = upload(settings, device, torch.float32)[owners].T
    # An end-of-text token's state says nothing of the text, so the head judges the text as it would stand.
    added = (tokens[:, None] != upload(list(eos), device, torch.int64)).all(1).float()
    sums = torch.stack([held.state_sum for _, _, held in rows])[owners] + added[:, None] * states
    heads = HeadBatch([plan.aim for _, plan, _ in rows if plan.aim], device)
    verdicts = heads.logprobs(sums / (lengths - 1 + added).clamp(min=1)[:, None], owners, softness)
    scores = (logits[owners, tokens] + strengths * lengths * softness * verdicts).where(
        likely[owners, ranks], -math.inf
    )
    return torch.full_like(logits, -math.inf).index_put_((owners, tokens), scores)


def _without_repeats(rows: Sequence[Trying], logits: Tensor) -> Tensor:
    """A head likes a good phrase as much each time, and the cutoff would drop the ways out of a loop."""
    repeats = [
        (at, second)
        for at, (row, _, _) in enumerate(rows)
        for first, second in itertools.pairwise(row.tokens[len(row.job.prompt_ids) :])
        if first == row.tokens[-1]
    ]
    if not repeats:
        return logits
    owners, tokens = upload(repeats, logits.device).T
    costs = upload([-rows[at][1].control.pair_penalty for at, _ in repeats], logits.device, logits.dtype)
    return logits.index_put((owners, tokens), costs, accumulate=True)


def _candidates(rows: Sequence[Trying], logits: Tensor, bias: BiasRows) -> tuple[Tensor, Tensor]:
    """Each row's best tokens with its bias, best first, and which of them are probable enough to win."""
    most = min(max(plan.control.candidates for _, plan, _ in rows), logits.shape[1])
    scores, ids = drop_nan_(biased_scores(logits, bias, torch.empty_like(logits))).topk(most)
    settings = [(x.control.candidates, x.control.cutoff, max(row.job.request.temperature, 1)) for row, x, _ in rows]
    counts, cutoffs, spreads = upload(settings, logits.device, torch.float32).T[:, :, None]
    likely = (scores >= scores[:, :1] + spreads * cutoffs.log()) & (scores > -math.inf)
    return ids, likely & (torch.arange(most, device=logits.device) < counts)


def keep_winners(cache: PagedCache, rows: Mapping[Row, Held]) -> dict[Row, Tensor]:
    """Append each row's drawn candidate to its cache, which has the page for it. Gives the winners' states."""
    trials = [held.trial for held in rows.values() if held.trial]
    sizes = [len(trial.tokens) for trial in trials]
    settings = [
        (row.tokens[-1], held.pages[held.cached // PAGE], held.cached % PAGE, first)
        for (row, held), first in zip(rows.items(), itertools.accumulate(sizes, initial=0), strict=False)
    ]
    drawn, pages, offsets, firsts = upload(settings, cache.keys.device).T
    tried = pad_sequence([trial.tokens for trial in trials], batch_first=True, padding_value=-1)
    winners = (tried == drawn[:, None]).int().argmax(1) + firsts
    keys, values, states = (
        torch.cat(parts)[winners] for parts in zip(*((x.keys, x.values, x.states) for x in trials), strict=True)
    )
    cache.write(slice(None), pages, offsets, keys, values)
    sums = torch.stack([held.state_sum for held in rows.values()]) + states
    for held, own in zip(rows.values(), sums, strict=True):
        held.cached, held.state_sum, held.trial = held.cached + 1, own, None
    return dict(zip(rows, states, strict=True))
