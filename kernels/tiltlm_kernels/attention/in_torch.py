"""Paged attention without Triton: in C where that is supported, and otherwise in torch operations."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_kernels.attention import BLOCK_SIZE, AttentionMetadata, AttentionParams, CacheUpdate, LayerCache, in_c
from tiltlm_kernels.attention.torch_decode import DecodeAttention
from tiltlm_kernels.attention.torch_padded import PaddedAttention
from tiltlm_kernels.layers import Backward

FEW_BLOCKS = 8  # gathering this many costs less than the extra operations of reading them in place


def query_tiles(query_lens: np.ndarray, first: int, group_size: int, dim: int, dtype: torch.dtype) -> np.ndarray:
    """Returns each query's (first token, length), counting from token `first`. Unlike Triton, it splits no query."""
    return np.stack([first + query_lens.cumsum() - query_lens, query_lens], 1)


class PagedAttention:
    """See `AttentionOps`. The unwritten part of a block must be finite, since torch multiplies it by 0."""

    ROPE_WRITES_KV = False

    def __init__(self, metadata: AttentionMetadata) -> None:
        """Sets up attention for one forward pass. What the first layer prepares is reused by the later ones."""
        self._metadata = metadata
        self._native: in_c.NativeAttention | bool | None = None  # False if C cannot run; None until the first layer
        self._plans: dict[int | None, list[DecodeAttention | PaddedAttention]] = {}  # by sliding window

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: LayerCache | None,
        params: AttentionParams,
        output: LayerCache | None,
    ) -> Tensor:
        """Writes k and v to the cache `output`, and attends. C needs a cache."""
        if self._native is None:
            self._native = bool(cache) and in_c.supports(q) and in_c.NativeAttention(self._metadata)
        if cache and isinstance(self._native, in_c.NativeAttention):
            return self._native.forward((q, k, v), cache, params, output)
        metadata, out = self._metadata, q.new_empty(q.shape)
        if output and metadata.slot_mapping is not None:
            size = output.keys.shape[3]
            blocks, offsets = metadata.slot_mapping // size, metadata.slot_mapping % size
            output.keys[blocks, :, :, offsets] = k.to(output.keys.dtype)
            output.values[blocks, :, offsets] = v.to(output.keys.dtype)
        for part in self._plan(q, cache, params.sliding_window):
            if len(result := part.forward(q, k, v, cache, params).to(q.dtype)) == len(q):  # it covers every token
                return result
            out[part.tokens] = result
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
        """Returns the attention output, without caching k and v, and a function from its gradient to dq, dk and dv."""

        def backward(grad: Tensor) -> Tensor:
            if cache and isinstance(self._native, in_c.NativeAttention):
                return self._native.backward(grad, (q, k, v), cache, params, update)
            grads = grad.new_empty(len(q), q.shape[1] + 2 * k.shape[1], q.shape[2])
            for part in self._plan(q, cache, params.sliding_window):
                assert isinstance(part, PaddedAttention)
                grads[part.tokens] = part.backward(grad.view(q.shape), q, k, v, cache, params, update).to(grad.dtype)
            return grads

        return self.forward(q, k, v, cache, params, None), backward

    def _plan(self, q: Tensor, cache: LayerCache | None, window: int | None) -> list[DecodeAttention | PaddedAttention]:
        """Returns the torch attention objects that cover the tokens. They are cached by window."""
        if window in self._plans:
            return self._plans[window]
        host = AttentionMetadata(*(x.cpu() if isinstance(x, Tensor) else x for x in self._metadata))  # type: ignore[arg-type]
        positions, num_decodes, parts = host.positions.numpy(), host.num_decodes, self._plans.setdefault(window, [])
        tiles = np.zeros((0, 2), np.int64) if host.query_tiles is None else host.query_tiles.numpy()
        if num_decodes:
            if cache and not host.draft_len and (positions[:num_decodes] // BLOCK_SIZE + 1).sum() > FEW_BLOCKS:
                parts.append(DecodeAttention(host, q.shape[1], cache, window))
            else:
                runs = np.full(num_decodes // (host.draft_len or 1), host.draft_len or 1)
                tiles = np.concatenate([query_tiles(runs, 0, 1, q.shape[2], q.dtype), tiles])
        # Queries share a padded shape only if their lengths, and their contexts' lengths, lie within a factor of two.
        context_blocks = np.maximum((positions[tiles[:, 0]] + tiles[:, 1] - 1) // BLOCK_SIZE, 3)
        buckets = 64 * np.frexp(tiles[:, 1])[1] + np.frexp(context_blocks)[1]
        block_size = cache.keys.shape[3] if cache else BLOCK_SIZE
        parts += [PaddedAttention(host, tiles[buckets == x], window, block_size, q.device) for x in np.unique(buckets)]
        return parts
