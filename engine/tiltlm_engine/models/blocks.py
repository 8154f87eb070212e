"""The decoder's MLPs. Each can also carry a gradient back to its input, and never to its weights."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tiltlm_engine.models.linear import Linear
from tiltlm_kernels.layers import Form, Pullback


class Mlp(Protocol):
    def __call__(self, x: Tensor, form: Form) -> Tensor: ...

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]: ...


@dataclass(frozen=True)
class GeluMlp:
    up: Linear
    down: Linear

    def __call__(self, x: Tensor, form: Form) -> Tensor:
        return self.down(self.up(x, gelu=True))

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        (opened, back), dtype = form.traced_gelu(self.up(x)), form.gradient_dtype(x.dtype)
        return self.down(opened), lambda grad: self.up.back(back(self.down.back(grad, dtype)), dtype)


@dataclass(frozen=True)
class GatedMlp:
    gate_and_up: Linear
    down: Linear

    def __call__(self, x: Tensor, form: Form) -> Tensor:
        return self.down(form.gated(self.gate_and_up(x)))

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        (opened, back), dtype = form.traced_gated(self.gate_and_up(x)), form.gradient_dtype(x.dtype)
        return self.down(opened), lambda grad: self.gate_and_up.back(back(self.down.back(grad, dtype)), dtype)
