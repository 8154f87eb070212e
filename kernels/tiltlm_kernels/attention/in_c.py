"""Calls the C kernels for paged attention (decode tokens, and uncached draft tokens) and for KV cache writes."""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.attention import BLOCK_SIZE, NORM_EPS, AttentionMetadata, AttentionParams, CacheUpdate, LayerCache


def supports(q: Tensor) -> bool:
    """Whether the C attention kernels take queries [T, heads, D] of this device, dtype and head size."""
    return native.supports(q) and q.shape[2] % 4 == 0


class NativeAttention:
    """Each head of q, k and v must be contiguous, and so must each tensor of the metadata."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        """Converts a forward pass's metadata to the pointers and sizes that every layer passes to the C kernels."""
        self._metadata = metadata  # kept, since only the addresses of its tensors are passed on
        # Only passes of draft tokens have a backward pass, whose scratch rows hold a score for each cached position.
        self._scratch_width = int(metadata.positions.max()) + BLOCK_SIZE if metadata.draft_len else 0
        addresses = [0 if x is None else x.data_ptr() for x in metadata[:4]]  # its first four fields are tensors
        width = 0 if metadata.block_tables is None else metadata.block_tables.shape[1]
        self._metadata_args = [*addresses, width, metadata.draft_len or 1]

    def run(
        self,
        name: str,
        num_tokens: int,
        qkv: tuple[Tensor, Tensor, Tensor],
        cache: LayerCache,
        params: AttentionParams,
        output: LayerCache | None,  # the cache that receives k and v
        out: Tensor | None,
        backward_args: tuple[int, ...] = (0,) * 7,  # six pointers and the scratch width; null in a forward pass
    ) -> None:
        """Calls `paged_attention`, `paged_attention_backward` or `write_kv` on the first `num_tokens` tokens."""
        (q, k, v), stored = qkv, (output or cache).keys
        sizes = [num_tokens, *q.shape[1:], k.shape[1], q.stride(0), k.stride(0), v.stride(0)]
        sizes += [params.sliding_window or 0, cache.keys.shape[3], cache.keys.stride(0)]
        sizes += [stored.shape[3], stored.stride(0), stored.itemsize, *backward_args]
        tensors = [q, k, v, *cache, *(output or (None, None)), out, params.sinks]
        native.call(name, tensors, self._metadata_args + sizes, params.scale, params.softcap, NORM_EPS)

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
        self.run("paged_attention_backward", num_tokens, qkv, cache, params, None, grads, addresses)
        return grads
