"""Log-probabilities and lifts: for the rows that ask, and for those that rank tokens by them and make no draw."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.executor import temper_, tempered
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.sample import Sample
from tiltlm_kernels import BiasRows
from tiltlm_kernels.transfer import download, upload


def report_tensors(
    requests: Sequence[Request], ids: Tensor, logprobs: Tensor, own: Tensor, temperature: Tensor | None
) -> list[Tensor]:
    """For some tokens `ids` [R, any] of each row. `own` are the model's logits, before anything changed them."""
    values = logprobs.gather(1, ids)
    lifts = torch.zeros_like(values)
    if any(request.lift for request in requests):
        # Among the same tokens: otherwise a control that drops some would seem to lift all the others.
        plain = temper_(own.float().where(logprobs > -math.inf, -math.inf), temperature)
        lifts = (values - plain.log_softmax(1).gather(1, ids)).nan_to_num()
    return [ids, values, lifts, *logprobs.topk(max(request.logprobs or 0 for request in requests))]


def read_reports(requests: Sequence[Request], arrays: Sequence[np.ndarray]) -> list[list[Drawn]]:
    """From `report_tensors`, once they are on the host."""
    reports = []
    for request, ids, values, lifts, best_values, best_ids in zip(requests, *(x.tolist() for x in arrays), strict=True):
        pairs = zip(best_ids[: request.logprobs or 0], best_values, strict=False)
        best = tuple([pair for pair in pairs if pair[1] > -math.inf])
        reports.append([Drawn(x, value, best, None, lift) for x, value, lift in zip(ids, values, lifts, strict=True)])
    return reports


def beam_options(searches: Sequence[PreparedRequest], logits: Tensor, own: Tensor, bias: BiasRows) -> list[list[Drawn]]:
    """For each row, the tokens that it may take, best first."""
    logprobs = tempered(logits, bias, None).log_softmax(1)
    ids = logprobs.topk(min(max(map(considered, searches)), logprobs.shape[1])).indices
    return _possible([prepared.request for prepared in searches], ids, logprobs, own, None)


def considered(prepared: PreparedRequest) -> int:
    """Continuations a step: enough that a full set of beams goes on if every beam could also end."""
    return prepared.request.num_beams * max(2, 1 + len(prepared.checkpoint.eos | prepared.ends))


def unique_token(sample: Sample, logits: Tensor, own: Tensor, bias: BiasRows) -> Drawn:
    """From the sample's one row."""
    prepared, wanted = sample.prepared, sample.prepared.request.n
    if prepared.first_tokens is None:  # chosen once, since the rows' logits may differ by rounding
        prepared.first_tokens = _first_tokens(prepared, logits, own, bias)
    if (possible := len(prepared.first_tokens)) < wanted:
        message = f"unique_first_token needs {wanted} first tokens, and {possible} are possible"
        raise RequestError("unique_first_token", message)
    return prepared.first_tokens[sample.index]


def _first_tokens(prepared: PreparedRequest, logits: Tensor, own: Tensor, bias: BiasRows) -> list[Drawn]:
    """The best, or a draw without replacement from those that top-k, top-p and min-p leave."""
    request = prepared.request
    temperature = upload([1.0 if prepared.is_search else request.temperature], logits.device)
    logprobs = tempered(logits, bias, temperature).log_softmax(1)
    values = logprobs[0].double().cpu().numpy()
    ids = np.argsort(-values, kind="stable")[: np.count_nonzero(values > -math.inf)]
    if request.temperature and not prepared.is_search and len(ids):
        ids = ids[: prepared.top_k or None]
        shares = np.exp(values[ids] - values[ids[0]])
        in_top_p = (shares.cumsum() - shares < request.top_p * shares.sum()) | (request.top_p == 1)
        ids = np.sort(ids[in_top_p & (shares >= request.min_p)])
        noise = np.random.default_rng(prepared.seed % 2**64).gumbel(size=len(values))
        ids = ids[np.argsort(-(values + noise)[ids], kind="stable")]
    return _possible([request], upload(ids[None, : request.n], logits.device), logprobs, own, temperature)[0]


def _possible(
    requests: list[Request], ids: Tensor, logprobs: Tensor, own: Tensor, temperature: Tensor | None
) -> list[list[Drawn]]:
    reports = read_reports(requests, download(report_tensors(requests, ids, logprobs, own, temperature)))
    return [[drawn for drawn in row if drawn.logprob > -math.inf] for row in reports]
