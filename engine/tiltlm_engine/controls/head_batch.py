"""The heads of a batch's rows, applied in one product."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.assets.heads.head import Aim
from tiltlm_engine.controls.executor import RowSpec
from tiltlm_engine.models.graphs import GraphInput, coarse_bucket
from tiltlm_kernels.transfer import upload


class HeadBatch(GraphInput):
    """The distinct heads stand side by side, and a row sees only the classes of its own."""

    def __init__(self, aims: Sequence[Aim], device: torch.device, padded: bool = False) -> None:
        """With `padded`, few batches differ in their number of classes."""
        heads = list(dict.fromkeys(aim.head for aim in aims))
        starts = dict(zip(heads, itertools.accumulate((len(head.labels) for head in heads), initial=0), strict=False))
        weight = torch.cat([head.weight for head in heads])
        self._weight = upload(
            F.pad(weight, (0, 0, 0, coarse_bucket(len(weight)) - len(weight) if padded else 0)), device
        )
        bias = torch.full((len(aims), len(self._weight)), -math.inf)
        for row, aim in enumerate(aims):
            bias[row, starts[aim.head] :][: len(aim.head.labels)] = aim.head.bias
        self._bias = upload(bias, device)
        self._labels = upload([[starts[aim.head] + aim.index] for aim in aims], device)

    @classmethod
    def of_rows(cls, specs: Sequence[RowSpec], device: torch.device, padded: bool = False) -> "HeadBatch":
        """A row with no head takes another's."""
        spare = next(spec.plan.aim for spec in specs if spec.plan.aim)
        return cls([spec.plan.aim or spare for spec in specs], device, padded)

    def logprobs(self, means: Tensor, rows: Tensor, softness: Tensor) -> Tensor:
        """Of the label, for mean states [len(rows), H] that belong to these rows. `softness` divides the logits."""
        logprobs = torch.addmm(self._bias[rows], means, self._weight.T).div_(softness[:, None]).log_softmax(1)
        return logprobs.gather(1, self._labels[rows])[:, 0]

    def loss_gradient(self, means: Tensor) -> Tensor:
        """Of each row's cross-entropy against its label, with respect to its mean state [rows, H]."""
        shares = torch.addmm(self._bias, means, self._weight.T).softmax(1)
        return shares.scatter_(1, self._labels, shares.gather(1, self._labels) - 1) @ self._weight
