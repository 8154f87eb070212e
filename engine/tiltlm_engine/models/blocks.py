"""The parts of a layer that treat each token alone. Each can carry a gradient back to its input, not its weights."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.linear import Linear
from tiltlm_kernels.layers import Form, Norm, Pullback


class Block(Protocol):
    def __call__(self, x: Tensor, form: Form) -> Tensor: ...

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        """Gradients are of the form's `gradient_dtype`."""


@dataclass(frozen=True)
class Product:
    linear: Linear

    def __call__(self, x: Tensor, form: Form) -> Tensor:
        return self.linear(x)

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        dtype = form.gradient_dtype(x.dtype)
        return self.linear(x), lambda grad: self.linear.back(grad, dtype)


@dataclass(frozen=True)
class GeluMlp:
    """With the tanh GELU."""

    up: Linear
    down: Linear

    def __call__(self, x: Tensor, form: Form) -> Tensor:
        return self.down(self.up(x, gelu=True))

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        return _traced_mlp(self.up, self.down, *form.traced_gelu(self.up(x)), form)


@dataclass(frozen=True)
class ExactGeluMlp:
    up: Linear
    down: Linear

    def __call__(self, x: Tensor, form: Form) -> Tensor:
        return self.down(F.gelu(self.up(x)))

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        inner, back = self.up(x), torch.ops.aten.gelu_backward
        return _traced_mlp(self.up, self.down, F.gelu(inner), lambda grad: back(grad, inner.to(grad.dtype)), form)


@dataclass(frozen=True)
class GatedMlp:
    gate_and_up: Linear
    down: Linear
    gelu: bool = False  # the tanh GELU, in place of the SiLU

    def __call__(self, x: Tensor, form: Form) -> Tensor:
        return self.down(form.gated(self.gate_and_up(x), self.gelu))

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        return _traced_mlp(self.gate_and_up, self.down, *form.traced_gated(self.gate_and_up(x), self.gelu), form)


@dataclass(frozen=True)
class Normed:
    """A block whose output is then normed."""

    inner: Block
    norm: Norm

    def __call__(self, x: Tensor, form: Form) -> Tensor:
        return form.add_norm(self.inner(x, form), None, self.norm)[1]

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        out, inner_back = self.inner.traced(x, form)
        _, normed, norm_back = form.traced_add_norm(out, None, self.norm)
        return normed, lambda grad: inner_back(norm_back(grad.contiguous(), None)[1])


@dataclass(frozen=True)
class SideBySide:
    """Several blocks' outputs, joined."""

    parts: tuple[Block, ...]

    def __call__(self, x: Tensor, form: Form) -> Tensor:
        return torch.cat([part(x, form) for part in self.parts], 1)

    def traced(self, x: Tensor, form: Form) -> tuple[Tensor, Pullback]:
        outs, backs = zip(*(part.traced(x, form) for part in self.parts), strict=True)
        widths = [out.shape[1] for out in outs]

        def back(grad: Tensor) -> Tensor:
            shares = zip(backs, grad.split(widths, 1), strict=True)
            return torch.stack([own(share.contiguous()) for own, share in shares]).sum(0)

        return torch.cat(outs, 1), back


def _traced_mlp(up: Linear, down: Linear, opened: Tensor, back: Pullback, form: Form) -> tuple[Tensor, Pullback]:
    dtype = form.gradient_dtype(opened.dtype)
    return down(opened), lambda grad: up.back(back(down.back(grad, dtype)), dtype)
