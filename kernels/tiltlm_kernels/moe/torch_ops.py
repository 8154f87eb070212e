"""Routing, grouped products and the weighted sum in plain torch operations."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.layers.torch_ops import GELU_A, GELU_B
from tiltlm_kernels.matmul import Weight, in_c
from tiltlm_kernels.moe import Activation, Routing, expert_shape, weight_tensors
from tiltlm_kernels.quantised import QuantisedWeight
from tiltlm_kernels.quantised import in_torch as quantised_in_torch


def route(logits: Tensor, num_experts: int, top_k: int, renormalise: bool, scales: Tensor | None) -> Routing:
    logits = logits[:, :num_experts].float()
    experts = _sort(logits, descending=True)[1][:, :top_k]
    weights = logits.softmax(1).gather(1, experts)
    weights = weights / weights.sum(1, keepdim=True) if renormalise else weights
    weights = weights if scales is None else weights * scales[experts]
    sorted_experts, order = _sort(experts.flatten())
    starts = torch.searchsorted(sorted_experts, torch.arange(num_experts + 1, device=logits.device), out_int32=True)
    return Routing(weights, experts.int(), _sort(order)[1].view(-1, top_k).int(), (order // top_k).int(), starts)


def route_backward(logits: Tensor, routing: Routing, renormalise: bool, weights_grad: Tensor) -> Tensor:
    """Maps the routing weights' gradient [T, K] to the logits', in float32. Every backend uses this."""
    num_experts, experts = len(routing.starts) - 1, routing.experts.long()
    scores, grad = logits[:, :num_experts].float(), torch.zeros_like(logits, dtype=torch.float32)
    if renormalise:  # the weights are then a softmax over the top k alone
        grad.scatter_(1, experts, scores.gather(1, experts).softmax(1))
    else:
        grad[:, :num_experts] = scores.softmax(1)
    terms = weights_grad * routing.weights
    return grad.mul_(-terms.sum(1, keepdim=True)).scatter_add_(1, experts, terms)


def grouped_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, starts: Tensor, tokens: Tensor | None, transposed: bool
) -> Tensor:
    x = x if tokens is None else x.index_select(0, tokens)
    shape = expert_shape(weight, len(starts) - 1, x, transposed)
    return torch.ops.tiltlm.grouped_linear(x, *weight_tensors(weight), *shape, bias, starts, transposed)


# It reads `starts` on the host. As an operator it is one step of a `Tape`, which then reads them at each replay.
torch.library.define(
    "tiltlm::grouped_linear",
    "(Tensor x, Tensor values, Tensor? scales, Tensor? zero_points, Tensor? input_scales, int outputs, int inputs, "
    "Tensor? bias, Tensor starts, bool transposed) -> Tensor",
)


@torch.library.impl("tiltlm::grouped_linear", "default")
def _grouped_linear(
    x: Tensor,
    values: Tensor,
    scales: Tensor | None,
    zero_points: Tensor | None,
    input_scales: Tensor | None,
    outputs: int,
    inputs: int,
    bias: Tensor | None,
    starts: Tensor,
    transposed: bool,
) -> Tensor:
    size = len(values) // (len(starts) - 1)  # of an expert, in rows or in panels
    out = x.new_empty(len(x), inputs if transposed else outputs)
    x = F.pad(x, (0, outputs - x.shape[1])) if transposed and x.shape[1] < outputs else x
    for expert, (start, end) in enumerate(itertools.pairwise([] if x.is_meta else starts.tolist())):
        if start == end:
            continue
        part, expert_bias = slice(expert * size, (expert + 1) * size), None if bias is None else bias[expert]
        if scales is None:
            matrix = (in_c.unpack(values[part]) if values.ndim > 2 else values[part]).to(x.dtype)
            out[start:end] = F.linear(x[start:end], matrix.T if transposed else matrix, expert_bias)
        else:
            zeros = None if zero_points is None else zero_points[part]
            weight = QuantisedWeight(values[part], scales[part], zeros, outputs, inputs, "torch", input_scales)
            weight = weight.T if transposed else weight
            out[start:end] = quantised_in_torch.linear(x[start:end], weight, expert_bias, False, False)
    return out


def activate(gate_up: Tensor, activation: Activation, grad: Tensor | None = None) -> Tensor:
    (gelu, alpha, limit), (raw_gate, raw_up) = activation, gate_up.float().chunk(2, 1)
    gate, up = (raw_gate.clamp(max=limit), raw_up.clamp(-limit, limit) + 1) if limit else (raw_gate, raw_up)
    # Each activation is gate * sigmoid(a * gate + b * gate^3).
    a, b = (GELU_A, GELU_B) if gelu else (alpha, 0)
    sigmoid = (gate * (a + b * gate * gate) if b else gate * a).sigmoid()
    if grad is None:
        return (gate * sigmoid * up).to(gate_up.dtype)
    gate_grad = grad * up * sigmoid * (1 + (1 - sigmoid) * gate * (a + 3 * b * gate * gate))
    up_grad = grad * gate * sigmoid
    if limit:
        gate_grad, up_grad = gate_grad * (raw_gate <= limit), up_grad * (raw_up.abs() <= limit)
    return torch.cat([gate_grad, up_grad], 1).to(grad.dtype)


def weighted_sum(y: Tensor, routing: Routing, width: int, shared: Tensor | None, gates: Tensor | None) -> Tensor:
    out = y.new_zeros(len(routing.rows), width, dtype=torch.float32)
    for rows, weights in zip(routing.rows.unbind(1), routing.weights.unbind(1), strict=True):
        out.addcmul_(y[:, :width].index_select(0, rows), weights[:, None])
    if shared is not None and gates is not None:
        out.addcmul_(shared, gates.float().sigmoid()[:, None])
    return out.to(y.dtype)


def _sort(x: Tensor, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Sorts the last dimension stably. It uses `out`, since a `Tape` replays no other operation with two results."""
    out = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)
    return torch.sort(x, stable=True, descending=descending, out=out)
