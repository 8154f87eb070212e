"""Paged attention in Triton, for decode, prefill and draft tokens alike. No launch depends on a sequence's length."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from tiltlm_kernels.attention import AttentionMetadata, AttentionParams, CacheUpdate, LayerCache
from tiltlm_kernels.attention.triton_backward import attention_backward_kernel, cache_update_kernel
from tiltlm_kernels.attention.triton_forward import MAX_SPLITS, attention_kernel, reduce_splits_kernel
from tiltlm_kernels.backends import flatten_ranges, launch, next_power_of_2
from tiltlm_kernels.layers import Backward

MIN_DOT_SIZE = 16  # the least size of a `tl.dot` operand
NO_WINDOW = 1 << 30
TARGET_PROGRAMS = 256  # about two for each multiprocessor of a large GPU


def query_tiles(query_lens: np.ndarray, first: int, group_size: int, dim: int, dtype: torch.dtype) -> np.ndarray:
    """Splits queries from token `first` on into a (first token, length) for each program, longest contexts first."""
    size = _block_m(group_size, dim, dtype, tiled=True) // group_size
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
        return self._attend(q, cache, params)[0]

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
        out, lse = self._attend(q, cache, params)
        (num_tokens, heads, dim), kv_heads, draft_len = q.shape, k.shape[1], self._metadata.draft_len
        grid, scalars = (num_tokens, kv_heads), (float(params.scale), params.sliding_window or NO_WINDOW)
        options = _constants(q, cache) | {"IEEE": q.dtype == torch.float32, "SOFTCAP": params.softcap}
        options["BLOCK_M"] = _block_m(heads // kv_heads, dim, q.dtype, tiled=False)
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

    def _attend(self, q: Tensor, cache: LayerCache, params: AttentionParams) -> tuple[Tensor, Tensor | None]:
        """Attends prefills in query tiles, then decodes (split-KV if few). Returns the output and log-sum-exps.

        The latter are kept only for the backward pass of draft tokens, which attend to the cache but do not enter it.
        """
        (_, heads, dim), kv_heads, metadata = q.shape, cache.keys.shape[1], self._metadata
        num_decodes, draft_len, constants = metadata.num_decodes, metadata.draft_len, _constants(q, cache)
        out = q.new_empty(q.shape)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if draft_len and num_decodes else None

        def run(count: int, splits: int, tiles: Tensor | None, out: Tensor, lse: Tensor | None) -> None:
            # The sizes are the largest that spill no register on sm_80.
            heavy = cache.keys.dtype == torch.float32 or dim > 128
            kernel = partial(
                launch,
                attention_kernel,
                (count, kv_heads, splits),
                q,
                *(q, *cache, *self._table_args, tiles),
                *(draft_len, float(params.scale), params.sliding_window or NO_WINDOW, params.sinks, out, lse),
                **constants,
                SOFTCAP=params.softcap,
                BLOCK_M=_block_m(heads // kv_heads, dim, q.dtype, tiled=tiles is not None),
                num_warps=8 if heavy else 4,
                num_stages=2 if heavy else 5 if tiles is None else 3,  # pipelining hides two dependent loads
                maxnreg=255,
            )
            try:
                kernel(BLOCK_N=MIN_DOT_SIZE if dim > 256 else 32 if heavy or (tiles is not None and dim > 64) else 64)
            except OutOfResources:  # raised before the launch, if the tile needs more shared memory than the card has
                kernel(BLOCK_N=MIN_DOT_SIZE)

        if metadata.query_tiles is not None:
            run(len(metadata.query_tiles), 1, metadata.query_tiles, out, lse)
        can_split = num_decodes and not draft_len
        splits = min(TARGET_PROGRAMS // (num_decodes * kv_heads), MAX_SPLITS.value) if can_split else 1
        if splits > 1:
            parts, part_lse = (q.new_empty(num_decodes * heads, splits, x, dtype=torch.float32) for x in (dim, 1))
            run(num_decodes, splits, None, parts, part_lse)
            sizes = {"HEAD_DIM": dim, "BLOCK_D": constants["BLOCK_D"]}
            launch(reduce_splits_kernel, (num_decodes * heads,), q, parts, part_lse, splits, out, **sizes)
        elif num_decodes:
            run(num_decodes, 1, None, out, lse)
        return out, lse


def _block_m(group_size: int, dim: int, dtype: torch.dtype, tiled: bool) -> int:
    """Returns the (token, query head) rows of one program. Float32 and very wide heads take more registers."""
    rows = MIN_DOT_SIZE if not tiled or dim > 256 else 32 if dtype == torch.float32 else 64
    return max(next_power_of_2(group_size), rows)


def _constants(q: Tensor, cache: LayerCache) -> dict[str, int]:
    """Checks q's layout, and returns the shape constants that the attention kernels share."""
    (_, heads, dim), (_, kv_heads, _, block_size) = q.shape, cache.keys.shape
    if q.stride() != ((heads + 2 * kv_heads) * dim, dim, 1) and len(q) > 1:
        raise ValueError("q, k and v must be views of one [T, all heads, D]")
    sizes = {"HEAD_DIM": dim, "BLOCK_SIZE": block_size, "BLOCK_D": max(next_power_of_2(dim), MIN_DOT_SIZE)}
    return {"GROUP_SIZE": heads // kv_heads, "KV_HEADS": kv_heads, "BLOCK_STRIDE": cache.keys.stride(0), **sizes}
