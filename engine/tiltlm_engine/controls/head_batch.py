"""The classifier heads of a batch's rows, applied in one matmul."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.assets.heads import HeadTarget
from tiltlm_engine.models.graphs import GraphInput, coarse_bucket
from tiltlm_kernels.transfer import upload


class HeadBatch(GraphInput):
    def __init__(self, targets: Sequence[HeadTarget], device: torch.device, padded: bool = False) -> None:
        """Concatenates the distinct heads' weights. `padded` rounds the class count up, to need few CUDA graphs."""
        heads = list(dict.fromkeys(target.head for target in targets))
        starts = dict(zip(heads, itertools.accumulate((len(head.labels) for head in heads), initial=0), strict=False))
        weight = torch.cat([head.weight for head in heads])
        weight = F.pad(weight, (0, 0, 0, coarse_bucket(len(weight)) - len(weight) if padded else 0))
        bias = torch.full((len(targets), len(weight)), -math.inf)  # -inf hides other heads' classes from a row
        for row, target in enumerate(targets):
            bias[row, starts[target.head] :][: len(target.head.labels)] = target.head.bias
        self._weight, self._bias = upload(weight, device), upload(bias, device)
        self._labels = upload([[starts[target.head] + target.index] for target in targets], device)

    def label_logprobs(self, means: Tensor, rows: Tensor, temperature: Tensor) -> Tensor:
        """The logprob of the target label for each mean hidden state [N, H], where `rows` [N] selects its head."""
        logprobs = torch.addmm(self._bias[rows], means, self._weight.T).div_(temperature[:, None]).log_softmax(1)
        return logprobs.gather(1, self._labels[rows])[:, 0]

    def loss_gradient(self, means: Tensor) -> Tensor:
        """The gradient of each row's cross-entropy with respect to its mean hidden state [B, H]."""
        probs = torch.addmm(self._bias, means, self._weight.T).softmax(1)
        return probs.scatter_(1, self._labels, probs.gather(1, self._labels) - 1) @ self._weight
