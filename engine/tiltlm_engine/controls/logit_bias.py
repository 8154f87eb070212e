"""A bias for chosen token ids."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import BiasControl, Scope, register_control


@register_control("logit_bias")
@dataclass(frozen=True)
class LogitBias(BiasControl):
    """Adds `bias[id]` to each named token's logit. -inf bans the token."""

    bias: Mapping[int, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.bias, Mapping):
            checks.refuse("bias", "a mapping from token ids to numbers", self.bias)
        bias = {_token(key): x if x == -math.inf else checks.number("bias", x) for key, x in self.bias.items()}
        checks.settle(self, bias=bias)

    def bias_row(self, scope: Scope) -> Tensor:
        size = scope.vocabulary.size
        if max(self.bias, default=0) >= size:
            raise RequestError("bias", f"bias names token {max(self.bias)}, but the ids end at {size - 1}")
        row = torch.zeros(size)
        row[list(self.bias)] = torch.tensor(list(self.bias.values()))
        return row


def _token(key: Any) -> int:
    # JSON's keys are strings.
    return checks.integer("bias", int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key, 0)
