"""Hidden states to logits."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.linear import Linear, Placing
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.attention.in_torch import capped

ROWS = 4096  # widened at a time


@dataclass(frozen=True)
class Logits:
    values: Tensor  # [B, width]
    # If the head is centred, the model's own logits are values + states @ mean.
    states: Tensor | None = None
    mean: Tensor | None = None

    def restored(self) -> Tensor:
        if self.states is None or self.mean is None:
            return self.values.float()
        return self.values + self.states.float() @ self.mean[:, None]

    def followed_by(self, more: "Logits") -> "Logits":
        states = None if self.states is None or more.states is None else torch.cat([self.states, more.states])
        return Logits(torch.cat([self.values, more.values]), states, self.mean)


class OutputHead:
    def __init__(
        self, weight: Tensor, vocab: int, kept: bool, place: Placing, seen: Tensor | None = None, cap: float = 0
    ) -> None:
        """Rows of `weight` past `vocab` are padding, and are dropped. `kept` says that the caller keeps it anyway.

        `seen` are typical states, for quantising.
        """
        weight, self.vocab, self.place, padding = weight[:vocab], vocab, place, logit_width(vocab) - vocab
        exact = weight.dtype == torch.float32 and not place.bits
        self._plain = weight if kept and exact else None  # spares `back` a copy of its own
        # GPT-2's logits sit near -100, where fewer bits are coarse. Centring them changes no softmax.
        self._mean, self._cap = None, cap
        if not (exact or cap):
            self._mean = torch.stack([rows.float().sum(0) for rows in weight.split(ROWS)]).sum(0) / vocab
        self.probe: Tensor | None = None  # [vocab]: if set, it gets each call's first row, from inside a graph too
        bias = F.pad(weight.new_zeros(vocab), (0, padding), value=-math.inf)
        if place.bits:  # always in 8 bits, since its errors go straight into the logits
            self._linear = Linear(place.quantised(weight, 8, seen, self._mean, padding), bias, place)
            return
        if self._mean is not None:
            weight = torch.cat([(rows - self._mean).to(weight.dtype) for rows in weight.split(ROWS)])
        self._linear = Linear(F.pad(weight, (0, 0, 0, padding)) if padding else weight, bias, place)

    def __call__(self, hidden: Tensor) -> Logits:
        values = self._linear(hidden)
        if self._cap:
            values[:, : self.vocab] = capped(values[:, : self.vocab].float(), self._cap)
        if self.probe is not None:
            self.probe.copy_(values[0, : self.vocab])
        return Logits(values, None if self._mean is None else hidden, self._mean)

    def back(self, grad: Tensor, logits: Tensor) -> Tensor:
        """The hidden states' gradient from that of `logits` [B, width], whose rows sum to 0 as a softmax's do."""
        if self._cap:
            grad = grad * (1 - (logits.float() / self._cap).square()).clamp_(min=0)  # the padding's would be -inf
        return self._times_weight(grad)

    def mix(self, shares: Tensor) -> Tensor:
        """The weight's rows averaged by `shares` [B, width], whose rows sum to 1."""
        mixed = self._times_weight(shares)
        return mixed if self._mean is None else mixed.add_(self._mean)

    def _times_weight(self, rows: Tensor) -> Tensor:
        return self._linear.back(rows) if self._plain is None else rows[:, : self.vocab] @ self._plain
