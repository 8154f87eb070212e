"""Norms, activations, RoPE and steering in plain torch operations."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.layers import READING_SCALE, Backward, SteeringArgs

GELU_A = math.sqrt(8 / math.pi)
GELU_B = 0.044715 * GELU_A
WithBackward = tuple[Tensor, Backward]


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def layer_norm_vjp(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> WithBackward:
    x32, weight, shape = x.float(), weight.float(), weight.shape
    y, mean, rstd = torch.native_layer_norm(x32, shape, weight, bias.float(), eps)

    def backward(grad: Tensor) -> Tensor:
        input_only = [True, False, False]
        return torch.ops.aten.native_layer_norm_backward(grad, x32, shape, mean, rstd, weight, None, input_only)[0]

    return y.to(x.dtype), backward


def rms_norm_vjp(x: Tensor, weight: Tensor, eps: float) -> WithBackward:
    rstd = x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    x_hat = x * rstd

    def backward(grad: Tensor) -> Tensor:
        grad = grad * weight
        return grad.addcmul_(x_hat, (grad * x_hat).mean(-1, keepdim=True), value=-1).mul_(rstd)

    return (x_hat * weight).to(x.dtype), backward


def gelu_vjp(x: Tensor) -> WithBackward:
    # The tanh GELU is x * sigmoid(a x + b x^3). Only its derivative, which shares that sigmoid, is saved.
    x32 = x.float()
    square = x32.square()
    gate = (square * GELU_B).add_(GELU_A).mul_(x32).sigmoid_()
    activated = x32.mul_(gate)
    derivative = square.mul_(3 * GELU_B).add_(GELU_A).mul_(activated)
    derivative = gate.lerp_(derivative.new_ones(()), derivative).to(x.dtype)
    return activated.to(x.dtype), lambda grad: grad.mul_(derivative)


def gated_activation(x: Tensor, gelu: bool = False) -> Tensor:
    gate, up = x.chunk(2, 1)
    return _activate(gate, gelu).mul_(up)


def gated_activation_vjp(x: Tensor, gelu: bool = False) -> WithBackward:
    gate, up = x.chunk(2, 1)
    activated = _activate(gate, gelu)
    backward = partial(torch.ops.aten.gelu_backward, approximate="tanh") if gelu else torch.ops.aten.silu_backward
    return activated * up, lambda grad: torch.cat([backward(grad * up, gate.float()), grad * activated], 1)


def _activate(gate: Tensor, gelu: bool) -> Tensor:
    return F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, sign: int = 1) -> Tensor:
    """Applies RoPE to x [T, heads, D]. A `sign` of -1 applies the inverse rotation, which is the backward pass."""
    return torch.addcmul(x * cos, x.roll(x.shape[2] // 2, 2), sin, value=sign)


def read_probes(x: Tensor, steering: SteeringArgs) -> None:
    """Updates the sums and the readings of the probes at this layer. It reads no tensor on the host."""
    if not (conditions := steering.conditions):
        return
    slots, positions, count = steering.slots, steering.positions[:, None], steering.num_terms
    settings, sums, readings = (tensor[:, :count] for tensor in conditions[:3])
    _, probes, layers, read_from, pool_start, pool_end, _, _ = settings.index_select(0, slots).unbind(2)
    reading = torch.stack([(steering.directions.index_select(0, rows) * x).sum(1) for rows in probes.long().T], 1)
    is_pooled = (layers == conditions.layer) & (positions >= pool_start) & (positions < pool_end)
    fixed = (reading * READING_SCALE).nan_to_num(0, 0, 0).round().long()
    sums.index_add_(0, slots, torch.stack([fixed * is_pooled, is_pooled.long()], 2))
    is_kept = ((layers == conditions.layer) & (positions >= read_from))[:, :, None]
    kept = torch.stack([reading, _pooled(sums.index_select(0, slots)).where(pool_end > pool_start, reading)], 2)
    # At most one token of a slot is kept, so a sum over its tokens selects that one.
    totals = readings.new_zeros(*readings.shape[:2], 3)
    totals.index_add_(0, slots, F.pad(kept, (0, 1), value=1).where(is_kept, 0))
    readings.copy_(totals[:, :, :2].where(totals[:, :, 2:] > 0, readings))


def _pooled(sums: Tensor) -> Tensor:
    return sums[..., 0] / READING_SCALE / sums[..., 1]


def _conditions_hold(steering: SteeringArgs, term: int) -> Tensor:
    assert steering.conditions
    settings, sums, readings = (x[:, term].index_select(0, steering.slots) for x in steering.conditions[:3])
    end, _, layer, _, pool_start, pool_end, above, below = settings.unbind(1)
    value = _pooled(sums).where(pool_end > pool_start, readings[:, 1])
    return (steering.positions < end) & ((layer < 0) | ((value > above) & (value < below)))


def apply_steering(x: Tensor, steering: SteeringArgs, with_additions: bool = True) -> Tensor:
    """Adds each token's steering vectors to x, or projects out those that ablate, from their start positions on.

    Without the additions this map is linear and symmetric, so applied to a gradient it is the backward pass.
    """
    x32, change = x.float(), torch.zeros_like(x, dtype=torch.float32)
    for i, term in enumerate(steering.terms.index_select(0, steering.slots)[:, : steering.num_terms].unbind(1)):
        vectors, strengths, start_positions, ablates = term.unbind(1)
        directions = steering.directions.index_select(0, vectors.long())
        scales = strengths * torch.where(ablates > 0, -(directions * x32).sum(1), float(with_additions))
        active = (steering.positions >= start_positions) & (strengths != 0)
        active = active & _conditions_hold(steering, i) if steering.conditions else active
        change += directions.mul_(scales[:, None]).where(active[:, None], 0)
    return change.add_(x32).to(x.dtype)


def softcap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap if cap else x
