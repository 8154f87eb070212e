"""Paged attention in Triton, for decode, prefill and draft tokens alike. No launch depends on a sequence's length."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from tiltlm_kernels.attention import AttentionMetadata, AttentionParams, CacheUpdate, LayerCache
from tiltlm_kernels.attention.triton_backward import attention_backward_kernel, cache_update_kernel
from tiltlm_kernels.attention.triton_forward import attention_kernel
from tiltlm_kernels.attention.triton_splits import (
    DECODE_SPLITS,
    NO_SPLITS,
    Splits,
    prefill_splits,
    reduce_splits_kernel,
)
from tiltlm_kernels.attention.triton_tiles import MIN_DOT_SIZE, decode_config, prefill_config, tile_rows
from tiltlm_kernels.backends import cdiv, flatten_ranges, gpu_limits, launch, next_power_of_2
from tiltlm_kernels.layers import Backward

NO_WINDOW = 1 << 30
# Programs beyond those that short rows need, for the splits of long ones: two waves on a large GPU.
DECODE_WORKERS, PREFILL_WORKERS = 512, 256
REDUCE_PROGRAMS = 16  # at least, for each head: when tiles are few, several programs share the tokens of each


def query_tiles(query_lens: np.ndarray, first: int, group_size: int, dim: int, dtype: torch.dtype) -> np.ndarray:
    """Splits queries from token `first` on into a (first token, length) for each program, longest contexts first."""
    size = tile_rows(group_size, dim, dtype) // group_size
    queries, tile_indices = flatten_ranges(-(-query_lens // size))
    ends = first + query_lens.cumsum()
    firsts = (ends - query_lens)[queries] + size * tile_indices
    return np.stack([firsts, np.minimum(ends[queries] - firsts, size)], 1)[::-1].copy()


class PagedAttention:
    """See `AttentionOps`. The unwritten part of a block may hold anything."""

    ROPE_WRITES_KV = True

    def __init__(self, metadata: AttentionMetadata) -> None:
        """Keeps a forward pass's metadata, and the block-table arguments that every attention kernel takes."""
        assert metadata.block_tables is not None
        self._metadata = metadata
        self._table_args = metadata.block_tables, metadata.block_tables.stride(0), metadata.rows, metadata.positions

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: LayerCache | None,
        params: AttentionParams,
        output: LayerCache | None,
    ) -> Tensor:
        assert cache  # the RoPE kernel has already stored k and v, so they and `output` go unused
        metadata, out, window = self._metadata, q.new_empty(q.shape), params.sliding_window or NO_WINDOW
        if metadata.query_tiles is not None:
            self._attend(q, cache, params, out, metadata.query_tiles, prefill_splits(len(q), window))
        if metadata.num_decodes:
            self._attend(q, cache, params, out, None, DECODE_SPLITS)
        return out

    def vjp(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: LayerCache | None,
        params: AttentionParams,
        update: CacheUpdate | None = None,
    ) -> tuple[Tensor, Backward]:
        """Attends uncached draft tokens, and returns a backward pass that also applies PPLM's `update` to the cache."""
        assert cache and self._metadata.draft_len
        out = q.new_empty(q.shape)
        lse = self._attend(q, cache, params, out, None, NO_SPLITS)
        (num_tokens, heads, dim), kv_heads, draft_len = q.shape, k.shape[1], self._metadata.draft_len
        grid, scalars = (num_tokens, kv_heads), (float(params.scale), params.sliding_window or NO_WINDOW)
        options = _constants(q, cache) | {"IEEE": q.dtype == torch.float32, "SOFTCAP": params.softcap}
        options["BLOCK_M"] = decode_config(heads // kv_heads, dim, q.dtype).block_m
        options |= {"num_warps": 8, "num_stages": 1, "maxnreg": 255}

        def backward(grad: Tensor) -> Tensor:
            inputs = ((q, out, lse, grad), *cache, *self._table_args)
            grads = grad.new_empty(num_tokens, heads + 2 * kv_heads, dim)
            update_args = (*update, update.norms.new_empty(num_tokens, kv_heads + 1)) if update else (None, None, None)
            launch(attention_backward_kernel, grid, q, *inputs, draft_len, *scalars, grads, *update_args, **options)
            if update:
                block_h = next_power_of_2(kv_heads)
                launch(cache_update_kernel, grid, q, *inputs, *scalars, *update_args, **options, BLOCK_H=block_h)
            return grads

        return out, backward

    def _attend(
        self, q: Tensor, cache: LayerCache, params: AttentionParams, out: Tensor, tiles: Tensor | None, splits: Splits
    ) -> Tensor:
        """Writes the attention of `tiles`, or else of the decodes, to `out`. Returns each split's log-sum-exp."""
        (num_tokens, heads, dim), kv_heads, metadata = q.shape, cache.keys.shape[1], self._metadata
        shape = heads // kv_heads, dim, cache.keys.dtype
        splits = splits.for_rows_up_to(self._table_args[0].shape[1] * cache.keys.shape[3])
        if tiles is None:
            num_tiles = num_tokens = metadata.num_decodes
            config, programs_per_tile = decode_config(*shape), 1
            num_groups = num_tiles + min(cdiv(DECODE_WORKERS, kv_heads), num_tiles * (splits.max_count - 1))
        else:
            config = prefill_config(*shape, gpu_limits(q.device), bool(metadata.draft_len))
            num_tiles, rows = len(tiles), tile_rows(heads // kv_heads, dim, q.dtype)
            programs_per_tile = cdiv(rows, config.block_m)
            full_tiles = cdiv((num_tokens - metadata.num_decodes) * (heads // kv_heads), rows)
            num_groups = min(full_tiles + cdiv(PREFILL_WORKERS, kv_heads), num_tiles * splits.max_count)
        lse = q.new_empty(num_tokens, heads, splits.max_count, dtype=torch.float32)
        parts = lse.new_empty(*lse.shape, dim) if splits.max_count > 1 else lse  # with one split it goes unused
        layout = tiles, metadata.draft_len, params.sliding_window or NO_WINDOW, *splits
        constants = _constants(q, cache)
        attend = partial(
            launch,
            attention_kernel,
            (num_groups * kv_heads * programs_per_tile,),  # a group of programs takes one split at a time
            q,
            *(q, *cache, *self._table_args, *layout, num_tiles, float(params.scale), params.sinks, out, parts, lse),
            **constants,
            SOFTCAP=params.softcap,
            PROGRAMS_PER_TILE=programs_per_tile,
            BLOCK_M=config.block_m,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            maxnreg=255,
        )
        try:
            attend(BLOCK_N=config.block_n)
        except OutOfResources:  # raised before the launch, if the tile needs more shared memory than the card has
            attend(BLOCK_N=MIN_DOT_SIZE)
        if splits.max_count > 1:
            grid = num_tiles, heads, 1 if tiles is None else cdiv(REDUCE_PROGRAMS, num_tiles)
            sizes = {"HEAD_DIM": dim, "BLOCK_D": constants["BLOCK_D"]}
            launch(reduce_splits_kernel, grid, q, metadata.positions, *layout, out, parts, lse, **sizes)
        return lse


def _constants(q: Tensor, cache: LayerCache) -> dict[str, int]:
    """Checks q's layout, and returns the shape constants that the attention kernels share."""
    (_, heads, dim), (_, kv_heads, _, block_size) = q.shape, cache.keys.shape
    if q.stride() != ((heads + 2 * kv_heads) * dim, dim, 1) and len(q) > 1:
        raise ValueError("q, k and v must be views of one [T, all heads, D]")
    sizes = {"HEAD_DIM": dim, "BLOCK_SIZE": block_size, "BLOCK_D": max(next_power_of_2(dim), MIN_DOT_SIZE)}
    return {"GROUP_SIZE": heads // kv_heads, "KV_HEADS": kv_heads, "BLOCK_STRIDE": cache.keys.stride(0), **sizes}
