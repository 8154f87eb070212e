"""Launches the Triton sampling kernels: scan, histogram, shortlist and sample. Nothing here syncs with the host."""

from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.backends import cdiv, launch, next_power_of_2
from tiltlm_kernels.sampling.bias import BiasRows
from tiltlm_kernels.sampling.settings import PairArgs, SamplingTensors
from tiltlm_kernels.sampling.triton_args import BINS, GROUP, SMALL_K, TILE, Inputs, ValenceArgs, Workspace
from tiltlm_kernels.sampling.triton_sample import sample_kernel
from tiltlm_kernels.sampling.triton_scan import histogram_kernel, scan_kernel, shortlist_kernel

HISTOGRAM_PROGRAMS = 512  # enough to fill a GPU, and few enough to cost nothing if no row needs them


def sample(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: SamplingTensors) -> Tensor:
    return _launch(_pack_inputs(logits, logits, None, bias, sampling), uniform, None)


def sample_pair(
    clean: Tensor, uniform: Tensor, bias: BiasRows, sampling: SamplingTensors, pair: PairArgs
) -> tuple[Tensor, Tensor]:
    """Samples a clean and a steered candidate a row. Returns the one chosen by valence (sentiment), and both [B, 2]."""
    ids = torch.empty(len(clean), dtype=torch.int64, device=clean.device)
    stride = pair.valence.stride(0) if len(clean) > 1 else 0  # a lone row's stride would cause a recompile
    valence = ValenceArgs(pair.valence, stride, _aligned(pair.direction), _aligned(pair.min_change), ids)
    return ids, _launch(_pack_inputs(clean, pair.steered, pair.gm_scale, bias, sampling), uniform, valence)


def _pack_inputs(
    clean: Tensor, steered: Tensor, gm_scale: Tensor | None, bias: BiasRows, sampling: SamplingTensors
) -> Inputs:
    """Flattens the logits, PPLM's geometric-mean weight, the logit bias and the sampling parameters into one tuple."""
    logits = (clean, clean.stride(0), steered, steered.stride(0), None if gm_scale is None else _aligned(gm_scale))
    # Without a mask, any bitmask stands in unread. True is 16, since Triton would compile another kernel for a 1.
    allowed, masked = (bias.used, 0) if bias.allowed is None else (bias.allowed, 16)
    by_row = map(_aligned, (bias.rows, bias.scale, bias.once, bias.used, allowed, *sampling))
    return Inputs._make((clean.shape[1], *logits, bias.table, bias.table.stride(0), *by_row, masked))


def _aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor aligned to 16 bytes, since Triton would recompile for each alignment of a tuple's items."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _launch(inputs: Inputs, uniform: Tensor, valence: ValenceArgs | None) -> Tensor:
    """Runs the four kernels, and returns one token id for each uniform.

    With `valence`, a row has two distributions, the model's and PPLM's, and a sentiment lexicon picks a draw.
    """
    num_dists, rows, tiles = uniform.numel(), len(uniform), cdiv(inputs.vocab, TILE.value)
    sampled = uniform.new_empty(uniform.shape, dtype=torch.int64)
    if not rows:
        return sampled

    def buffer(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return uniform.new_empty(num_dists, width, dtype=dtype)

    workspace = Workspace(
        group_max=buffer(tiles * TILE.value // GROUP.value),
        best_groups=buffer(SMALL_K.value, torch.int32),
        tile_max=buffer(tiles),
        tile_min=buffer(tiles),
        tile_mass=buffer(tiles),
        histogram=buffer(BINS.value, torch.int64),
        cutoff_bin=buffer(1, torch.int32),
        shortlist=buffer(tiles * TILE.value),
        shortlist_len=buffer(tiles, torch.int32),
        kept_mass=buffer(tiles),
    )
    # Every kernel must compute the very scores that the scan saw, so none may contract a multiply and an add.
    options: dict[str, Any] = {
        "PPLM_PAIR": valence is not None,
        "enable_fp_fusion": False,
        "num_warps": 16,
        "maxnreg": 128,
    }
    num_terms = inputs.rows.shape[1]  # logit biases in each row
    shared = uniform, inputs, workspace, num_terms  # `launch` takes its device from the first
    launch(scan_kernel, (rows, tiles), *shared, **options)
    options |= {"TILES": next_power_of_2(tiles), "num_stages": 1}
    histogram_grid = rows, min(tiles, cdiv(HISTOGRAM_PROGRAMS, rows))
    for kernel in (histogram_kernel, shortlist_kernel):
        launch(kernel, histogram_grid, *shared, **options | {"num_warps": 8, "maxnreg": 255})
    launch(sample_kernel, (rows,), *shared, uniform, sampled, valence, **options)
    return sampled
