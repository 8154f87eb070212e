"""Logprobs of sampled tokens and of ranked candidates, and their lifts: steered minus unsteered logprob."""

import math

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.executor import apply_temperature_, tempered_scores
from tiltlm_engine.outputs import TokenLogprobs
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.sequence import Sequence
from tiltlm_engine.requests.step_outputs import GroupLogits
from tiltlm_kernels.transfer import download, upload


def gather_logprobs(
    requests: list[Request], token_ids: Tensor, logprobs: Tensor, raw_logits: Tensor, temperature: Tensor | None
) -> list[Tensor]:
    """For `token_ids` [B, any]: those ids, their logprobs, their lifts over `raw_logits`, and the top-k."""
    values = logprobs.gather(1, token_ids)
    lifts = torch.zeros_like(values)
    if any(request.lift for request in requests):
        # Normalised over the same tokens, or a control that drops some would seem to lift all the others.
        unsteered = apply_temperature_(raw_logits.float().where(logprobs > -math.inf, -math.inf), temperature)
        lifts = (values - unsteered.log_softmax(1).gather(1, token_ids)).nan_to_num()
    return [token_ids, values, lifts, *logprobs.topk(max(request.logprobs or 0 for request in requests))]


def to_token_logprobs(requests: list[Request], arrays: list[np.ndarray]) -> list[list[TokenLogprobs]]:
    """Each row's tokens, from the downloaded results of `gather_logprobs`."""
    rows = []
    for request, ids, values, lifts, top_values, top_ids in zip(requests, *(x.tolist() for x in arrays), strict=True):
        top = tuple([x for x in zip(top_ids[: request.logprobs or 0], top_values, strict=False) if x[1] > -math.inf])
        rows.append([TokenLogprobs(x, value, top, lift) for x, value, lift in zip(ids, values, lifts, strict=True)])
    return rows


def beam_candidates(requests: list[PreparedRequest], inputs: GroupLogits) -> list[list[TokenLogprobs]]:
    """Each beam's likeliest next tokens, best first."""
    logprobs = tempered_scores(inputs.logits, inputs.bias, None).log_softmax(1)
    token_ids = logprobs.topk(min(max(x.num_beam_candidates for x in requests), logprobs.shape[1])).indices
    return _download_logprobs([request.params for request in requests], token_ids, logprobs, inputs.raw_logits, None)


def unique_first_token(sequence: Sequence, inputs: GroupLogits, row: slice) -> TokenLogprobs:
    """The sequence's first token. All `n` are chosen once, from this row, since siblings' logits may round apart."""
    request, n = sequence.request, sequence.request.params.n
    if request.first_tokens is None:
        request.first_tokens = _choose_distinct_first_tokens(request, inputs, row)
    if (possible := len(request.first_tokens)) < n:
        message = f"unique_first_token needs {n} first tokens, and {possible} are possible"
        raise RequestError("unique_first_token", message)
    return request.first_tokens[sequence.index]


def _choose_distinct_first_tokens(request: PreparedRequest, inputs: GroupLogits, row: slice) -> list[TokenLogprobs]:
    """A different first token for each of the request's `n` outputs: the likeliest, or a Gumbel top-n sample."""
    params, device = request.params, inputs.logits.device
    temperature = upload([1.0 if request.uses_beams else params.temperature], device)
    logprobs = tempered_scores(inputs.logits[row], inputs.bias.select(row), temperature).log_softmax(1)
    values = logprobs[0].double().cpu().numpy()
    ids = np.argsort(-values, kind="stable")[: np.count_nonzero(values > -math.inf)]
    if params.temperature and not request.uses_beams and len(ids):
        ids = ids[: request.top_k or None]
        probs = np.exp(values[ids] - values[ids[0]])
        in_top_p = (probs.cumsum() - probs < params.top_p * probs.sum()) | (params.top_p == 1)
        ids = np.sort(ids[in_top_p & (probs >= params.min_p)])
        noise = np.random.default_rng(request.seed % 2**64).gumbel(size=len(values))
        ids = ids[np.argsort(-(values + noise)[ids], kind="stable")]
    chosen = upload(ids[None, : params.n], device)
    return _download_logprobs([params], chosen, logprobs, inputs.raw_logits[row], temperature)[0]


def _download_logprobs(
    requests: list[Request], token_ids: Tensor, logprobs: Tensor, raw_logits: Tensor, temperature: Tensor | None
) -> list[list[TokenLogprobs]]:
    """Downloads each row's candidates, without those whose probability is 0."""
    arrays = download(gather_logprobs(requests, token_ids, logprobs, raw_logits, temperature))
    return [[token for token in row if token.logprob > -math.inf] for row in to_token_logprobs(requests, arrays)]
