"""Both operations in Triton: a scan over the logits, then a finish for each row. Nothing here syncs with the host."""

from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.backends import cdiv, launch, power_of_two
from tiltlm_kernels.sampling.bias import BiasRows
from tiltlm_kernels.sampling.settings import Pair, Sampling
from tiltlm_kernels.sampling.triton_args import Choice, Inputs, Summary
from tiltlm_kernels.sampling.triton_finish import finish_kernel
from tiltlm_kernels.sampling.triton_narrow import histogram_kernel, list_kernel
from tiltlm_kernels.sampling.triton_scan import BINS, SMALL_K, TILE, scan_kernel
from tiltlm_kernels.sampling.triton_scores import GROUP

NARROWING_PROGRAMS = 512  # enough to fill a GPU, and few enough to cost nothing where no row searches


def sample(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling) -> Tensor:
    return _launch(_inputs(logits, logits, None, bias, sampling), uniform, None)


def sample_pair(
    clean: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling, pair: Pair
) -> tuple[Tensor, Tensor]:
    ids = torch.empty(len(clean), dtype=torch.int64, device=clean.device)
    stride = pair.valence.stride(0) if len(clean) > 1 else 0  # one row's is arbitrary, and would recompile
    choice = Choice(pair.valence, stride, _aligned(pair.direction), _aligned(pair.min_change), ids)
    return ids, _launch(_inputs(clean, pair.steered, pair.gm_scale, bias, sampling), uniform, choice)


def _inputs(clean: Tensor, steered: Tensor, gm_scale: Tensor | None, bias: BiasRows, sampling: Sampling) -> Inputs:
    logits = (clean, clean.stride(0), steered, steered.stride(0), None if gm_scale is None else _aligned(gm_scale))
    allowed, masked = (bias.used, 0) if bias.allowed is None else (bias.allowed, 16)  # 1 would compile a second form
    by_row = map(_aligned, (bias.rows, bias.scale, bias.once, bias.used, allowed, *sampling))
    return Inputs._make((clean.shape[1], *logits, bias.table, bias.table.stride(0), *by_row, masked))


def _aligned(small: Tensor) -> Tensor:
    """Triton would compile anew for each way in which the slices in a tuple can be aligned."""
    return small.clone() if small.data_ptr() % 16 else small


def _launch(inputs: Inputs, uniform: Tensor, choice: Choice | None) -> Tensor:
    """One token for each uniform."""
    lanes, rows, tiles = uniform.numel(), len(uniform), cdiv(inputs.vocab, TILE.value)
    drawn = uniform.new_empty(uniform.shape, dtype=torch.int64)
    if not rows:
        return drawn

    def room(each: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return uniform.new_empty(lanes, each, dtype=dtype)

    summary = Summary(
        group_max=room(tiles * TILE.value // GROUP.value),
        best_groups=room(SMALL_K.value, torch.int32),
        tile_max=room(tiles),
        tile_floor=room(tiles),
        tile_mass=room(tiles),
        histogram=room(BINS.value, torch.int64),
        edge=room(1, torch.int32),
        listed=room(tiles * TILE.value),
        tile_listed=room(tiles, torch.int32),
        tile_sure=room(tiles),
    )
    # Every kernel must compute the very scores that the scan saw, so none may contract a multiply and an add.
    options: dict[str, Any] = {"PAIR": choice is not None, "enable_fp_fusion": False, "num_warps": 16, "maxnreg": 128}
    shared = uniform, inputs, summary, inputs.rows.shape[1]
    launch(scan_kernel, (rows, tiles), *shared, **options)
    options |= {"TILES": power_of_two(tiles), "num_stages": 1}
    narrowing_grid = rows, min(tiles, cdiv(NARROWING_PROGRAMS, rows))
    for kernel in (histogram_kernel, list_kernel):
        launch(kernel, narrowing_grid, *shared, **options | {"num_warps": 8, "maxnreg": 255})
    launch(finish_kernel, (rows,), *shared, uniform, drawn, choice, **options)
    return drawn
