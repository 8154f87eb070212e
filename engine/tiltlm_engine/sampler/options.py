"""The next tokens of rows that make no draw of their own: beams, and samples whose first tokens must differ."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.results import Drawn
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.sampler.logprobs import best_tokens, lifts_of, tempered
from tiltlm_kernels import BiasRows
from tiltlm_kernels.transfer import download, upload


def list_options(
    logits: Tensor, own: Tensor, rows: Sequence[Row], bias: BiasRows
) -> dict[Row, list[Drawn] | RequestError]:
    """For each such row, the tokens that it may take, best first."""
    options: dict[Row, list[Drawn] | RequestError] = {}
    for b, row in enumerate(rows):
        if row.is_at_unique_token:
            job, at = row.job, slice(b, b + 1)
            if job.first_tokens is None:  # chosen once, since the rows' logits may differ by rounding
                job.first_tokens = _first_tokens(job, logits[at], own[at], bias.select(at))
            message = f"unique_first_token needs {job.request.n} first tokens, and {len(job.first_tokens)} are possible"
            enough = len(job.first_tokens) == job.request.n
            options[row] = [job.first_tokens[row.index]] if enough else RequestError("unique_first_token", message)
    if beams := {b: row for b, row in enumerate(rows) if row.job.is_search and row not in options}:
        places = upload(list(beams), logits.device)
        logprobs = tempered(logits[places], bias.select(places), None).log_softmax(1)
        most = max(considered(row.job) for row in beams.values())
        ids = logprobs.topk(min(most, logprobs.shape[1])).indices
        jobs = [row.job for row in beams.values()]
        options.update(zip(beams.values(), _as_drawn(jobs, ids, logprobs, own[places], None), strict=True))
    return options


def considered(job: Job) -> int:
    """Continuations a step: enough that a full set of beams goes on if every beam could also end."""
    return job.request.num_beams * max(2, 1 + len(job.checkpoint.eos))


def _first_tokens(job: Job, logits: Tensor, own: Tensor, bias: BiasRows) -> list[Drawn]:
    """The best, or a draw without replacement from those that top-k and top-p leave."""
    request = job.request
    temperature = upload([1.0 if job.is_search else request.temperature], logits.device)
    logprobs = tempered(logits, bias, temperature).log_softmax(1)
    values = logprobs[0].double().cpu().numpy()
    ids = np.argsort(-values, kind="stable")[: np.count_nonzero(values > -math.inf)]
    if request.temperature and not job.is_search and len(ids):
        ids = ids[: job.top_k or None]
        shares = np.exp(values[ids] - values[ids[0]])
        ids = np.sort(ids[(shares.cumsum() - shares < request.top_p * shares.sum()) | (request.top_p == 1)])
        noise = np.random.default_rng(job.seed % 2**64).gumbel(size=len(values))
        ids = ids[np.argsort(-(values + noise)[ids], kind="stable")]
    return _as_drawn([job], upload(ids[None, : request.n], logits.device), logprobs, own, temperature)[0]


def _as_drawn(
    jobs: list[Job], ids: Tensor, logprobs: Tensor, own: Tensor, temperature: Tensor | None
) -> list[list[Drawn]]:
    values = logprobs.gather(1, ids)
    lifts = (
        lifts_of(logprobs, own, temperature, ids) if any(job.request.lift for job in jobs) else torch.zeros_like(values)
    )
    top = logprobs.topk(max(job.request.logprobs or 0 for job in jobs))
    drawn = []
    for job, *lists, best_ids, best_values in zip(
        jobs, *download([ids, values, lifts, top.indices, top.values]), strict=True
    ):
        best = best_tokens(best_ids, best_values, job.request.logprobs)
        drawn.append(
            [
                Drawn(token, value, best, None, lift)
                for token, value, lift in zip(*lists, strict=True)
                if value > -math.inf
            ]
        )
    return drawn
