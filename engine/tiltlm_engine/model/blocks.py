"""The decoder's norms and MLPs. Each can also carry a gradient back to its input, and never to its weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.model.linear import Linear
from tiltlm_kernels import native, native_blocks

GELU_A = math.sqrt(8 / math.pi)
GELU_B = 0.044715 * GELU_A
Pullback = Callable[[Tensor], Tensor]  # an output's gradient to the input's, both in float32


class Block(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]: ...


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        if native.takes(x):
            return native_blocks.norm(x, self.weight, self.bias, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        if native.takes(x):
            return self(x), partial(native_blocks.norm_back, x, self.weight, self.bias, self.eps)
        wide, weight, shape = x.float(), self.weight.float(), self.weight.shape
        y, mean, inverse = torch.native_layer_norm(wide, shape, weight, self.bias.float(), self.eps)

        def back(grad: Tensor) -> Tensor:
            input_only = [True, False, False]
            return torch.ops.aten.native_layer_norm_backward(
                grad, wide, shape, mean, inverse, weight, None, input_only
            )[0]

        return y.to(x.dtype), back


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        if native.takes(x):
            return native_blocks.norm(x, self.weight, None, self.eps)
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        if native.takes(x):
            return self(x), partial(native_blocks.norm_back, x, self.weight, None, self.eps)
        inverse = x.float().square().mean(-1, keepdim=True).add_(self.eps).rsqrt_()
        unit = x * inverse

        def back(grad: Tensor) -> Tensor:
            grad = grad * self.weight
            return grad.addcmul_(unit, (grad * unit).mean(-1, keepdim=True), value=-1).mul_(inverse)

        return (unit * self.weight).to(x.dtype), back


@dataclass(frozen=True)
class GeluMlp:
    up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x, gelu=True))

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        inner = self.up(x)
        if native.takes(x):
            out = self.down(native_blocks.gelu(inner))
            return out, lambda grad: self.up.back(native_blocks.gelu_back(inner, self.down.back(grad)))
        # The tanh GELU is x * sigmoid(a x + b x^3). Its value and slope share that sigmoid, and only the slope is kept.
        inner = inner.float()
        square = inner.square()
        gate = (square * GELU_B).add_(GELU_A).mul_(inner).sigmoid_()
        opened = inner.mul_(gate)
        slope = square.mul_(3 * GELU_B).add_(GELU_A).mul_(opened)
        slope = gate.lerp_(slope.new_ones(()), slope).to(x.dtype)
        return self.down(opened.to(x.dtype)), lambda grad: self.up.back(self.down.back(grad).mul_(slope))


@dataclass(frozen=True)
class GatedMlp:
    gate_and_up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        if native.takes(x):
            return self.down(native_blocks.gated(self.gate_and_up(x)))
        gate, up = self.gate_and_up(x).chunk(2, 1)
        return self.down(F.silu(gate).mul_(up))

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        gate, up = self.gate_and_up(x).chunk(2, 1)
        opened = F.silu(gate)

        def back(grad: Tensor) -> Tensor:
            grad = self.down.back(grad)
            halves = torch.ops.aten.silu_backward(grad * up, gate.float()), grad * opened
            return self.gate_and_up.back(torch.cat(halves, 1))

        return self.down(opened * up), back
