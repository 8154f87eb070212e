"""Decode attention in torch that reads the cache in place: each (block, head) is a bag of `embedding_bag`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.attention import BLOCK_SIZE, AttentionMetadata, AttentionParams, LayerCache
from tiltlm_kernels.layers.torch_ops import softcap
from tiltlm_kernels.transfer import upload


class DecodeAttention:
    """For a pass's first `num_decodes` tokens, whose K and V are already stored."""

    def __init__(self, host: AttentionMetadata, heads: int, cache: LayerCache, window: int | None) -> None:
        """From the metadata on the CPU, precomputes the cache rows and mask of each (decode token, KV block) pair."""
        assert host.block_tables is not None
        self.tokens, device, (kv_heads, head_dim) = slice(host.num_decodes), cache.keys.device, cache.keys.shape[1:3]
        positions = host.positions[self.tokens]
        first = (positions + 1 - window).clamp(min=0) // BLOCK_SIZE if window else 0 * positions
        last = positions // BLOCK_SIZE
        columns = torch.arange(int(last.max()) + 1)
        tokens, columns = ((columns >= first[:, None]) & (columns <= last[:, None])).nonzero(as_tuple=True)
        blocks = host.block_tables[host.rows[tokens], columns]
        head_offsets = torch.arange(heads) // (heads // kv_heads) * head_dim * BLOCK_SIZE
        starts = upload(blocks[:, None] * cache.keys.stride(0) + head_offsets, device).view(-1, 1)  # in elements
        self._key_bags = starts // BLOCK_SIZE + torch.arange(head_dim, device=device)
        self._value_bags = starts // head_dim + torch.arange(BLOCK_SIZE, device=device)
        distances = (positions[tokens] - columns * BLOCK_SIZE)[:, None, None] - torch.arange(BLOCK_SIZE)
        self._masked = upload((distances < 0) | (distances >= (window or math.inf)), device)
        self._token_of_block, self._num_blocks = upload(tokens, device), upload(last + 1 - first, device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache | None, params: AttentionParams) -> Tensor:
        """Attends the decode tokens. q @ K and probs @ V are weighted sums of cache rows, so no block is copied."""
        assert cache
        (_, heads, head_dim), tokens = q.shape, self._token_of_block
        queries = (q[self.tokens] * params.scale).index_select(0, tokens).view(-1, head_dim)
        keys = _as_rows(cache.keys)
        scores = F.embedding_bag(self._key_bags, keys, mode="sum", per_sample_weights=queries)
        scores = softcap(scores.view(-1, heads, BLOCK_SIZE).float(), params.softcap)
        scores.masked_fill_(self._masked, -math.inf)
        row_max = self._reduce(scores.amax(2), "max")
        probs = scores.sub_(row_max.index_select(0, tokens)[:, :, None]).exp_()
        row_sum = self._reduce(probs.sum(2), "sum")
        if params.sinks is not None:
            row_sum += (params.sinks - row_max).exp_()
        probs /= row_sum.index_select(0, tokens)[:, :, None]
        weights, values = probs.view(-1, BLOCK_SIZE).to(q.dtype), _as_rows(cache.values)
        parts = F.embedding_bag(self._value_bags, values, mode="sum", per_sample_weights=weights)
        parts = parts.view(-1, heads, head_dim).float()
        if parts.is_cpu:  # faster there; on a GPU its atomic adds would not be deterministic
            return parts.new_zeros(self.tokens.stop, heads, head_dim).index_add_(0, tokens, parts)
        return self._reduce(parts, "sum")

    def _reduce(self, by_block: Tensor, reduce: str) -> Tensor:
        """Reduces values for each block to values for each token."""
        return torch.segment_reduce(by_block, reduce, lengths=self._num_blocks, unsafe=True)


def _as_rows(blocks: Tensor) -> Tensor:
    """Views the memory from the first block to the last, with what lies between them, as rows of the last dimension."""
    width, span = blocks.shape[3], (len(blocks) - 1) * blocks.stride(0) + blocks[0].numel()
    return blocks.as_strided((span // width, width), (width, 1))
