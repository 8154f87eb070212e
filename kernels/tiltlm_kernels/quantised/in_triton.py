"""Products with quantised weights in Triton. It restores the weights in registers, and never rounds the inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels import quantised
from tiltlm_kernels.attention.triton_blocks import dot
from tiltlm_kernels.backends import cdiv, launch
from tiltlm_kernels.layers.triton_activation import GELU_A, GELU_B
from tiltlm_kernels.quantised import Quantised

BLOCK, PANEL = tl.constexpr(quantised.BLOCK), tl.constexpr(quantised.PANEL)
OFFSET_STEPS = tl.constexpr(quantised.OFFSET_STEPS)
FEW_ROWS = 16


def linear(x: Tensor, weight: Quantised, bias: Tensor | None, gelu: bool, wide: bool) -> Tensor:
    out = x.new_empty(len(x), weight.outputs, dtype=torch.float32 if wide else x.dtype)
    # Few rows wait for memory, so they get many narrow programs that each have much under way.
    rows, width, depth = (FEW_ROWS, 32, 128) if len(x) <= FEW_ROWS else (64, 64, 32)
    grid = cdiv(len(x), rows), cdiv(weight.outputs, width)
    tensors = x.contiguous(), weight.values, weight.scales, weight.offsets, bias, out
    sizes = {"ROWS": rows, "WIDTH": width, "DEPTH": depth, "TRANSPOSED": weight.transposed, "maxnreg": 255}
    if len(x):
        launch(product_kernel, grid, x, *tensors, len(x), weight.inputs, weight.outputs, GELU=gelu, **sizes)
    return out


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    x: tensor,
    values: tensor,
    scales: tensor,
    offsets: tensor,  # None in 8 bits
    bias: tensor,  # or None
    out: tensor,
    count: tensor,
    inputs: tensor,
    outputs: tensor,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,  # outputs of a program
    DEPTH: tl.constexpr,  # inputs at a time
    TRANSPOSED: tl.constexpr,  # panels then run along the inputs, and blocks along the outputs
) -> None:
    BYTES: tl.constexpr = BLOCK * PANEL // (1 if offsets is None else 2)
    PANELS: tl.constexpr = (DEPTH if TRANSPOSED else WIDTH) // PANEL
    BLOCKS: tl.constexpr = (WIDTH if TRANSPOSED else DEPTH) // BLOCK
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    panels = tl.cdiv(inputs if TRANSPOSED else outputs, PANEL)
    blocks = tl.cdiv(outputs if TRANSPOSED else inputs, BLOCK)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(tl.cdiv(inputs, DEPTH)):
        panel = (tl.arange(0, PANELS) + (step if TRANSPOSED else tl.program_id(1)) * PANELS)[:, None, None]
        block = (tl.arange(0, BLOCKS) + (tl.program_id(1) if TRANSPOSED else step) * BLOCKS)[None, :, None]
        at, real = panel.to(tl.int64) * blocks + block, (panel < panels) & (block < blocks)
        packed = tl.load(values + at * BYTES + tl.arange(0, BYTES)[None, None, :], mask=real, other=0)
        by_output = at * PANEL + tl.arange(0, PANEL)[None, None, :]
        scale = tl.load(scales + by_output, mask=real, other=0).to(tl.float32)[:, :, None, :, None]
        if offsets is None:
            weights = tl.reshape(packed, (PANELS, BLOCKS, 16, PANEL, 2)).to(tl.float32) * scale
            weights = tl.permute(weights.to(x.dtype.element_ty), (1, 2, 4, 0, 3))
        else:
            zero = tl.load(offsets + by_output, mask=real, other=0).to(tl.float32)[:, :, None, :, None] / OFFSET_STEPS
            both = tl.reshape(packed, (PANELS, BLOCKS, 4, PANEL, 4))
            low, high = ((both & 15).to(tl.float32) - zero) * scale, ((both >> 4).to(tl.float32) - zero) * scale
            weights = tl.permute(tl.join(low, high).to(x.dtype.element_ty), (1, 5, 2, 4, 0, 3))
        columns = (tl.arange(0, DEPTH) + step * DEPTH)[None, :]
        given = tl.load(x + rows * inputs + columns, mask=(rows < count) & (columns < inputs), other=0)
        tile = tl.reshape(weights, (BLOCKS * BLOCK, PANELS * PANEL))
        total += dot(given, tl.trans(tile) if TRANSPOSED else tile, x.dtype.element_ty == tl.float32)
    places = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    if bias is not None:
        total += tl.load(bias + places, mask=places < outputs, other=0).to(tl.float32)
    if GELU:
        total *= tl.sigmoid(total * (GELU_A + GELU_B * total * total))
    tl.store(out + rows * outputs + places, total, mask=(rows < count) & (places < outputs))
