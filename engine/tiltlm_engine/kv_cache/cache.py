"""The cache's memory, each layer's view of it, and the tables that say which blocks a sequence has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.kv_cache.layout import CacheLayout, KVCacheSpec
from tiltlm_kernels.attention import BLOCK_SIZE, LayerCache
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.gated_delta import RecurrentCache
from tiltlm_kernels.huge_pages import HugePages, release_memory
from tiltlm_kernels.transfer import upload

MAX_SNAPSHOTS = 2  # of one sequence's recurrent state, in one step
COPY_BYTES = 1 << 28  # bounds the temporary memory of copying blocks on a GPU


def blocks_for(num_tokens: Any) -> Any:
    """The blocks that hold this many tokens, for an int or an array."""
    return (num_tokens + BLOCK_SIZE - 1) // BLOCK_SIZE


class BlockView(NamedTuple):
    """All blocks, as the layer groups with one shape of K and V see them."""

    groups: list[int]
    keys: Tensor  # [blocks, layers in a group, kv heads, D, block size]
    values: Tensor  # [blocks, layers in a group, kv heads, block size, D]


@dataclass(eq=False)
class KVCache:
    """Block 0 is never allocated, so 0 in a block table means no block."""

    memory: Tensor  # [blocks, elements]. A block of K and V has its layers in turn, each with its keys first
    layout: CacheLayout
    backend: str
    num_rows: int  # of a block table
    max_tokens: int  # of a row
    uses_long_rope: Tensor  # [rows] bool: whether a row's keys are rotated by LongRoPE's frequencies for long contexts
    block_size: int = BLOCK_SIZE

    def __post_init__(self) -> None:
        layout, self.device = self.layout, self.memory.device
        self.num_blocks, self.block_bytes = len(self.memory) - 1, self.memory[0].nbytes
        self.windows = [spec.sliding_window for spec in layout.group_specs]  # by group
        self.layers: dict[int, LayerCache] = {}
        views: dict[tuple[int, int], BlockView] = {}
        for group, (layers, spec) in enumerate(zip(layout.groups, layout.group_specs, strict=True)):
            view = views.setdefault((spec.num_kv_heads, spec.head_dim), self._view(spec))
            view.groups.append(group)
            self.layers |= {layer: LayerCache(view.keys[:, i], view.values[:, i]) for i, layer in enumerate(layers)}
        self.views, self.ops = list(views.values()), load_backend(self.backend, self.device, "attention")
        self.clear_tables()

    @classmethod
    def allocate(
        cls, layout: CacheLayout, num_blocks: int, device: torch.device, backend: str, num_rows: int, max_tokens: int
    ) -> "KVCache":
        nbytes = (num_blocks + 1) * layout.block_bytes
        if device.type == "cpu":
            memory = HugePages().allocate(nbytes)
        else:
            memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        memory = memory.view(layout.dtype).view(num_blocks + 1, -1)
        return cls(memory, layout, backend, num_rows, max_tokens, memory.new_zeros(num_rows, dtype=torch.bool))

    def clear_tables(self) -> None:
        """Makes empty block tables, at full width from the start so that captured graphs can keep their address."""
        shape = len(self.windows), self.num_rows, self.max_tokens // self.block_size + 2  # unwritten pages cost no RAM
        num_sets = 1 + torch.float32.itemsize // self.memory.itemsize  # the sequences' own, and PPLM's scratch blocks
        self.host_tables = np.zeros((num_sets, *shape), np.int64)
        self.block_tables = torch.from_numpy(self.host_tables[0])  # [groups, rows, max blocks]: what the kernels read
        if self.backend == "triton":  # replacing `block_tables` above freed the old GPU tensor, before this allocation
            self.block_tables = torch.zeros(shape, dtype=torch.int64, device=self.device)

        # The blocks of each row's recurrent state. Row r's snapshots are rows r + num_rows, r + 2 * num_rows and so on.
        layout, rows = self.layout, (1 + MAX_SNAPSHOTS) * self.num_rows
        self.state_tables = np.zeros((rows, layout.state_blocks), np.int64)
        self.recurrent: dict[int, RecurrentCache] = {}  # by layer
        if rows and layout.state_blocks:
            states = self.memory.view(torch.float32).view(len(self.memory) * layout.states_per_block, -1)
            width, heads = layout.state_blocks * layout.states_per_block, layout.state_spec.num_heads
            self._state_indices = torch.zeros(rows, width, dtype=torch.int64, device=self.device)
            for layer, indices in zip(layout.state_layers, self._state_indices.split(heads, 1), strict=False):
                self.recurrent[layer] = RecurrentCache(states, indices)

    def upload_tables(self, rows: np.ndarray, width: int) -> None:
        """Copies the first `width` entries of these rows to the device, where Triton reads them."""
        if self.backend == "triton":
            tables = upload(self.host_tables[0][:, rows, :width], self.device)
            self.block_tables[:, upload(rows, self.device), :width] = tables

    def write_state_tables(self, rows: list[int], writes: StagedWrites) -> None:
        """Gives the kernels each head's place among these rows' blocks of recurrent state."""
        rows, count = list(set(rows)), self.layout.states_per_block
        indices = (self.state_tables[rows, :, None] * count + np.arange(count)).reshape(len(rows), -1)
        writes.write_rows(self._state_indices, rows, indices)

    def as_float32(self) -> "KVCache":
        """A cache that views the same memory as float32, in which a narrower block holds fewer tokens."""
        size = self.block_size * self.memory.itemsize // torch.float32.itemsize
        # `replace` makes new, empty block tables. The second half of the rows is for negative prompts, so it is cut.
        return replace(self, memory=self.memory.view(torch.float32), num_rows=self.num_rows // 2, block_size=size)

    def token_buffer(self, num_tokens: int) -> "KVCache":
        """A new cache with no tables and blocks of one token. Token i of layer group g is block g * num_tokens + i."""
        memory = self.memory.new_empty(len(self.windows) * num_tokens, self.layout.stored_token_width)
        return replace(self, memory=memory, num_rows=0, block_size=1)

    def store_tokens(self, buffer: "KVCache", slots: np.ndarray, positions: np.ndarray) -> None:
        """Copies the K and V of each slot's token in a `token_buffer` to this position of the slot's sequence."""
        size = len(buffer.memory) // len(self.windows)
        for view, source in zip(self.views, buffer.views, strict=True):
            blocks = self.host_tables[0][np.array(view.groups)[:, None], slots, positions // BLOCK_SIZE]
            indices = np.broadcast_arrays(blocks, positions % BLOCK_SIZE, np.array(view.groups)[:, None] * size + slots)
            targets, offsets, sources = upload(np.stack(indices), self.device)
            view.keys[targets, :, :, :, offsets] = source.keys[..., 0][sources]
            view.values[targets, :, :, offsets] = source.values[:, :, :, 0][sources]

    def prepare_blocks(self, to_zero: list[int], copies: list[tuple[int, int]]) -> None:
        """Copies (source, target) in order. Then zeroes blocks, since in torch a NaN survives a weight of 0."""
        if self.memory.is_cpu:
            for source, target in copies:
                self.memory[target] = self.memory[source]
        elif copies:  # a target is never a later source or target, so many can go in one launch
            for pairs in upload(copies, self.device).split(max(COPY_BYTES // self.block_bytes, 1)):
                self.memory[pairs[:, 1]] = self.memory[pairs[:, 0]]
        if to_zero:
            self.memory.index_fill_(0, upload(np.array(to_zero), self.device), 0)

    def release_memory(self, blocks: Sequence[int]) -> None:
        """On a CPU, gives these blocks' memory back to the system. Their contents are lost."""
        if blocks:
            ordered = np.sort(blocks)
            for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1):
                release_memory(self.memory[run[0] : run[-1] + 1])

    def _view(self, spec: KVCacheSpec) -> BlockView:
        layers, size = self.layout.token_width // spec.width, self.block_size
        heads = self.memory[:, : layers * spec.stored_width(self.memory.dtype) * size]
        heads = heads.unflatten(1, (layers, 2, spec.num_kv_heads, -1))
        return BlockView([], heads[:, :, 0].unflatten(3, (-1, size)), heads[:, :, 1].unflatten(3, (size, -1)))
