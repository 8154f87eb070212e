"""What the sampler has ready for some rows' draw, and what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tiltlm_kernels import BiasRows
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.sampling.settings import Sampling, divisor
from tiltlm_kernels.sampling.torch_scores import biased_scores, drop_nan_


@dataclass(frozen=True)
class Outcome:
    ids: Tensor  # [R]
    scores: Callable[[Tensor], Tensor]  # for the rows at these places: the scores whose softmax is reported
    notes: Tensor | None = None  # [R, any] integers, which come to the host with the tokens


@dataclass(frozen=True)
class Draw:
    logits: Tensor  # [R, width]
    second: Tensor | None  # the same shape, if the executor gave second logits
    bias: BiasRows
    uniforms: Tensor  # [R, 2]; the second is there only if the row's plan asks for it
    sampling: Sampling
    backend: str | None

    def plain(self) -> Outcome:
        """The fused draw. Its arguments were checked with their requests, so it goes straight to the back end."""
        backend = load_backend(self.backend, self.logits.device)
        ids = backend.sample(self.logits, self.uniforms[:, 0].contiguous(), self.bias, self.sampling)
        return Outcome(ids, lambda at: tempered(self.logits[at], self.bias.select(at), self.sampling.temperature[at]))


def tempered(logits: Tensor, bias: BiasRows, temperature: Tensor | None) -> Tensor:
    return temper_(biased_scores(logits, bias, torch.empty_like(logits, dtype=torch.float32)), temperature)


def temper_(scores: Tensor, temperature: Tensor | None) -> Tensor:
    drop_nan_(scores)
    scores -= scores.amax(1, keepdim=True)
    return scores if temperature is None else scores.div_(divisor(temperature[:, None]))
