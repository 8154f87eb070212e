"""The Triton matmul with quantised weights. It dequantises them in registers, and never quantises the inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels import quantised
from tiltlm_kernels.attention.triton_common import dot
from tiltlm_kernels.backends import cdiv, launch
from tiltlm_kernels.layers.in_triton import GELU_A, GELU_B
from tiltlm_kernels.layers.triton_norm import load_f32
from tiltlm_kernels.quantised import QuantisedWeight

BLOCK, PANEL = tl.constexpr(quantised.BLOCK), tl.constexpr(quantised.PANEL)
ZERO_POINT_STEPS = tl.constexpr(quantised.zero_point_steps(4))
FEW_ROWS = 16


def linear(x: Tensor, weight: QuantisedWeight, bias: Tensor | None, gelu: bool, out_f32: bool) -> Tensor:
    out = x.new_empty(len(x), weight.outputs, dtype=torch.float32 if out_f32 else x.dtype)
    # A small batch is memory-bound, so it gets many narrow programs, each with many loads in flight.
    block_m, block_n, block_k = (FEW_ROWS, 32, 128) if len(x) <= FEW_ROWS else (64, 64, 32)
    grid = cdiv(len(x), block_m), cdiv(weight.outputs, block_n)
    tensors = x.contiguous(), weight.values, weight.scales, weight.zero_points, bias, out
    sizes = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
    options = {"GELU": gelu, "TRANSPOSED": weight.transposed, "maxnreg": 255}
    if len(x):
        launch(quantised_matmul_kernel, grid, x, *tensors, len(x), weight.inputs, weight.outputs, **sizes, **options)
    return out


@triton.jit(do_not_specialize=["num_rows"])
def quantised_matmul_kernel(
    x: tensor,
    values: tensor,  # [panels, blocks, bytes]: a panel is PANEL outputs, and a block BLOCK inputs that share a scale
    scales: tensor,
    zero_points: tensor,  # None in 8 bits
    bias: tensor,  # or None
    out: tensor,
    num_rows: tensor,
    inputs: tensor,
    outputs: tensor,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,  # outputs of a program
    BLOCK_K: tl.constexpr,  # inputs of one iteration
    TRANSPOSED: tl.constexpr,  # panels then run along the inputs, and blocks along the outputs
) -> None:
    """Computes one [BLOCK_M, BLOCK_N] tile of x @ weight.T + bias, with an optional GELU."""
    dtype: tl.constexpr = x.dtype.element_ty
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(inputs, BLOCK_K)):
        tile = load_weights(
            values, scales, zero_points, step, tl.program_id(1), inputs, outputs, BLOCK_K, BLOCK_N, TRANSPOSED, dtype
        )
        columns = (tl.arange(0, BLOCK_K) + step * BLOCK_K)[None, :]
        x_tile = tl.load(x + rows * inputs + columns, mask=(rows < num_rows) & (columns < inputs), other=0)
        acc += dot(x_tile, tile, dtype == tl.float32)
    out_columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    if bias is not None:
        acc += load_f32(bias + out_columns, out_columns < outputs)
    if GELU:
        acc *= tl.sigmoid(acc * (GELU_A + GELU_B * acc * acc))
    tl.store(out + rows * outputs + out_columns, acc, mask=(rows < num_rows) & (out_columns < outputs))


@triton.jit
def load_weights(
    values: tensor,
    scales: tensor,
    zero_points: tensor,
    tile_k: tensor,  # the tile's index along the inputs
    tile_n: tensor,  # and along the outputs
    inputs: tensor,
    outputs: tensor,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tensor:
    """Returns one [BLOCK_K, BLOCK_N] tile of weight.T, dequantised. Past the weight's edges it is 0."""
    BYTES: tl.constexpr = BLOCK * PANEL // (1 if zero_points is None else 2)
    PANELS: tl.constexpr = (BLOCK_K if TRANSPOSED else BLOCK_N) // PANEL
    BLOCKS: tl.constexpr = (BLOCK_N if TRANSPOSED else BLOCK_K) // BLOCK
    panels = tl.cdiv(inputs if TRANSPOSED else outputs, PANEL)
    blocks = tl.cdiv(outputs if TRANSPOSED else inputs, BLOCK)
    panel = (tl.arange(0, PANELS) + (tile_k if TRANSPOSED else tile_n) * PANELS)[:, None, None]
    block = (tl.arange(0, BLOCKS) + (tile_n if TRANSPOSED else tile_k) * BLOCKS)[None, :, None]
    tile_ids, mask = panel.to(tl.int64) * blocks + block, (panel < panels) & (block < blocks)
    packed = tl.load(values + tile_ids * BYTES + tl.arange(0, BYTES)[None, None, :], mask=mask, other=0)
    scale_offsets = tile_ids * PANEL + tl.arange(0, PANEL)[None, None, :]
    scale = load_f32(scales + scale_offsets, mask)[:, :, None, :, None]
    if zero_points is None:
        weights = tl.reshape(packed, (PANELS, BLOCKS, 8, PANEL, 4)).to(tl.float32) * scale
        weights = tl.permute(weights.to(DTYPE), (1, 2, 4, 0, 3))
    else:
        zero = load_f32(zero_points + scale_offsets, mask)[:, :, None, :, None] / ZERO_POINT_STEPS
        nibbles = tl.reshape(packed, (PANELS, BLOCKS, 4, PANEL, 4))
        low, high = ((nibbles & 15).to(tl.float32) - zero) * scale, ((nibbles >> 4).to(tl.float32) - zero) * scale
        weights = tl.permute(tl.join(low, high).to(DTYPE), (1, 5, 2, 4, 0, 3))
    tile = tl.reshape(weights, (BLOCKS * BLOCK, PANELS * PANEL))
    return tl.trans(tile) if TRANSPOSED else tile
