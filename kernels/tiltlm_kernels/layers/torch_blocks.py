"""A layer's norms, activations and rotation in torch operations."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.layers import Backward, SteeringArgs

GELU_A = math.sqrt(8 / math.pi)
GELU_B = 0.044715 * GELU_A
Traced = tuple[Tensor, Backward]


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return (
        F.rms_norm(x, weight.shape, weight, eps) if bias is None else F.layer_norm(x, weight.shape, weight, bias, eps)
    )


def traced_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Traced:
    wide, weight, shape = x.float(), weight.float(), weight.shape
    y, mean, inverse = torch.native_layer_norm(wide, shape, weight, bias.float(), eps)

    def back(grad: Tensor) -> Tensor:
        input_only = [True, False, False]
        return torch.ops.aten.native_layer_norm_backward(grad, wide, shape, mean, inverse, weight, None, input_only)[0]

    return y.to(x.dtype), back


def traced_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Traced:
    inverse = x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    unit = x * inverse

    def back(grad: Tensor) -> Tensor:
        grad = grad * weight
        return grad.addcmul_(unit, (grad * unit).mean(-1, keepdim=True), value=-1).mul_(inverse)

    return (unit * weight).to(x.dtype), back


def gelu_vjp(x: Tensor) -> Traced:
    # The tanh GELU is x * sigmoid(a x + b x^3). Its value and slope share that sigmoid, and only the slope is kept.
    inner = x.float()
    square = inner.square()
    gate = (square * GELU_B).add_(GELU_A).mul_(inner).sigmoid_()
    opened = inner.mul_(gate)
    slope = square.mul_(3 * GELU_B).add_(GELU_A).mul_(opened)
    slope = gate.lerp_(slope.new_ones(()), slope).to(x.dtype)
    return opened.to(x.dtype), lambda grad: grad.mul_(slope)


def gated_activation(x: Tensor, gelu: bool = False) -> Tensor:
    gate, up = x.chunk(2, 1)
    return _opened(gate, gelu).mul_(up)


def gated_activation_vjp(x: Tensor, gelu: bool = False) -> Traced:
    gate, up = x.chunk(2, 1)
    opened = _opened(gate, gelu)
    back = partial(torch.ops.aten.gelu_backward, approximate="tanh") if gelu else torch.ops.aten.silu_backward
    return opened * up, lambda grad: torch.cat([back(grad * up, gate.float()), grad * opened], 1)


def _opened(gate: Tensor, gelu: bool) -> Tensor:
    return F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, *, sign: int = 1) -> Tensor:
    """A `sign` of -1 rotates the other way, which is the backward pass."""
    return torch.addcmul(x * cos, x.roll(x.shape[2] // 2, 2), sin, value=sign)


def apply_steering(x: Tensor, shift: SteeringArgs, adds: bool = True) -> Tensor:
    """Without what it `adds`, a shift is its own way back."""
    wide, change = x.float(), torch.zeros_like(x, dtype=torch.float32)
    for term in shift.terms.index_select(0, shift.owners)[:, : shift.used].unbind(1):
        vectors, strengths, firsts, ablates = term.unbind(1)
        directions = shift.directions.index_select(0, vectors.long())
        scales = strengths * torch.where(ablates > 0, -(directions * wide).sum(1), float(adds))
        change += directions.mul_(scales[:, None]).where(((shift.positions >= firsts) & (strengths != 0))[:, None], 0)
    return change.add_(wide).to(x.dtype)


def softcap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap if cap else x
