"""The dense feed-forward layer, plain or gated."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.layers.linear import Linear
from tiltlm_kernels.layers import Backward, LayerOps


@dataclass(frozen=True)
class MLP:
    up_proj: Linear  # if gated, its outputs are the gate's and then the up projection's
    down_proj: Linear
    gated: bool
    tanh_gelu: bool  # otherwise a gated MLP uses SiLU, and a plain one the exact GELU
    ops: LayerOps

    def __call__(self, x: Tensor) -> Tensor:
        if self.gated:
            return self.down_proj(self.ops.gated_activation(self.up_proj(x), self.tanh_gelu))
        return self.down_proj(self.up_proj(x, gelu=True) if self.tanh_gelu else F.gelu(self.up_proj(x)))

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        if self.gated:
            activated, backward = self.ops.gated_activation_vjp(self.up_proj(x), self.tanh_gelu)
        else:
            activated, backward = (self.ops.gelu_vjp if self.tanh_gelu else _exact_gelu_vjp)(self.up_proj(x))
        return self.down_proj(activated), lambda grad: self.up_proj.backward(backward(self.down_proj.backward(grad)))


def _exact_gelu_vjp(x: Tensor) -> tuple[Tensor, Backward]:
    return F.gelu(x), lambda grad: torch.ops.aten.gelu_backward(grad, x.to(grad.dtype))
