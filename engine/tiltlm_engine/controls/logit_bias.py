"""A bias for chosen token ids."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, WrapValidator
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Index, Number, param
from tiltlm_engine.controls.base import BiasControl, Scope, register_control


def _from_json_key(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


TokenId = Annotated[Index, BeforeValidator(_from_json_key)]
Bias = Annotated[Number, WrapValidator(lambda value, validate: value if value == -math.inf else validate(value))]


@register_control("logit_bias")
@dataclass(frozen=True)
class LogitBias(BiasControl):
    """Adds `bias[id]` to each named token's logit. -inf bans the token."""

    bias: Annotated[dict[TokenId, Bias], param("A number for each token id", fail_fast=True)]

    def bias_row(self, scope: Scope) -> Tensor:
        size = scope.vocabulary.size
        if max(self.bias, default=0) >= size:
            raise RequestError("bias", f"bias names token {max(self.bias)}, but the ids end at {size - 1}")
        row = torch.zeros(size)
        row[list(self.bias)] = torch.tensor(list(self.bias.values()))
        return row
