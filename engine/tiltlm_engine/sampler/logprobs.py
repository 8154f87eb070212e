"""Log-probabilities and lifts, for the rows that ask for them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.controls.draw import temper_
from tiltlm_engine.requests.request import Request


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
