"""Beam search. It keeps, ends and ranks beams as transformers does, by log-probabilities taken after the bias."""

import dataclasses
from collections.abc import Mapping

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.results import Chunk, Completion, Drawn
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.sampler.options import considered

CHUNK_FIELDS = ("text", "token_ids", "token_logprobs", "logprobs", "token_lifts", "finish_reason")


def advance_search(beams: Mapping[Row, list[Drawn]]) -> dict[Row, Row]:
    """The next step's beams, each with its parent; none once the search has ended."""
    first = next(iter(beams))
    job, checkpoint, length = first.job, first.job.checkpoint, len(first.drawn) + 1
    width, found = job.request.num_beams, job.found.setdefault(first.index, [])
    penalty = checkpoint.length_penalty if job.request.length_penalty is None else job.request.length_penalty
    options = ((row.logprob + drawn.logprob, row, drawn) for row, own in beams.items() for drawn in own)
    children: dict[Row, Row] = {}
    for rank, (total, parent, drawn) in enumerate(sorted(options, key=lambda option: -option[0])[: considered(job)]):
        if len(children) == width:
            break
        child = parent.branched()
        if not (ended := child.append(drawn, checkpoint.eos).completion):
            children[child] = parent
        elif rank < width:
            found.append(dataclasses.replace(ended, score=total / length**penalty))
    found[:] = sorted(found, key=_by_score)[:width]
    if len(found) < width or not children:
        return children
    hoped = job.request.max_tokens if checkpoint.early_stopping == "never" and penalty > 0 else length
    may_improve = -next(iter(children)).logprob / hoped**penalty < _by_score(found[-1])
    return children if may_improve and checkpoint.early_stopping is not True else {}


def search_results(job: Job) -> list[Chunk]:
    """Once all of the job's searches have ended. With unique first tokens there is one for each, and it gives one."""
    each = 1 if job.request.unique_first_token else job.request.n
    ranked = sorted((ended for _, found in sorted(job.found.items()) for ended in found[:each]), key=_by_score)
    if not ranked:
        raise RequestError(None, "no token can be taken: every score is NaN or -inf", "no_finite_score")
    if len(ranked) < job.request.n:
        raise RequestError("n", f"n is {job.request.n}, but the controls leave only {len(ranked)} different outputs")
    return [
        Chunk(
            handle=job.handle,
            index=index,
            completion=dataclasses.replace(ended, index=index),
            **{name: getattr(ended, name) for name in CHUNK_FIELDS},
        )
        for index, ended in enumerate(ranked)
    ]


def _by_score(ended: Completion) -> float:
    return -(ended.score or 0)
