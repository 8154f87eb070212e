"""A mixture of experts without Triton: in C where that is supported, and otherwise in torch operations."""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.backends import cdiv
from tiltlm_kernels.matmul import Weight, in_c
from tiltlm_kernels.moe import Activation, Routing, expert_shape, torch_ops
from tiltlm_kernels.quantised import QuantisedWeight
from tiltlm_kernels.quantised.in_torch import BLOCK_WORDS, ISAS, runs_in_c, supported_isas

CHUNK_WORDS = 1 << 16  # of an expert's quantised rows, which stay in the L2 cache while its panels pass
TILE_ROWS = 8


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
    experts, rows = len(starts) - 1, len(x if tokens is None else tokens)
    outputs, inputs = expert_shape(weight, experts, x, transposed)
    if transposed or not (
        runs_in_c(x) if isinstance(weight, QuantisedWeight) else native.supports(x) and weight.ndim > 2
    ):
        return torch_ops.grouped_linear(x, weight, bias, starts, tokens, transposed)
    x, out = x.contiguous(), x.new_empty(rows, outputs)
    if isinstance(weight, QuantisedWeight):
        row_words = weight.values.shape[1] * BLOCK_WORDS
        chunk_rows = min(cdiv(CHUNK_WORDS, row_words * TILE_ROWS) * TILE_ROWS, rows)
        counts = len(x), torch.get_num_threads() * chunk_rows
        buffers = [x.new_empty(count * row_words, dtype=torch.int32) for count in counts]
        tensors = [x, weight.values, weight.scales, weight.zero_points, bias, out, starts, tokens, *buffers]
        sizes = [len(x), experts, inputs, outputs, chunk_rows, ISAS.index(supported_isas()[-1])]
        native.call("grouped_matmul_quantised", tensors, sizes)
        return out
    if tokens is not None:
        x, unsorted = x.new_empty(rows, inputs), x
        native.call("moe_gather", [unsorted, tokens, x], [rows, inputs * x.itemsize])
    tensors = [x, weight, None, None, bias, out, starts, None, None, None]
    name = "grouped_matmul_f32" if x.dtype == torch.float32 else "grouped_matmul_bf16"
    native.call(name, tensors, [rows, experts, inputs, outputs, 0, in_c.BEST_ISA])
    return out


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
