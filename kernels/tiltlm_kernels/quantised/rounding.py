"""From a weight to its quantised form, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.backends import cdiv
from tiltlm_kernels.quantised import BLOCK, OFFSET_STEPS, PANEL, Quantised

STRETCH = 1 << 19  # weights at a time, so that the temporaries stay in a CPU's cache
GPU_STRETCH = 1 << 24
REFITS = 2
TRIED_SCALES, TRIED_SHARE = 8, 6  # in 8 bits, for one block in so many
SMALLEST_SCALE = 1e-30


def quantise(
    weight: Tensor,
    bits: int,
    backend: str,
    seen: Tensor | None = None,
    centre: Tensor | None = None,
    padding: int = 0,
) -> Quantised:
    """`weight` [outputs, inputs] may have any float dtype.

    `seen` are typical rows of x: where they are large, the weights are kept more exactly. `centre` [inputs] is first
    subtracted from each row of the weight, and so many rows of zeros are added as `padding`.
    """
    outputs, inputs, in_four = len(weight) + padding, weight.shape[1], bits == 4
    shape = cdiv(outputs, PANEL), cdiv(inputs, BLOCK)
    tile, dtype = ((4, PANEL, 4), torch.uint8) if in_four else ((16, PANEL, 2), torch.int8)
    values = weight.new_empty(*shape, *tile, dtype=dtype)
    scales = weight.new_empty(*shape, PANEL, dtype=torch.bfloat16)
    offsets = torch.empty_like(scales, dtype=torch.uint8) if in_four else None
    importance = _importance(weight.new_ones(1, inputs) if seen is None else seen)
    for panels in stretches(len(values), inputs, weight.is_cpu):
        rows = weight[panels.start * PANEL : panels.stop * PANEL].float()
        rows = rows if centre is None else rows - centre
        rows = F.pad(rows, (0, -inputs % BLOCK, 0, (panels.stop - panels.start) * PANEL - len(rows)))
        blocks = rows.reshape(-1, PANEL, shape[1], BLOCK).permute(0, 2, 3, 1).contiguous()  # [.., BLOCK, PANEL]
        if offsets is None:
            whole, scale = _in_eight(blocks, importance)
        else:
            whole, scale, offset = _in_four(blocks, importance)
            whole, offsets[panels] = whole[:, :, :16] + 16 * whole[:, :, 16:], offset[:, :, 0]
        values[panels], scales[panels] = whole.unflatten(2, (values.shape[2], -1)).mT, scale[:, :, 0]
    return Quantised(values, scales, offsets, outputs, inputs, backend)


def stretches(panels: int, inputs: int, on_cpu: bool) -> list[slice]:
    size = max((STRETCH if on_cpu else GPU_STRETCH) // (PANEL * inputs), 1)
    return [slice(start, min(start + size, panels)) for start in range(0, panels, size)]


def restored(weight: Quantised, panels: slice = slice(None)) -> Tensor:
    """These panels' rows of the weight, in float32."""
    whole = weight.values[panels].mT.flatten(2, 3)
    if weight.offsets is not None:
        whole = torch.cat([whole & 15, whole >> 4], 2) - weight.offsets[panels, :, None] / OFFSET_STEPS
    rows = (whole * weight.scales[panels, :, None].float()).permute(0, 3, 1, 2).flatten(2).flatten(0, 1)
    return rows[: weight.outputs - (panels.start or 0) * PANEL, : weight.inputs]


def transposed(weight: Quantised) -> Quantised:
    """A view, except for the C loops. Their blocks must run along the inputs, so they get a copy in 8 bits."""
    if weight.backend == "triton" or not weight.values.is_cpu:
        return weight.T
    parts = stretches(len(weight.values), weight.inputs, weight.values.is_cpu)
    return quantise(torch.cat([restored(weight, part) for part in parts]).T, 8, weight.backend)


def _importance(seen: Tensor) -> Tensor:
    """[blocks, BLOCK, 1]: each input's mean square, with a floor for those that were small only by chance."""
    squares = seen.float().nan_to_num(0, 0, 0).square_().mean(0)
    squares = squares / squares.mean().clamp(min=SMALLEST_SCALE) + 0.01
    return F.pad(squares, (0, -len(squares) % BLOCK), value=1e-6).view(-1, BLOCK, 1)


def _in_eight(blocks: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The blocks with the most important inputs try slightly larger scales, one of which may suit those well."""
    scale = _stored(blocks.abs().amax(2, keepdim=True) / 127)
    heavy = importance.amax((1, 2)).topk(cdiv(len(importance), TRIED_SHARE)).indices
    own, weights = blocks.index_select(1, heavy), importance.index_select(0, heavy)
    tried = torch.stack([_stored(scale.index_select(1, heavy) * (1 + step / 64)) for step in range(TRIED_SCALES)])
    errors = [(own / x).round_().mul_(x).sub_(own).square_().mul_(weights).sum(2, keepdim=True) for x in tried]
    scale.index_copy_(1, heavy, tried.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0])
    return (blocks / scale).round_().clamp_(-127, 127), scale


def _in_four(blocks: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From a grid that spans the block, it rounds and then refits the grid by weighted least squares, in turn."""
    low, high = blocks.amin(2, keepdim=True).clamp_(max=0), blocks.amax(2, keepdim=True).clamp_(min=0)
    scale, shares = ((high - low) / 15.3).clamp_(min=SMALLEST_SCALE), importance / importance.sum(1, keepdim=True)
    zero, mean = 7.5 - (high + low) / (2 * scale), (blocks * shares).sum(2, keepdim=True)
    centred = (blocks - mean).mul_(shares)
    for _ in range(REFITS):
        whole = torch.addcdiv(zero, blocks, scale).round_().clamp_(0, 15)
        middle = (whole * shares).sum(2, keepdim=True)
        whole -= middle
        fitted = (whole * centred).sum(2, keepdim=True) / whole.square_().mul_(shares).sum(2, keepdim=True)
        # A block that lies to one side of 0 may fit best with an offset that cannot be stored.
        moved = middle - mean / fitted
        better = (fitted > SMALLEST_SCALE) & (moved > 0) & (moved < 15)
        scale, zero = fitted.where(better, scale), moved.where(better, zero)
    scale, offset = _stored(scale), (zero * OFFSET_STEPS).round_().clamp_(0, 255)
    return torch.addcdiv(offset / OFFSET_STEPS, blocks, scale).round_().clamp_(0, 15), scale, offset


def _stored(scale: Tensor) -> Tensor:
    return scale.clamp_(min=SMALLEST_SCALE).bfloat16().float()
