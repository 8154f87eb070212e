"""The gated delta rule in Triton. A decode step is one launch, and no launch depends on a segment's length."""

import torch
from torch import Tensor

from tiltlm_kernels.attention.in_triton import MIN_DOT_SIZE
from tiltlm_kernels.backends import cdiv, launch, next_power_of_2
from tiltlm_kernels.gated_delta import GatedDeltaParams, RecurrentCache, RecurrentMetadata
from tiltlm_kernels.gated_delta.triton_decode import delta_step_kernel
from tiltlm_kernels.gated_delta.triton_prefill import (
    CHUNK,
    NORM_ROWS,
    delta_conv_kernel,
    delta_norm_kernel,
    delta_scan_kernel,
    delta_solve_kernel,
)

SCAN_PROGRAMS = 128  # for one segment: about one for each multiprocessor of a large GPU


def gated_delta(
    x: Tensor, params: GatedDeltaParams, cache: RecurrentCache | None, metadata: RecurrentMetadata
) -> Tensor:
    """See the package."""
    assert cache
    x = x if x.stride(1) == 1 else x.contiguous()
    out = x.new_empty(len(x), params.num_v_heads * params.v_dim)
    if metadata.num_decodes:
        inputs = x, x.stride(0), *_cache_args(cache), metadata.rows, metadata.positions, int(metadata.updates_state)
        arguments = *inputs, params[:4], float(params.eps), out, *_shape(params), *_block_sizes(params)
        launch(delta_step_kernel, (metadata.num_decodes, params.num_v_heads), x, *arguments, maxnreg=255)
    if metadata.segments:
        _run_segments(x, params, cache, metadata, out)
    return out


def _run_segments(
    x: Tensor, params: GatedDeltaParams, cache: RecurrentCache, metadata: RecurrentMetadata, out: Tensor
) -> None:
    """Launches three kernels for each tensor of segments, and then the norm of all their tokens."""
    heads, count, shape = params.num_v_heads, len(x) - metadata.num_decodes, _shape(params)
    x_args, cache_args, (width, block_w, block_k, block_v) = (x, x.stride(0)), _cache_args(cache), _block_sizes(params)
    qkv = x.new_empty(len(x), params.conv_weight.shape[1])
    matrices = [x.new_empty(len(x), heads, CHUNK.value) for _ in range(2)]
    terms = *matrices, *(x.new_empty(len(x), heads, dtype=torch.float32) for _ in range(2))
    # Float32 products run without tensor cores. They need narrow tiles and many warps, or registers spill.
    ieee = x.dtype == torch.float32
    wide = not ieee and heads * params.v_dim >= 2 * MIN_DOT_SIZE * SCAN_PROGRAMS
    block_n = 2 * MIN_DOT_SIZE if wide else MIN_DOT_SIZE
    solve_options = {"num_warps": 8 if ieee else 2, "num_stages": 1, "maxnreg": 255}
    scan_options = {"num_warps": 8 if ieee else 4, "num_stages": 2, "maxnreg": 255}

    for table in metadata.segments:
        segments, chunks = table.contiguous(), count // CHUNK.value + len(table)  # each may end in a short chunk
        conv = *x_args, *cache_args, segments, len(table), params.conv_weight, qkv, *shape, width, max(block_k, block_v)
        launch(delta_conv_kernel, (chunks, 2 * params.num_k_heads + heads), x, *conv, num_warps=8, num_stages=1)
        solve = *x_args, segments, len(table), params.A_log, params.dt_bias, qkv, terms, *shape
        launch(delta_solve_kernel, (chunks, heads), x, *solve, **solve_options)
        scan = *x_args, *cache_args, segments, qkv, terms, *shape, width, block_w, block_k, block_v, block_n
        launch(delta_scan_kernel, (len(table), heads, cdiv(params.v_dim, block_n)), x, *scan, **scan_options)
    if count:
        arguments = *x_args, metadata.num_decodes, len(x), params.norm_weight, float(params.eps), qkv, out, *shape
        launch(delta_norm_kernel, (cdiv(count * heads, NORM_ROWS.value),), x, *arguments, block_v)


def _cache_args(cache: RecurrentCache) -> tuple[Tensor, int, Tensor, int]:
    return cache.states, cache.states.stride(0), cache.indices, cache.indices.stride(0)


def _shape(params: GatedDeltaParams) -> tuple[int, int, int, int]:
    return params.num_k_heads, params.num_v_heads, params.k_dim, params.v_dim


def _block_sizes(params: GatedDeltaParams) -> tuple[int, int, int, int]:
    """Returns the kernels' WIDTH, BLOCK_W, BLOCK_K and BLOCK_V."""
    block_k, block_v = (max(next_power_of_2(dim), MIN_DOT_SIZE) for dim in (params.k_dim, params.v_dim))
    return len(params.conv_weight), next_power_of_2(len(params.conv_weight)), block_k, block_v
