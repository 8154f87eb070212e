"""The decoder's norms and MLPs. Each can also carry a gradient back to its input, and never to its weights."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tiltlm_engine.models.linear import Linear
from tiltlm_kernels import layers
from tiltlm_kernels.layers import Pullback


class Block(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]: ...


@dataclass(frozen=True)
class Norm:
    """A layer norm with a bias, and an RMS norm without."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return layers.norm(x, self.weight, self.bias, self.eps)

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        return layers.traced_norm(x, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class GeluMlp:
    up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x, gelu=True))

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        opened, back = layers.traced_gelu(self.up(x))
        return self.down(opened), lambda grad: self.up.back(back(self.down.back(grad)))


@dataclass(frozen=True)
class GatedMlp:
    gate_and_up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(layers.gated(self.gate_and_up(x)))

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        opened, back = layers.traced_gated(self.gate_and_up(x))
        return self.down(opened), lambda grad: self.gate_and_up.back(back(self.down.back(grad)))
