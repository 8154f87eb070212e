"""Calls the C kernels for paged attention, forward and backward."""

import functools

import torch
from torch import Tensor

from tiltlm_kernels import cpu, native
from tiltlm_kernels.attention import BLOCK_SIZE, NORM_EPS, AttentionMetadata, AttentionParams, CacheUpdate, LayerCache

ISAS = "plain", "avx2", "avx512", "avx512-bf16", "amx"  # the best last. The last two multiply in bfloat16
MAX_HEAD_DIM = 1024  # which bounds the buffers on each thread's stack


def supports(q: Tensor) -> bool:
    """Whether the C attention kernels take queries [T, heads, D] of this device, dtype and head size."""
    return native.supports(q) and q.shape[2] % 4 == 0 and q.shape[2] <= MAX_HEAD_DIM


@functools.cache
def supported_isas(in_bfloat16: bool) -> list[str]:
    """Returns the instruction sets that this CPU has, the best last. `in_bfloat16` allows products in that dtype."""
    return cpu.usable_isas(ISAS if in_bfloat16 else ISAS[:-2], _amx_is_right)


class NativeAttention:
    """Each head of q, k and v must be contiguous, and so must each tensor of the metadata."""

    def __init__(self, metadata: AttentionMetadata, isa: str | None = None) -> None:
        """Converts a forward pass's metadata to pointers and sizes. `isa` defaults to the best that this CPU has."""
        self._metadata, self._isa = metadata, isa  # the former is kept, since only its tensors' addresses are passed on
        # Only passes of draft tokens have a backward pass, whose scratch rows hold a score for each cached position.
        self._scratch_width = int(metadata.positions.max()) + BLOCK_SIZE if metadata.draft_len else 0
        tables, tiles = metadata.block_tables, metadata.query_tiles
        assert tables is not None
        tensors = tables, metadata.rows, metadata.positions, metadata.slot_mapping, tiles
        self._metadata_args = [0 if x is None else x.data_ptr() for x in tensors]
        num_tiles = 0 if tiles is None else len(tiles)
        self._metadata_args += tables.shape[1], metadata.num_decodes, num_tiles, metadata.draft_len or 0

    def forward(
        self, qkv: tuple[Tensor, Tensor, Tensor], cache: LayerCache, params: AttentionParams, output: LayerCache | None
    ) -> Tensor:
        """Stores k and v in `output`, if any, and returns q's attention over `cache`."""
        out = qkv[0].new_empty(qkv[0].shape)
        self._run("paged_attention", qkv, cache, params, output, out)
        return out

    def backward(
        self,
        grad: Tensor,
        qkv: tuple[Tensor, Tensor, Tensor],
        cache: LayerCache,
        params: AttentionParams,
        update: CacheUpdate | None,
    ) -> Tensor:
        """Returns dq, dk and dv as one float32 [T, all heads, D], and applies PPLM's `update` to the cache."""
        (num_tokens, heads, dim), kv_heads, grad = qkv[0].shape, qkv[1].shape[1], grad.float().contiguous()
        width = self._scratch_width
        grads = grad.new_zeros(num_tokens, heads + 2 * kv_heads, dim)
        scratch = grad.new_empty(2, num_tokens, heads, width)  # attention probabilities and their scores' gradients
        # Each KV head's part of the squared norm of the cache's gradient, and then a lower bound for that norm.
        squares = torch.empty(num_tokens, kv_heads + 1, dtype=torch.float64)
        tensors = grad, *scratch, squares, *(update or (None, None))
        addresses = *(0 if x is None else x.data_ptr() for x in tensors), width
        self._run("paged_attention_backward", qkv, cache, params, None, grads, addresses)
        return grads

    def _run(
        self,
        name: str,
        qkv: tuple[Tensor, Tensor, Tensor],
        cache: LayerCache,
        params: AttentionParams,
        output: LayerCache | None,
        out: Tensor,
        backward_args: tuple[int, ...] = (0,) * 7,  # six pointers and the scratch width; null in a forward pass
    ) -> None:
        (q, k, v), cache_args = qkv, _cache_args(cache)
        isa = self._isa or supported_isas(q.dtype == torch.bfloat16 and cache.keys.dtype != torch.float32)[-1]
        sizes = [*cache_args, *(cache_args if output is cache else _cache_args(output)), *self._metadata_args]
        sizes += ISAS.index(isa), *q.shape, k.shape[1], q.stride(0), k.stride(0), v.stride(0)
        sizes += params.sliding_window or 0, *backward_args
        native.call(name, [q, k, v, out, params.sinks], sizes, params.scale, params.softcap, NORM_EPS)


def _cache_args(cache: LayerCache | None) -> tuple[int, ...]:
    if not cache:
        return (0,) * 5
    keys, values = cache
    return keys.data_ptr(), values.data_ptr(), keys.itemsize, keys.shape[3], keys.stride(0)


def _amx_is_right() -> bool:
    """Compares AMX with AVX-512 on a prefill of 80 tokens."""
    positions, tiles = torch.arange(80, device="cpu"), torch.tensor([[0, 80]], device="cpu")
    metadata = AttentionMetadata(positions[None], torch.zeros_like(positions), positions, positions, 0, tiles)
    q, k, v = (torch.arange(80 * 3 * 64, device="cpu") ** 2 % 997 / 500 - 1).bfloat16().view(80, 3, 64).split(1, 1)
    cache = LayerCache(q.new_zeros(5, 1, 64, BLOCK_SIZE), q.new_zeros(5, 1, BLOCK_SIZE, 64))
    amx_out, expected = (
        NativeAttention(metadata, isa).forward((q, k, v), cache, AttentionParams(0.5), cache)
        for isa in ("amx", "avx512-bf16")
    )
    return torch.allclose(amx_out, expected, rtol=0, atol=0.02)
