"""The `LogitBias` control: a fixed bias for chosen token ids."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import PlainValidator, WrapValidator
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Index, Items, Number, check, param
from tiltlm_engine.controls.base import BiasControl, Scope, register_control

Bias = Annotated[Number, WrapValidator(lambda value, validate: value if value == -math.inf else validate(value))]


def _check_biases(biases: Any) -> dict[int, float]:
    """Validates keys and values as two lists, so as to stop at the first bad entry. JSON's keys are strings."""
    biases = check("bias", biases, dict)
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in biases]
    return dict(zip(check("bias", keys, Items[Index]), check("bias", biases.values(), Items[Bias]), strict=True))


@register_control("logit_bias")
@dataclass(frozen=True)
class LogitBias(BiasControl):
    """Adds `bias[id]` to each named token's logit. -inf bans the token."""

    bias: Annotated[Mapping[int, float], PlainValidator(_check_biases), param("A number for each token id")]

    def bias_row(self, scope: Scope) -> Tensor:
        size = scope.vocabulary.size
        if max(self.bias, default=0) >= size:
            raise RequestError("bias", f"bias names token {max(self.bias)}, but the ids end at {size - 1}")
        row = torch.zeros(size)
        row[list(self.bias)] = torch.tensor(list(self.bias.values()))
        return row
