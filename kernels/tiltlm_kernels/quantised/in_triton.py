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


def product(x: Tensor, weight: Quantised, bias: Tensor | None, gelu: bool, wide: bool) -> Tensor:
    out = x.new_empty(len(x), weight.outputs, dtype=torch.float32 if wide else x.dtype)
    # Few rows wait for memory, so they get many narrow programs that each have much under way.
    rows, panels, blocks = (FEW_ROWS, 2, 4) if len(x) <= FEW_ROWS else (64, 4, 1)
    grid = cdiv(len(x), rows), cdiv(len(weight.values), panels)
    tensors = x.contiguous(), weight.values, weight.scales, weight.offsets, bias, out
    sizes = {"ROWS": rows, "PANELS": panels, "BLOCKS": blocks, "maxnreg": 255}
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
    PANELS: tl.constexpr,  # of a program
    BLOCKS: tl.constexpr,  # at a time
) -> None:
    BYTES: tl.constexpr = BLOCK * PANEL // (1 if offsets is None else 2)
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    panels, blocks = (tl.program_id(1) * PANELS + tl.arange(0, PANELS))[:, None, None], tl.cdiv(inputs, BLOCK)
    total = tl.zeros((ROWS, PANELS * PANEL), tl.float32)
    for first in range(0, blocks, BLOCKS):
        own = (tl.arange(0, BLOCKS) + first)[None, :, None]
        at, real = panels.to(tl.int64) * blocks + own, (panels * PANEL < outputs) & (own < blocks)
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
        columns = (tl.arange(0, BLOCKS * BLOCK) + first * BLOCK)[None, :]
        given = tl.load(x + rows * inputs + columns, mask=(rows < count) & (columns < inputs), other=0)
        total += dot(given, tl.reshape(weights, (BLOCKS * BLOCK, PANELS * PANEL)), x.dtype.element_ty == tl.float32)
    places = (tl.program_id(1) * (PANELS * PANEL) + tl.arange(0, PANELS * PANEL))[None, :]
    if bias is not None:
        total += tl.load(bias + places, mask=places < outputs, other=0).to(tl.float32)
    if GELU:
        total *= tl.sigmoid(total * (GELU_A + GELU_B * total * total))
    tl.store(out + rows * outputs + places, total, mask=(rows < count) & (places < outputs))
