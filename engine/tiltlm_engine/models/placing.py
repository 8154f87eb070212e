"""Brings a model's parameters to the engine's device and precision, one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tiltlm_engine.models.linear import Linear, UnreadLinear
from tiltlm_engine.models.transposes import TransposeCache
from tiltlm_engine.models.unread import read
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.quantised.rounding import quantise

BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Placing:
    device: torch.device
    dtype: torch.dtype
    backend: str
    bits: int | None  # of the layers' matrices, if they are quantised
    transposes: TransposeCache = field(default_factory=TransposeCache)
    pages: HugePages = field(default_factory=HugePages)

    def __call__(self, parameter: Tensor) -> Tensor:
        return read(parameter).to(self.device, self.dtype)

    def embedding(self, parameter: Tensor) -> Tensor:
        """Only single rows of it are read, so beside quantised matrices it is kept in 16 bits."""
        if not self.bits:
            return self(parameter)
        return read(parameter).to(self.device, torch.bfloat16 if parameter.dtype == torch.bfloat16 else torch.float16)

    def linear(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        transposed: bool = False,
        change: Callable[[Tensor], Tensor] = lambda joined: joined,
    ) -> Linear:
        """One product for the outputs of all these layers. `change` may reorder or scale those, as rows."""
        given = [self(bias) for bias in biases if bias is not None]
        bias, bits = change(torch.cat(given)) if given else None, self.bits

        def joined() -> Tensor:
            parts = [read(weight).to(self.device) if bits else self(weight) for weight in weights]
            return change(torch.cat(parts) if parts[1:] else parts[0].T if transposed else parts[0])

        if not bits:
            return Linear(joined(), bias, pages=self.pages, transposes=self.transposes)
        return UnreadLinear(
            lambda seen: self.pages.keep(quantise(joined(), bits, self.backend, seen)),
            bias,
            self.dtype,
            self.transposes,
        )
