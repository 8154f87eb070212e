"""Attention, forward and backward, within whole texts that need no cache. Training runs through it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.models.attention import masked_attention, ragged, visible
from tiltlm_engine.models.decoder import Scoring
from tiltlm_engine.models.gradients import TracedAttend
from tiltlm_kernels.layers import Pullback
from tiltlm_kernels.transfer import upload


class TextAttention(TracedAttend):
    """The texts' tokens lie end to end. It cannot trace in inference mode."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        counts, steps = np.array(lengths)[:, None], np.arange(max(lengths))
        self.positions, self._steps = upload(ragged(counts[:, 0])[1], device), upload(steps, device)
        # [R, L]: a text is padded with its own last token, which no real one sees there.
        self._places = upload(counts.cumsum()[:, None] - counts + np.minimum(steps, counts - 1), device)
        self._real = upload(np.flatnonzero(steps < counts), device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        mask, padded = visible(self._steps, self._steps[:, None], scoring.window), (x[self._places] for x in (q, k, v))
        queries, keys, values = (x.transpose(1, 2) for x in padded)
        out = masked_attention(queries, keys, values, mask, scoring)
        return out.transpose(1, 2).flatten(0, 1)[self._real].flatten(1)

    def traced(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Pullback]:
        joined = torch.cat([q, k, v], 1).float().requires_grad_()
        with torch.enable_grad():
            queries, keys, values = joined.split([x.shape[1] for x in (q, k, v)], 1)
            out = self(layer, queries, keys, values, scoring)
        return out.detach().to(q.dtype), lambda grad: torch.autograd.grad(out, joined, grad.float())[0].to(grad.dtype)
