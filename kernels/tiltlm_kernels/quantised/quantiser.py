"""Quantises weights to 8 or 4 bits, and back. A panel is 16 output rows; a block is 32 inputs that share a scale.

On a CPU, quantiser.c does the same rounding several times faster.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.backends import cdiv
from tiltlm_kernels.quantised import BLOCK, PANEL, ZERO_POINT_STEPS, QuantisedWeight, runs_in_c

CPU_CHUNK = 1 << 19  # weights at a time, so that the temporaries stay in a CPU's cache
GPU_CHUNK = 1 << 24
REFITS = 2
# SmoothQuant's alpha, by bits: an input is divided by its RMS to this power, and its weights are multiplied by that.
# Otherwise one large input would take the precision of the rest of its block, since the C matmul rounds x too.
SMOOTHING = {8: 0.6, 4: 0.25}
SEARCH_STEPS, SEARCH_ONE_IN = 8, 6  # in 8 bits: how many scales are tried, and in what fraction of the blocks
MIN_SCALE = 1e-30
GRID_TOLERANCE = 0.03  # in steps: above float16's rounding of a level, and below the 1/15 by which a wrong grid misses


def quantise(
    weight: Tensor,
    bits: int,
    backend: str,
    calibration: Tensor | None = None,
    centre: Tensor | None = None,
    padding: int = 0,
    has_levels: bool = False,
) -> QuantisedWeight:
    """Quantises `weight` [outputs, inputs], of any float dtype.

    `calibration` has typical rows of x: where they are large, the weights are kept more exactly. `centre` [inputs] is
    first subtracted from each row of the weight, and `padding` rows of zeros are appended. `has_levels` is for a weight
    that `fits_int4`, and keeps its levels in 4 bits.
    """
    outputs, inputs, is_int4 = len(weight) + padding, weight.shape[1], bits == 4
    shape = cdiv(outputs, PANEL), cdiv(inputs, BLOCK)
    values = weight.new_empty(*shape, bits, PANEL, 4, dtype=torch.uint8 if is_int4 else torch.int8)
    scales = weight.new_empty(*shape, PANEL, dtype=torch.bfloat16)
    zero_points = torch.empty_like(scales, dtype=torch.uint8) if is_int4 else None
    importance = _input_importance(weight.new_ones(1, inputs) if calibration is None else calibration)
    if importance.numel() != shape[1] * BLOCK:
        raise ValueError(f"calibration must have width {inputs}")
    input_scales = None
    if calibration is not None and backend == "torch" and runs_in_c(calibration) and not has_levels:
        input_scales = importance.flatten()[:inputs] ** (-SMOOTHING[bits] / 2)
        importance.view(-1)[:inputs] *= input_scales.square()
    searched = importance.amax((1, 2)).topk(cdiv(len(importance), SEARCH_ONE_IN)).indices
    is_searched = importance.new_zeros(len(importance), dtype=torch.bool).index_fill_(0, searched, True)
    for panels in panel_chunks(len(values), inputs, weight.is_cpu):
        rows, count = weight[panels.start * PANEL : panels.stop * PANEL].float(), panels.stop - panels.start
        rows = rows if centre is None else rows - centre
        rows = rows if input_scales is None else rows / input_scales
        if rows.shape != (count * PANEL, shape[1] * BLOCK):
            rows = F.pad(rows, (0, -inputs % BLOCK, 0, count * PANEL - len(rows)))
        if native.supports(rows):
            results = [None if x is None else x[panels] for x in (values, scales, zero_points)]
            native.call(
                "quantise", [rows.contiguous(), importance, is_searched, *results], [count, shape[1], has_levels]
            )
            continue
        blocks = rows.reshape(-1, PANEL, shape[1], BLOCK).permute(0, 2, 3, 1).contiguous()  # [.., BLOCK, PANEL]
        if zero_points is None:
            levels, scale = _quantise_int8(blocks, importance, searched)
        else:
            levels, scale, zero_point = _quantise_int4(blocks, importance, has_levels)
            levels, zero_points[panels] = levels[:, :, :16] + 16 * levels[:, :, 16:], zero_point[:, :, 0]
        values[panels], scales[panels] = levels.unflatten(2, (values.shape[2], -1)).mT, scale[:, :, 0]
    return QuantisedWeight(values, scales, zero_points, outputs, inputs, backend, input_scales)


def fits_int4(weight: Tensor) -> bool:
    """Whether the weight was already rounded to 16 even levels in each block, as in GGUF's Q4_0 and Q4_K.

    It samples one block of each row. Most must fit in every panel, since a fused matrix may have parts of other types.
    """
    if weight.shape[1] < BLOCK or (len(weight) > PANEL and not fits_int4(weight[:PANEL])):  # most fail at once
        return False
    rows = torch.arange(len(weight), device=weight.device)
    blocks = weight[:, : weight.shape[1] // BLOCK * BLOCK].unflatten(1, (-1, BLOCK))
    sample = blocks[rows, rows % blocks.shape[1]].float()
    fits = _find_levels(sample)[0].isfinite() | (sample == 0).all(1)
    return bool(F.pad(fits, (0, -len(fits) % PANEL), value=True).view(-1, PANEL).sum(1).min() > PANEL // 2)


def panel_chunks(panels: int, inputs: int, on_cpu: bool) -> list[slice]:
    """Splits a weight's panels into slices of a bounded number of elements."""
    size = max((CPU_CHUNK if on_cpu else GPU_CHUNK) // (PANEL * inputs), 1)
    return [slice(start, min(start + size, panels)) for start in range(0, panels, size)]


def dequantise(weight: QuantisedWeight, panels: slice = slice(None)) -> Tensor:
    """Returns these panels' rows of the weight in float32."""
    levels = weight.values[panels].mT.flatten(2, 3)
    if weight.zero_points is not None:
        levels = torch.cat([levels & 15, levels >> 4], 2) - weight.zero_points[panels, :, None] / ZERO_POINT_STEPS
    rows = (levels * weight.scales[panels, :, None].float()).permute(0, 3, 1, 2).flatten(2).flatten(0, 1)
    rows = rows[: weight.outputs - (panels.start or 0) * PANEL, : weight.inputs]
    return rows if weight.input_scales is None else rows * weight.input_scales


def transpose(weight: QuantisedWeight) -> QuantisedWeight:
    """Returns a transposed view, or on a CPU an 8-bit copy, since the C kernel needs blocks along the inputs."""
    if weight.backend == "triton" or not weight.values.is_cpu:
        return weight.T
    parts = panel_chunks(len(weight.values), weight.inputs, weight.values.is_cpu)
    return quantise(torch.cat([dequantise(weight, part) for part in parts]).T, 8, weight.backend)


def _input_importance(calibration: Tensor) -> Tensor:
    """Returns each input's weight in the rounding error, [blocks, BLOCK, 1]: its relative mean square activation."""
    squares = calibration.float().nan_to_num(0, 0, 0).square_().mean(0)
    squares = squares / squares.mean().clamp(min=MIN_SCALE) + 0.01  # a floor, as other text may use an idle input
    return F.pad(squares, (0, -len(squares) % BLOCK), value=1e-6).view(-1, BLOCK, 1)


def _quantise_int8(blocks: Tensor, importance: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
    """Returns levels and absmax scales. The `top` blocks, with the most important inputs, try larger ones too."""
    scale = _round_scale(blocks.abs().amax(2, keepdim=True) / 127)
    subset, weights = blocks.index_select(1, top), importance.index_select(0, top)
    trials = torch.stack([_round_scale(scale.index_select(1, top) * (1 + step / 64)) for step in range(SEARCH_STEPS)])
    errors = [(subset / x).round_().mul_(x).sub_(subset).square_().mul_(weights).sum(2, keepdim=True) for x in trials]
    scale.index_copy_(1, top, trials.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0])
    return (blocks / scale).round_().clamp_(-127, 127), scale


def _quantise_int4(blocks: Tensor, importance: Tensor, has_levels: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns levels, scales and zero points. From min-max, it alternates rounding and weighted least squares.

    With `has_levels`, a block that already lies on 16 even levels keeps them.
    """
    low, high = blocks.amin(2, keepdim=True).clamp_(max=0), blocks.amax(2, keepdim=True).clamp_(min=0)
    scale, weights = ((high - low) / 15.3).clamp_(min=MIN_SCALE), importance / importance.sum(1, keepdim=True)
    zero, mean = 7.5 - (high + low) / (2 * scale), (blocks * weights).sum(2, keepdim=True)
    centred = (blocks - mean).mul_(weights)
    for _ in range(REFITS):
        levels = torch.addcdiv(zero, blocks, scale).round_().clamp_(0, 15)
        mean_level = (levels * weights).sum(2, keepdim=True)
        levels -= mean_level
        new_scale = (levels * centred).sum(2, keepdim=True) / levels.square_().mul_(weights).sum(2, keepdim=True)
        # A block that lies to one side of 0 may fit best with a zero point that cannot be stored.
        new_zero = mean_level - mean / new_scale
        better = (new_scale > MIN_SCALE) & (new_zero > 0) & (new_zero < 15)
        scale, zero = new_scale.where(better, scale), new_zero.where(better, zero)
    if has_levels:
        steps, zeros = (x.view_as(scale) for x in _find_levels(blocks.mT.reshape(-1, BLOCK)))
        scale, zero = steps.where(steps.isfinite(), scale), zeros.where(steps.isfinite(), zero)
    scale, zero_point = _round_scale(scale), (zero * ZERO_POINT_STEPS).round_().clamp_(0, 255)
    return torch.addcdiv(zero_point / ZERO_POINT_STEPS, blocks, scale).round_().clamp_(0, 15), scale, zero_point


def _find_levels(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scale and zero point of the 16 levels on which each of `blocks` [N, BLOCK] lies, or else NaN."""
    low, high = blocks.aminmax(dim=1)
    scales, zeros = torch.full_like(low, torch.nan), torch.full_like(low, torch.nan)
    left, spans = torch.arange(len(blocks), device=blocks.device), high - low
    fractions = (blocks - low[:, None]).div_(spans[:, None])
    for count in range(15, 0, -1):  # of the steps between a block's least and greatest weight
        levels, scale = fractions * count, spans[left] / count
        zero = -low[left] / scale
        shift = (-zero - GRID_TOLERANCE).ceil_().clamp_(min=0)  # the least weight's level, if it is above 0
        is_even = levels.sub_(levels.round()).abs_().amax(1) < GRID_TOLERANCE
        found = is_even & (shift + count <= 15) & (zero < 255.5 / ZERO_POINT_STEPS)
        scales[left[found]], zeros[left[found]] = scale[found], (zero + shift)[found]
        left, fractions = left[~found], fractions[~found]
    return scales, zeros


def _round_scale(scale: Tensor) -> Tensor:
    return scale.clamp_(min=MIN_SCALE).bfloat16().float()  # the value that will be stored, and never 0
