"""The parts of a layer that treat each token alone. Each can carry a gradient back to its input, not its weights."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.linear import Linear
from tiltlm_kernels.layers import Form, Norm, Pullback


class Block(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        """Gradients are of the form's `gradient_dtype`."""


@dataclass(frozen=True)
class Mlp:
    up: Linear  # if it is gated, the gate's outputs and then the others
    down: Linear
    gated: bool
    tanh_gelu: bool  # otherwise a gate has the SiLU, and a plain MLP the exact GELU
    form: Form

    def __call__(self, x: Tensor) -> Tensor:
        if self.gated:
            return self.down(self.form.gated(self.up(x), self.tanh_gelu))
        return self.down(self.up(x, gelu=True) if self.tanh_gelu else F.gelu(self.up(x)))

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        if self.gated:
            activated, back = self.form.traced_gated(self.up(x), self.tanh_gelu)
        else:
            activated, back = (self.form.traced_gelu if self.tanh_gelu else _traced_exact_gelu)(self.up(x))
        return self.down(activated), lambda grad: self.up.back(back(self.down.back(grad)))


def _traced_exact_gelu(x: Tensor) -> tuple[Tensor, Pullback]:
    return F.gelu(x), lambda grad: torch.ops.aten.gelu_backward(grad, x.to(grad.dtype))


@dataclass(frozen=True)
class Normed:
    """A block whose output is then normed."""

    inner: Block
    norm: Norm
    form: Form

    def __call__(self, x: Tensor) -> Tensor:
        return self.form.add_norm(self.inner(x), None, self.norm)[1]

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        out, inner_back = self.inner.traced(x)
        _, normed, norm_back = self.form.traced_add_norm(out, None, self.norm)
        return normed, lambda grad: inner_back(norm_back(grad.contiguous(), None)[1])


@dataclass(frozen=True)
class Concat:
    """Several blocks' outputs, joined."""

    parts: tuple[Block, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], 1)

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        outs, backs = zip(*(part.traced(x) for part in self.parts), strict=True)
        widths = [out.shape[1] for out in outs]

        def back(grad: Tensor) -> Tensor:
            shares = zip(backs, grad.split(widths, 1), strict=True)
            return torch.stack([own(share.contiguous()) for own, share in shares]).sum(0)

        return torch.cat(outs, 1), back
