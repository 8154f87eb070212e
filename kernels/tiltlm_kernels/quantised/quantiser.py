"""Quantises weights, and dequantises them. On a CPU, quantiser.c does the same rounding several times faster."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.backends import cdiv
from tiltlm_kernels.quantised import BLOCK, PANEL, QuantisedWeight, runs_in_c, zero_point_steps

CPU_CHUNK = 1 << 19  # weights at a time, so that the temporaries stay in a CPU's cache
GPU_CHUNK = 1 << 24
REFITS = 2
CLIPPED_STEPS = 0.01  # for each weight of a group: how far the first fit's levels fall short of the weights' range
ROTATED_GROUP_SIZES = {8: 256, 6: 128, 4: 64}  # by bits, where the number of inputs allows
SMOOTHING = 0.4  # SmoothQuant's alpha. It is under a half since the calibration's tokens are not those of a text
SAMPLED_ROWS = 1024  # at least, from which the size of each input's weights is estimated
SEARCH_STEPS, SEARCH_ONE_IN = 8, 6  # in 8 bits: how many scales are tried, and in what fraction of the groups
MIN_SCALE = 1e-30
FIT_ROWS = 16  # the smallest part of a fused matrix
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
    outputs, inputs = len(weight) + padding, weight.shape[1]
    if calibration is not None and calibration.shape[1] != inputs:
        raise ValueError(f"calibration must have width {inputs}")
    rotates, width = is_rotated(backend, calibration) and not has_levels, inputs + -inputs % BLOCK
    size = math.gcd(ROTATED_GROUP_SIZES[bits], width) if rotates else BLOCK
    num_panels, groups = cdiv(outputs, PANEL), width // size
    values = weight.new_empty(num_panels, width // BLOCK, bits, PANEL, 4, dtype=torch.uint8 if bits < 8 else torch.int8)
    scales = weight.new_empty(num_panels, groups, PANEL, dtype=torch.bfloat16)
    zero_points = torch.empty_like(scales, dtype=torch.uint8) if bits < 8 else None
    importance, input_scales = _mean_squares(weight.new_ones(1, inputs) if calibration is None else calibration), None
    if rotates:
        input_scales, importance = _smoothing_factors(weight, centre, importance), importance.new_ones(width)
    importance = F.pad(importance, (0, width - len(importance)), value=1e-6).view(groups, size, 1)
    searched = importance.amax((1, 2)).topk(0 if rotates else cdiv(groups, SEARCH_ONE_IN)).indices
    is_searched = importance.new_zeros(groups, dtype=torch.bool).index_fill_(0, searched, True)
    for panels in panel_chunks(num_panels, inputs, weight.is_cpu):
        rows, count = weight[panels.start * PANEL : panels.stop * PANEL].float(), panels.stop - panels.start
        rows = rows if centre is None else rows - centre
        if rows.shape != (count * PANEL, width):
            rows = F.pad(rows, (0, width - inputs, 0, count * PANEL - len(rows)))
        rows = rows if input_scales is None else rows / input_scales
        if native.supports(rows):
            results = [None if x is None else x[panels] for x in (values, scales, zero_points)]
            sizes = [count, groups, size, bits, rotates, has_levels]
            native.call("quantise", [rows.contiguous(), importance, is_searched, *results], sizes)
            continue
        rows = hadamard(rows, size) / size if rotates else rows
        grouped = rows.reshape(-1, PANEL, groups, size).permute(0, 2, 3, 1).contiguous()  # [.., size, PANEL]
        if zero_points is None:
            levels, scale = _fit_symmetric(grouped, importance, searched)
        else:
            levels, scale, zero_point = _fit_affine(grouped, bits, importance, has_levels)
            zero_points[panels] = zero_point[:, :, 0]
        values[panels], scales[panels] = _pack(levels.to(values.dtype), bits), scale[:, :, 0]
    return QuantisedWeight(values, scales, zero_points, outputs, inputs, backend, input_scales)


def is_rotated(backend: str, calibration: Tensor | None) -> bool:
    """Whether `quantise` makes the C matmul's form of a weight, which alone can have 6 bits."""
    return calibration is not None and backend == "torch" and runs_in_c(calibration)


def hadamard(x: Tensor, size: int) -> Tensor:
    """Multiplies each group of x's last dimension by the Hadamard matrix. Doing so twice multiplies x by `size`."""
    matrix = functools.reduce(torch.kron, [x.new_tensor([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    return (x.unflatten(-1, (-1, size)) @ matrix).flatten(-2)


def unrotate(x: Tensor, weight: QuantisedWeight) -> Tensor:
    """Maps rows of the stored weights, or sums of them, [N, blocks * BLOCK] to the original's [N, inputs]."""
    if weight.input_scales is not None:
        x = hadamard(x, weight.group_size) * weight.input_scales
    return x[:, : weight.inputs]


def fits_int4(weight: Tensor) -> bool:
    """Whether the weight was already rounded to 16 even levels in each block, as in GGUF's Q4_0 and Q4_K.

    It samples one block of each row. Most of every `FIT_ROWS` must fit, since a fused matrix may have other types too.
    """
    if weight.shape[1] < BLOCK or (len(weight) > FIT_ROWS and not fits_int4(weight[:FIT_ROWS])):  # most fail at once
        return False
    rows = torch.arange(len(weight), device=weight.device)
    blocks = weight[:, : weight.shape[1] // BLOCK * BLOCK].unflatten(1, (-1, BLOCK))
    sample = blocks[rows, rows % blocks.shape[1]].float()
    fits = _find_levels(sample)[0].isfinite() | (sample == 0).all(1)
    return bool(F.pad(fits, (0, -len(fits) % FIT_ROWS), value=True).view(-1, FIT_ROWS).sum(1).min() > FIT_ROWS // 2)


def panel_chunks(panels: int, inputs: int, on_cpu: bool) -> list[slice]:
    """Splits a weight's panels into slices of a bounded number of elements."""
    size = max((CPU_CHUNK if on_cpu else GPU_CHUNK) // (PANEL * inputs), 1)
    return [slice(start, min(start + size, panels)) for start in range(0, panels, size)]


def dequantise(weight: QuantisedWeight, panels: slice = slice(None)) -> Tensor:
    """Returns these panels' rows of the weight in float32."""
    levels = _unpack(weight.values[panels]).unflatten(1, (-1, weight.group_size))  # [panels, groups, size, PANEL]
    if weight.zero_points is not None:
        levels = levels - weight.zero_points[panels, :, None] / zero_point_steps(weight.bits)
    rows = (levels * weight.scales[panels, :, None].float()).permute(0, 3, 1, 2).flatten(2).flatten(0, 1)
    return unrotate(rows[: weight.outputs - (panels.start or 0) * PANEL], weight)


def transpose(weight: QuantisedWeight) -> QuantisedWeight:
    """Returns a transposed view, or on a CPU an 8-bit copy, since the C kernel needs groups along the inputs."""
    if weight.backend == "triton" or not weight.values.is_cpu:
        return weight.T
    parts = panel_chunks(len(weight.values), weight.inputs, weight.values.is_cpu)
    matrix = torch.cat([dequantise(weight, part) for part in parts]).T
    return quantise(matrix, 8, weight.backend, None if weight.input_scales is None else torch.ones_like(matrix[:1]))


def _pack(levels: Tensor, bits: int) -> Tensor:
    """From [panels, groups, size, PANEL] to the layout of `QuantisedWeight.values`."""
    words, spare = levels.view(len(levels), -1, BLOCK // 4, 4, PANEL).mT, 8 - bits
    if not spare:
        return words
    pieces = [words[:, :, bits:] >> shift & (1 << spare) - 1 for shift in range(0, bits, spare)]
    return words[:, :, :bits] | torch.stack(pieces, 3).flatten(2, 3) << bits


def _unpack(values: Tensor) -> Tensor:
    """Returns the levels of `QuantisedWeight.values`: [panels, inputs, PANEL]."""
    if spare := 8 - (bits := values.shape[2]):
        pieces = (values >> bits).unflatten(2, (spare, -1)).unbind(3)
        high = functools.reduce(lambda high, piece: high << spare | piece, reversed(pieces))
        values = torch.cat([values & (1 << bits) - 1, high], 2)
    return values.mT.flatten(1, 3)


def _mean_squares(x: Tensor) -> Tensor:
    """Returns each column's mean square, relative to the others'."""
    squares = x.float().nan_to_num(0, 0, 0).square_().mean(0)
    return squares / squares.mean().clamp(min=MIN_SCALE) + 0.01  # a floor, as other text may use an idle input


def _smoothing_factors(weight: Tensor, centre: Tensor | None, input_squares: Tensor) -> Tensor:
    """Returns `input_scales`. They give an input and its weights about the same size, where the error is least.

    Their signs are random, or the Hadamard transform would gather inputs of one sign into a single large one.
    """
    rows = weight[:: max(len(weight) // SAMPLED_ROWS, 1)].float()
    factors = _mean_squares(rows if centre is None else rows - centre) ** 0.25 / input_squares ** (SMOOTHING / 2)
    signs = torch.randint(2, factors.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return F.pad(factors * signs, (0, -len(factors) % BLOCK), value=1)


def _fit_symmetric(groups: Tensor, importance: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
    """Returns levels and absmax scales. The `top` groups, with the most important inputs, try larger ones too."""
    scale = _round_scale(groups.abs().amax(2, keepdim=True) / 127)
    subset, weights = groups.index_select(1, top), importance.index_select(0, top)
    trials = torch.stack([_round_scale(scale.index_select(1, top) * (1 + step / 64)) for step in range(SEARCH_STEPS)])
    errors = [(subset / x).round_().mul_(x).sub_(subset).square_().mul_(weights).sum(2, keepdim=True) for x in trials]
    scale.index_copy_(1, top, trials.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0])
    return (groups / scale).round_().clamp_(-127, 127), scale


def _fit_affine(groups: Tensor, bits: int, importance: Tensor, has_levels: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns levels, scales and zero points. From min-max, it alternates rounding and weighted least squares.

    With `has_levels`, a group that already lies on 16 even levels keeps them.
    """
    top, weights = (1 << bits) - 1, importance / importance.sum(1, keepdim=True)
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    scale = ((high - low) / (top + CLIPPED_STEPS * groups.shape[2])).clamp_(min=MIN_SCALE)
    zero, mean = top / 2 - (high + low) / (2 * scale), (groups * weights).sum(2, keepdim=True)
    centred = (groups - mean).mul_(weights)
    for _ in range(REFITS):
        levels = torch.addcdiv(zero, groups, scale).round_().clamp_(0, top)
        mean_level = (levels * weights).sum(2, keepdim=True)
        levels -= mean_level
        new_scale = (levels * centred).sum(2, keepdim=True) / levels.square_().mul_(weights).sum(2, keepdim=True)
        # A group that lies to one side of 0 may fit best with a zero point that cannot be stored.
        new_zero = mean_level - mean / new_scale
        better = (new_scale > MIN_SCALE) & (new_zero > 0) & (new_zero < top)
        scale, zero = new_scale.where(better, scale), new_zero.where(better, zero)
    if has_levels:
        steps, zeros = (x.view_as(scale) for x in _find_levels(groups.mT.reshape(-1, BLOCK)))
        scale, zero = steps.where(steps.isfinite(), scale), zeros.where(steps.isfinite(), zero)
    scale, zero_point = _round_scale(scale), (zero * zero_point_steps(bits)).round_().clamp_(0, 255)
    levels = torch.addcdiv(zero_point / zero_point_steps(bits), groups, scale).round_().clamp_(0, top)
    return levels, scale, zero_point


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
        found = is_even & (shift + count <= 15) & (zero < 255.5 / zero_point_steps(4))
        scales[left[found]], zeros[left[found]] = scale[found], (zero + shift)[found]
        left, fractions = left[~found], fractions[~found]
    return scales, zeros


def _round_scale(scale: Tensor) -> Tensor:
    return scale.clamp_(min=MIN_SCALE).bfloat16().float()  # the value that will be stored, and never 0
