"""The Triton backend for a mixture of experts. Routing is two launches, and each other function is one."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels.backends import cdiv, launch, next_power_of_2
from tiltlm_kernels.layers.in_triton import GELU_A, GELU_B
from tiltlm_kernels.layers.triton_norm import load_f32
from tiltlm_kernels.matmul import Weight
from tiltlm_kernels.moe import Activation, Routing, expert_shape, weight_tensors
from tiltlm_kernels.moe.triton_matmul import TILE_GROUP, grouped_matmul_kernel
from tiltlm_kernels.moe.triton_routing import route_kernel, sort_rows_kernel
from tiltlm_kernels.quantised.in_triton import FEW_ROWS

BLOCK = tl.constexpr(1024)  # elements of a program


def route(logits: Tensor, num_experts: int, top_k: int, renormalise: bool, scales: Tensor | None) -> Routing:
    routing, block_e = Routing.empty(logits, num_experts, top_k), next_power_of_2(num_experts)
    block_m = max(BLOCK.value // 2 // block_e, 1)
    tensors = logits.contiguous(), scales, routing.weights, routing.experts
    sizes = {"STRIDE": logits.shape[1], "BLOCK_M": block_m, "BLOCK_E": block_e, "EXPERTS": num_experts, "TOP_K": top_k}
    launch(route_kernel, (cdiv(len(logits), block_m),), logits, *tensors, len(logits), RENORMALISE=renormalise, **sizes)
    launch(sort_rows_kernel, (num_experts,), logits, *routing[1:], len(routing.tokens), TOP_K=top_k, BLOCK=BLOCK.value)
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
    outputs, inputs = (inputs, outputs) if transposed else (outputs, inputs)
    if rows <= FEW_ROWS * experts:  # memory-bound, so many narrow programs, each with many loads in flight
        block_m, block_n, block_k = FEW_ROWS, 32, 256 // x.itemsize
    else:
        block_m, block_n, block_k = (64, 128, 64) if isinstance(weight, Tensor) and x.itemsize == 2 else (64, 64, 32)
    warps = 8 if x.itemsize == 4 else 4  # float32 has no tensor cores, and 4 warps would run out of registers
    max_tiles = min(rows, rows // block_m + experts)  # however the rows fall, as each expert has one partial tile
    grid, out = (
        (TILE_GROUP.value, cdiv(outputs, block_n), cdiv(max_tiles, TILE_GROUP.value)),
        x.new_empty(rows, outputs),
    )
    sizes = {"EXPERTS": experts, "X_WIDTH": x.shape[1], "INPUTS": inputs, "OUTPUTS": outputs, "TRANSPOSED": transposed}
    blocks = {"BLOCK_E": next_power_of_2(experts), "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
    tensors = x.contiguous(), *weight_tensors(weight)[:3], bias, starts, tokens, out
    launch(grouped_matmul_kernel, grid, x, *tensors, **sizes, **blocks, num_warps=warps, maxnreg=255)
    return out


def activate(gate_up: Tensor, activation: Activation, grad: Tensor | None = None) -> Tensor:
    (gelu, alpha, limit), rows, width = activation, len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width) if grad is None else grad.new_empty(gate_up.shape)
    linear, cubic = (GELU_A.value, GELU_B.value) if gelu else (alpha, 0)
    tensors = gate_up.contiguous(), None if grad is None else grad.contiguous(), out
    constants = {"WIDTH": width, "LINEAR": float(linear), "CUBIC": float(cubic), "LIMIT": float(limit)}
    launch(expert_activation_kernel, (cdiv(rows * width, BLOCK.value),), out, *tensors, rows, **constants)
    return out


def weighted_sum(
    y: Tensor, routing: Routing, width: int, shared: Tensor | None = None, gates: Tensor | None = None
) -> Tensor:
    (tokens, top_k), out = routing.rows.shape, y.new_empty(len(routing.rows), width)
    tensors = y.contiguous(), routing.weights, routing.rows, None if shared is None else shared.contiguous(), gates, out
    strides = {"Y_STRIDE": y.shape[1], "GATE_STRIDE": 0 if gates is None else gates.stride(0)}
    grid = (cdiv(tokens * width, BLOCK.value),)
    launch(weighted_sum_kernel, grid, y, *tensors, tokens, TOP_K=top_k, WIDTH=width, **strides)
    return out


@triton.jit(do_not_specialize=["rows"])
def expert_activation_kernel(
    gate_up: tensor,  # [rows, 2 * WIDTH]
    grad: tensor,  # the output's gradient; None in the forward pass
    out: tensor,
    rows: tensor,
    WIDTH: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Computes gate * sigmoid(LINEAR * gate + CUBIC * gate^3) * up, or gate_up's gradient if `grad` is given."""
    out_offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, offsets = out_offsets < rows.to(tl.int64) * WIDTH, out_offsets // WIDTH * (2 * WIDTH) + out_offsets % WIDTH
    raw_gate, raw_up = load_f32(gate_up + offsets, mask), load_f32(gate_up + offsets + WIDTH, mask)
    gate, up = raw_gate, raw_up
    if LIMIT > 0:  # `where` keeps a NaN, which a GPU's minimum would drop
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    sigmoid = tl.sigmoid(gate * (LINEAR + CUBIC * gate * gate))
    if grad is None:
        tl.store(out + out_offsets, gate * sigmoid * up, mask=mask)
    else:
        dout = load_f32(grad + out_offsets, mask)
        gate_grad = dout * up * sigmoid * (1 + (1 - sigmoid) * gate * (LINEAR + 3 * CUBIC * gate * gate))
        up_grad = dout * gate * sigmoid
        if LIMIT > 0:
            gate_grad = tl.where(raw_gate > LIMIT, 0.0, gate_grad)
            up_grad = tl.where(tl.abs(raw_up) > LIMIT, 0.0, up_grad)
        tl.store(out + offsets, gate_grad, mask=mask)
        tl.store(out + offsets + WIDTH, up_grad, mask=mask)


@triton.jit(do_not_specialize=["num_tokens"])
def weighted_sum_kernel(
    y: tensor,
    weights: tensor,
    rows: tensor,
    shared: tensor,  # or None
    gates: tensor,
    out: tensor,
    num_tokens: tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    Y_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
) -> None:
    """Sums each token's weighted rows in a fixed order, so with no atomics, and adds the gated shared expert."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, mask, total = offsets // WIDTH, offsets < num_tokens.to(tl.int64) * WIDTH, tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + k, mask=mask, other=0).to(tl.int64)
        total += load_f32(weights + token * TOP_K + k, mask) * load_f32(y + row * Y_STRIDE + offsets % WIDTH, mask)
    if shared is not None:
        total += tl.sigmoid(load_f32(gates + token * GATE_STRIDE, mask)) * load_f32(shared + offsets, mask)
    tl.store(out + offsets, total, mask=mask)
