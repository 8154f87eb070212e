"""One fused draw for a batch, and the log-probabilities of the rows that ask for them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.row import Drawn, Row
from tiltlm_kernels import BiasRows, sample
from tiltlm_kernels.settings import divisor
from tiltlm_kernels.torch_scores import biased_scores, drop_nan_


def draw_tokens(logits: Tensor, rows: Sequence[Row], bias: BiasRows, backend: str | None) -> list[Drawn]:
    settings = [
        (row.random.random(dtype=np.float32), row.job.request.temperature, row.job.top_k, row.job.request.top_p)
        for row in rows
    ]
    # One upload. Each setting starts on 16 bytes, since Triton compiles anew for another alignment.
    packed = np.zeros((4, len(rows) + -len(rows) % 4), np.float32)
    packed[:, : len(rows)] = np.transpose(settings)
    uniform, temperature, top_k, top_p = torch.from_numpy(packed).to(logits.device)[:, : len(rows)]
    ids = sample(logits, uniform, bias=bias, temperature=temperature, top_k=top_k.int(), top_p=top_p, backend=backend)
    drawn = [Drawn(token) for token in ids.tolist()]

    asking = {b: row.job.request.logprobs for b, row in enumerate(rows) if row.job.request.logprobs is not None}
    if asking:
        at = torch.tensor(list(asking), device=logits.device)
        asked = logits[at]
        scores = drop_nan_(biased_scores(asked, bias.select(at), torch.empty_like(asked, dtype=torch.float32)))
        logprobs = scores.sub_(scores.amax(1, keepdim=True)).div_(divisor(temperature[at, None])).log_softmax(1)
        own = logprobs.gather(1, ids[at, None].clamp(min=0))[:, 0].tolist()
        values, tokens = (part.tolist() for part in logprobs.topk(max(asking.values())))
        for place, (b, count) in enumerate(asking.items()):
            best = zip(tokens[place][:count], values[place][:count], strict=True)
            drawn[b] = Drawn(drawn[b].token, own[place], tuple(pair for pair in best if pair[1] > -math.inf))
    return drawn
