"""Both operations in Triton: a scan over the logits, then a finish for each row. Nothing here syncs with the host."""

import torch
import triton
from torch import Tensor

from tiltlm_kernels.backends import launching_on
from tiltlm_kernels.sampling.bias import BiasRows
from tiltlm_kernels.sampling.settings import Sampling, Threshold
from tiltlm_kernels.sampling.triton_args import Choice, Inputs, Summary
from tiltlm_kernels.sampling.triton_finish import SMALL_K, finish_kernel
from tiltlm_kernels.sampling.triton_scan import GROUP, TILE, scan_kernel


def sample(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling) -> Tensor:
    return _launch(_inputs(logits, logits, None, bias, sampling), uniform, None)


def sample_pair(
    clean: Tensor,
    steered: Tensor,
    uniform: Tensor,
    bias: BiasRows,
    sampling: Sampling,
    gm_scale: Tensor,
    threshold: Threshold,
) -> tuple[Tensor, Tensor]:
    ids = torch.empty(len(clean), dtype=torch.int64, device=clean.device)
    stride = threshold.valence.stride(0) if len(clean) > 1 else 0  # one row's is arbitrary, and would recompile
    choice = Choice(threshold.valence, stride, threshold.direction, threshold.min_change, ids)
    return ids, _launch(_inputs(clean, steered, gm_scale, bias, sampling), uniform, choice)


def _inputs(clean: Tensor, steered: Tensor, gm_scale: Tensor | None, bias: BiasRows, sampling: Sampling) -> Inputs:
    logits = (clean, clean.stride(0), steered, steered.stride(0), gm_scale)
    table = (bias.table, bias.table.stride(0), bias.rows, bias.scale, bias.once, bias.used)
    return Inputs(clean.shape[1], *logits, *table, *sampling)


def _launch(inputs: Inputs, uniform: Tensor, choice: Choice | None) -> Tensor:
    """One token for each uniform."""
    device, lanes, rows = uniform.device, uniform.numel(), len(uniform)
    drawn = torch.empty(uniform.shape, dtype=torch.int64, device=device)
    if not rows:
        return drawn
    tiles = triton.cdiv(inputs.vocab, TILE.value)
    summary = Summary(
        group_max=torch.empty(lanes, tiles * TILE.value // GROUP.value, dtype=torch.float32, device=device),
        tile_max=torch.empty(lanes, tiles, dtype=torch.float32, device=device),
        tile_mass=torch.empty(lanes, tiles, dtype=torch.float32, device=device),
        best_groups=torch.empty(lanes, SMALL_K.value, dtype=torch.int32, device=device),
    )
    slots = inputs.rows.shape[1]
    # The finish must compute the very scores that the scan saw, so neither may contract a multiply and an add.
    options = {"PAIR": choice is not None, "enable_fp_fusion": False}
    with launching_on(device):
        scan_kernel[rows, tiles](inputs, summary, slots, num_warps=16, **options)
        finish_kernel[(rows,)](
            inputs, summary, slots, uniform, drawn, choice, TILES=triton.next_power_of_2(tiles), num_warps=16, **options
        )
    return drawn
