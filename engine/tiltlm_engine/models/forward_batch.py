"""`ForwardBatch`: everything that one forward pass needs, with the sequences' tokens flattened into one dimension."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.cache import MAX_SNAPSHOTS, KVCache
from tiltlm_engine.models.graphs import GraphInput
from tiltlm_engine.models.steering import Steering
from tiltlm_kernels.attention import AttentionMetadata, AttentionOps, in_torch
from tiltlm_kernels.backends import flatten_ranges, next_power_of_2
from tiltlm_kernels.gated_delta import RecurrentMetadata
from tiltlm_kernels.transfer import upload

Snapshots = dict[int, list[tuple[int, int]]]  # by slot: each one's length, in order, and its row of the state tables


@dataclass
class ForwardBatch(GraphInput):
    """It is built with numpy arrays. `to`, or a graph's replay, puts them on the device before the model reads them."""

    input_ids: Any  # [T]; None if the caller supplies embeddings, or gathers the ids inside a graph
    indices: Any  # [2 + groups, T]: `slots`, `positions` and `slot_mapping`, packed so that they take one upload
    num_decodes: int  # this and the next two are as in `AttentionMetadata`
    query_tiles: Any = None  # a list, with those of each of the cache's `tile_shapes`
    draft_len: int | None = None
    kv_cache: KVCache | None = None
    kv_output: KVCache | None = None  # where `slot_mapping` points: the cache itself, or a buffer for draft tokens
    steering: Steering | None = None
    logits_indices: Any = None  # the tokens whose hidden states are returned; None means all
    segments: Any = ()  # as in `RecurrentMetadata`
    layer_outputs: Any = ()  # or a dict, whose keys are layers: it receives their outputs at `logits_indices`

    @classmethod
    def build(
        cls,
        cache: KVCache,
        steering: Steering | None,
        input_ids: Tensor | np.ndarray | None,
        slots: np.ndarray,
        starts: np.ndarray,
        query_lens: np.ndarray | None = None,
        snapshots: Snapshots | None = None,
    ) -> "ForwardBatch":
        """Lays out a pass in which each slot runs `query_lens` tokens, by default one, from its start position."""
        num_decodes, tiles, segments, positions, size = len(slots), None, [], starts, cache.block_size
        if query_lens is not None and (num_decodes := int((query_lens == 1).cumprod().sum())) < len(slots):
            tiles = _query_tiles(cache, query_lens[num_decodes:], num_decodes)
            if cache.recurrent:
                chunks = slots[num_decodes:], starts[num_decodes:], query_lens[num_decodes:]
                segments = _segments(*chunks, num_decodes, snapshots or {})
            rows, offsets = flatten_ranges(query_lens)
            slots, positions = slots[rows], starts[rows] + offsets
        indices = np.empty((2 + len(cache.windows), len(slots)), np.int64)
        indices[0], indices[1] = slots, positions  # the other rows are each layer group's slot mapping
        indices[2:] = cache.host_tables[0][:, slots, positions // size] * size + positions % size
        return cls(input_ids, indices, num_decodes, tiles, None, cache, cache, steering, segments=segments)

    @classmethod
    def without_cache(cls, texts: list[Any], device: torch.device, steering: Steering | None = None) -> "ForwardBatch":
        """A batch that runs whole texts, given as token ids, with no KV cache. A text's slot is its index."""
        lengths = np.array(list(map(len, texts)))
        tiles, indices = np.stack([lengths.cumsum() - lengths, lengths], 1), np.stack(flatten_ranges(lengths))
        segments = np.pad(tiles, ((0, 0), (0, 2)), constant_values=-1)  # with no state before or after them
        return cls(np.concatenate(texts), indices, 0, [tiles], steering=steering, segments=[segments]).to(device)

    def as_candidates(self, counts: np.ndarray, output: KVCache) -> "ForwardBatch":
        """Makes the tokens alternative next tokens, `counts` to a sequence, that attend to its cache, not each other.

        Their K and V go to the scratch cache `output`, a block for each, so the sequences' own stays unchanged.
        """
        assert self.kv_cache
        self.indices[2:] = np.arange(len(output.memory)).reshape(len(output.windows), -1)[:, : self.num_decodes]
        tiles = _query_tiles(self.kv_cache, counts, 0)
        return replace(self, num_decodes=0, query_tiles=tiles, draft_len=1, kv_output=output)

    def pad(self, size: int, padding_slot: int) -> None:
        """Pads the batch to `size` tokens for a CUDA graph. Padding tokens read no block and store nothing."""
        indices, count = np.empty((len(self.indices), size), np.int64), self.indices.shape[1]
        indices[:, :count], indices[0, count:], indices[1:, count:] = self.indices, padding_slot, -1
        self.indices = indices
        if self.input_ids is not None and len(self.input_ids) < size:
            self.input_ids = F.pad(self.input_ids, (0, size - count))
        if self.query_tiles is None:
            self.num_decodes = size
        else:
            self.query_tiles = [np.pad(x, ((0, next_power_of_2(len(x)) - len(x)), (0, 0))) for x in self.query_tiles]

    def pad_prefill(self, num_decodes: int, num_others: int, max_chunks: int, padding_slot: int) -> None:
        """Pads the decodes and the other tokens, each to its size, and the tiles and segments to their bounds.

        The last decode must be padding. The empty tiles start there, and so read no block.
        """
        cache = self.kv_cache
        assert cache
        shift, count = num_decodes - self.num_decodes, len(self.input_ids)
        places = np.arange(count) + shift * (np.arange(count) >= self.num_decodes)
        padded = np.full((1 + len(self.indices), num_decodes + num_others), -1)
        padded[0], padded[1] = 0, padding_slot
        padded[0, places], padded[1:, places] = self.input_ids, self.indices
        self.input_ids, self.indices, self.num_decodes = padded[0], padded[1:], num_decodes

        def pad_table(table: np.ndarray | None, size: int, filler: tuple[int, ...]) -> np.ndarray:
            rows = np.tile(filler, (size, 1))
            if table is not None:
                rows[: len(table)] = table
                rows[: len(table), 0] += shift
            return rows

        sizes = [len(x) + max_chunks - 1 for x in _query_tiles(cache, np.array([num_others]), 0)]
        self.query_tiles = [
            pad_table(x, size, (num_decodes - 1, 0))
            for x, size in zip(self.query_tiles or repeat(None), sizes, strict=False)
        ]
        if cache.recurrent:
            pieces = [*self.segments, *[None] * (1 + MAX_SNAPSHOTS - len(self.segments))]
            self.segments = [pad_table(x, max_chunks, (num_decodes, 0, -1, -1)) for x in pieces]

    def to(self, device: torch.device) -> "ForwardBatch":
        """Uploads its arrays, in place."""
        vars(self).update({name: upload(x, device) for name, x in vars(self).items() if type(x) is np.ndarray})
        if self.query_tiles:
            self.query_tiles, self.segments = (
                [upload(x, device) for x in xs] for xs in (self.query_tiles, self.segments)
            )
        return self

    @property
    def slots(self) -> Tensor:
        """[T]: each token's sequence, as its row in the block tables and in the steering settings."""
        return self.indices[0]

    @property
    def positions(self) -> Tensor:
        return self.indices[1]

    @cached_property
    def slot_mapping(self) -> Tensor:
        """[layer groups, T]: where each token's K and V are written, as block * block size + offset."""
        return self.indices[2 : 2 + len(self.kv_cache.windows if self.kv_cache else ())]

    @cached_property
    def attention(self) -> list[AttentionOps]:
        """The attention backend of each layer group."""
        cache, (slots, positions), tiles = self.kv_cache, self.indices[:2], self.query_tiles
        if not cache:
            return [in_torch.PagedAttention(AttentionMetadata(None, slots, positions, None, 0, tiles[0]))]
        backends = []
        for group, shape in enumerate(cache.layout.tile_shape_of):
            layout = self.slot_mapping[group], self.num_decodes, tiles and tiles[shape], self.draft_len
            backends.append(
                cache.ops.PagedAttention(AttentionMetadata(cache.block_tables[group], slots, positions, *layout))
            )
        return backends

    @cached_property
    def recurrent(self) -> RecurrentMetadata:
        """The tokens as recurrent layers see them. Each draft takes one step from its row's state, and leaves that."""
        num_decodes = self.indices.shape[1] if self.draft_len else self.num_decodes
        return RecurrentMetadata(self.slots, self.positions, num_decodes, self.segments, not self.draft_len)


def _query_tiles(cache: KVCache, query_lens: np.ndarray, first: int) -> list[np.ndarray]:
    """Splits the queries, which start at token `first`, into the tiles that the prefill attention kernel runs."""
    return [cache.ops.query_tiles(query_lens, first, *shape, cache.memory.dtype) for shape in cache.layout.tile_shapes]


def _segments(
    slots: np.ndarray, starts: np.ndarray, query_lens: np.ndarray, first: int, snapshots: Snapshots
) -> list[np.ndarray]:
    """Cuts prefill chunks, from token `first` on, at their snapshots. Array i has each chunk's i-th piece.

    A piece writes its final state to the snapshot's row, and the next piece starts from there.
    """
    pieces = defaultdict[int, list[tuple[int, int, int, int]]](list)
    for slot, start, length in zip(slots.tolist(), starts.tolist(), query_lens.tolist(), strict=True):
        source = slot if start else -1
        for i, (end, target) in enumerate([*snapshots.get(slot, ()), (start + length, slot)]):
            pieces[i].append((first, end - start, source, target))
            first, start, source = first + end - start, end, target
    return list(map(np.array, pieces.values()))
