"""A mixture of experts without Triton: in C where that is supported, and otherwise in torch operations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.backends import cdiv
from tiltlm_kernels.matmul import Weight, in_c
from tiltlm_kernels.moe import Activation, Routing, expert_shape, torch_ops, weight_tensors
from tiltlm_kernels.quantised import BLOCK, QuantisedWeight, runs_in_c
from tiltlm_kernels.quantised.in_torch import ISAS, TILE_ROWS, input_buffer, input_row_bytes, supported_isas
from tiltlm_kernels.quantised.quantiser import unrotate

CHUNK_BYTES = 1 << 18  # of an expert's quantised rows, which stay in the L2 cache while its panels pass
C_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16"}


def route(logits: Tensor, num_experts: int, top_k: int, renormalise: bool, scales: Tensor | None) -> Routing:
    routing = Routing.empty(logits, num_experts, top_k)
    if not native.supports(logits):
        return torch_ops.route(logits, num_experts, top_k, renormalise, scales)
    native.call("moe_route", [logits.contiguous(), scales, *routing], [*logits.shape, num_experts, top_k, renormalise])
    return routing


def grouped_linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    starts: Tensor,
    tokens: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    shape, x = expert_shape(weight, len(starts) - 1, x, transposed), x.contiguous()
    is_packed = isinstance(weight, QuantisedWeight) or weight.ndim > 2
    if transposed:
        if is_packed and native.supports(x) and x.dtype == torch.float32:
            return _backward_in_c(x if tokens is None else _gather(x, tokens), weight, starts, *shape)
    elif isinstance(weight, QuantisedWeight):
        if runs_in_c(x):
            return _quantised_in_c(x, weight, bias, starts, tokens, *shape)
    elif is_packed and native.supports(x):
        return _floats_in_c(x if tokens is None else _gather(x, tokens), weight, bias, starts, *shape)
    return torch_ops.grouped_linear(x, weight, bias, starts, tokens, transposed)


def activate(gate_up: Tensor, activation: Activation, grad: Tensor | None = None) -> Tensor:
    if grad is not None or not native.supports(gate_up):
        return torch_ops.activate(gate_up, activation, grad)
    out, (gelu, alpha, limit) = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2), activation
    native.call("moe_activate", [gate_up.contiguous(), out], [*out.shape, gelu], alpha, limit)
    return out


def weighted_sum(
    y: Tensor, routing: Routing, width: int, shared: Tensor | None = None, gates: Tensor | None = None
) -> Tensor:
    if not native.supports(y) or any(x is not None and x.dtype != y.dtype for x in (shared, gates)):
        return torch_ops.weighted_sum(y, routing, width, shared, gates)
    out, shared = y.new_empty(len(routing.rows), width), None if shared is None else shared.contiguous()
    tensors = [y.contiguous(), routing.weights, routing.rows, shared, gates, out]
    native.call(
        "moe_weighted_sum", tensors, [*routing.rows.shape, width, y.shape[1], 0 if gates is None else gates.stride(0)]
    )
    return out


def _gather(x: Tensor, tokens: Tensor) -> Tensor:
    out = x.new_empty(len(tokens), x.shape[1])
    native.call("moe_gather", [x, tokens, out], [len(out), x.shape[1] * x.itemsize])
    return out


def _floats_in_c(x: Tensor, panels: Tensor, bias: Tensor | None, starts: Tensor, outputs: int, inputs: int) -> Tensor:
    out = x.new_empty(len(x), outputs)
    tensors = [x, panels, None, None, None, bias, out, starts, None, None, None]
    sizes = [len(x), len(starts) - 1, inputs, outputs, in_c.BEST_ISA, 0, 0, 0]
    native.call(f"grouped_matmul_{C_NAMES[x.dtype]}", tensors, sizes)
    return out


def _quantised_in_c(
    x: Tensor,
    weight: QuantisedWeight,
    bias: Tensor | None,
    starts: Tensor,
    tokens: Tensor | None,
    outputs: int,
    inputs: int,
) -> Tensor:
    out = x.new_empty(len(x if tokens is None else tokens), outputs)
    chunk_rows = min(cdiv(CHUNK_BYTES, input_row_bytes(weight) * TILE_ROWS) * TILE_ROWS, len(out))
    buffers = [input_buffer(n, weight) for n in (len(x), torch.get_num_threads() * chunk_rows)]
    tensors = [x, *weight_tensors(weight), bias, out, starts, tokens, *buffers]
    sizes = [len(x), len(starts) - 1, inputs, outputs, ISAS.index(supported_isas()[-1])]
    native.call("grouped_matmul_quantised", tensors, [*sizes, weight.bits, weight.group_size, chunk_rows])
    return out


def _backward_in_c(grad: Tensor, weight: Weight, starts: Tensor, outputs: int, inputs: int) -> Tensor:
    grad = F.pad(grad, (0, outputs - grad.shape[1])) if grad.shape[1] < outputs else grad
    out = grad.new_empty(len(grad), inputs + -inputs % BLOCK)
    buffers = grad.new_empty(torch.get_num_threads(), outputs, BLOCK)
    tensors = [grad, *weight_tensors(weight), None, out, starts, None, None, buffers]
    sizes = [len(grad), len(starts) - 1, inputs, outputs, in_c.BEST_ISA]
    if isinstance(weight, QuantisedWeight):
        native.call("grouped_backward_quantised", tensors, [*sizes, weight.bits, weight.group_size, 0])
        return unrotate(out, weight)
    native.call(f"grouped_backward_{C_NAMES[weight.dtype]}", tensors, [*sizes, 0, 0, 0])
    return out[:, :inputs]
