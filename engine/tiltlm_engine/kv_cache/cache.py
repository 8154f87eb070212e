"""The KV cache's tensors and block tables, laid out from each layer's cache spec.

Layers with the same sliding window form groups of equal size, and a block holds `BLOCK_SIZE` tokens of one group's
layers. So all blocks have one size and come from one pool, and each group has its own block table.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiltlm_kernels.attention import BLOCK_SIZE, LayerCache
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.huge_pages import release_memory
from tiltlm_kernels.transfer import upload

NUM_TABLE_SETS = 3  # the sequences' own block tables, and two sets for a control's scratch blocks


class KVCacheSpec(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_window: int | None


def blocks_for(num_tokens: Any) -> Any:
    """The blocks that hold this many tokens, for an int or an array."""
    return (num_tokens + BLOCK_SIZE - 1) // BLOCK_SIZE


def group_layers(specs: Sequence[KVCacheSpec]) -> list[list[int]]:
    """Splits the layers into equal groups that each have one sliding window. A short last group wastes memory."""
    counts = Counter(spec.sliding_window for spec in specs)
    fewest, most = min(counts.values()), max(counts.values())
    size = most if most < 1.5 * fewest else fewest
    by_window = [[i for i, spec in enumerate(specs) if spec.sliding_window == window] for window in counts]
    return [layers[start : start + size] for layers in by_window for start in range(0, len(layers), size)]


@dataclass(eq=False)
class KVCache:
    """Block 0 is never allocated, so 0 in a block table means no block."""

    keys: Tensor  # [layers in a group, blocks, kv heads, D, block size]
    values: Tensor  # [layers in a group, blocks, kv heads, block size, D]
    specs: Sequence[KVCacheSpec]  # by layer
    backend: str
    num_rows: int  # of a block table
    max_tokens: int  # of a row

    def __post_init__(self) -> None:
        groups, self.device, self.block_size = group_layers(self.specs), self.keys.device, self.keys.shape[4]
        placed = sorted((layer, group, i) for group, layers in enumerate(groups) for i, layer in enumerate(layers))
        self.group_of = [group for _, group, _ in placed]  # each layer's group, which shares a block table
        self.layers = [LayerCache(self.keys[i], self.values[i]) for *_, i in placed]  # i: its index in its group
        self.windows = [self.specs[layers[0]].sliding_window for layers in groups]  # by group
        self.num_blocks, self.block_bytes = self.keys.shape[1] - 1, 2 * self.keys[:, 0].nbytes
        self.ops = load_backend(self.backend, self.device, "attention")
        self.clear_tables()

    @classmethod
    def allocate(
        cls, specs: Sequence[KVCacheSpec], memory: int, max_blocks: int, like: Tensor, *rest: Any
    ) -> "KVCache":
        """Allocates as many blocks as fit in `memory` bytes, up to `max_blocks` a group, typed and placed as `like`."""
        groups, (_, heads, dim, _) = group_layers(specs), specs[0]
        layers = max(map(len, groups))
        blocks = min(memory // (2 * layers * heads * dim * BLOCK_SIZE * like.itemsize), max_blocks * len(groups)) + 1
        keys = like.new_empty(layers, blocks, heads, dim, BLOCK_SIZE)
        return cls(keys, like.new_empty(layers, blocks, heads, BLOCK_SIZE, dim), specs, *rest)

    def clear_tables(self) -> None:
        """Makes empty block tables, at full width from the start so that captured graphs can keep their address."""
        shape = len(self.windows), self.num_rows, self.max_tokens // self.block_size + 2  # unwritten pages cost no RAM
        self.host_tables = np.zeros((NUM_TABLE_SETS, *shape), np.int64)  # sets after the first: PPLM's scratch blocks
        self.block_tables = torch.from_numpy(self.host_tables[0])  # [groups, rows, max blocks]: what the kernels read
        if self.backend == "triton":  # replacing `block_tables` above freed the old GPU tensor, before this allocation
            self.block_tables = torch.zeros(shape, dtype=torch.int64, device=self.device)

    def upload_tables(self, rows: np.ndarray, width: int) -> None:
        """Copies the first `width` entries of these rows to the device, where Triton reads them."""
        if self.backend == "triton":
            tables = upload(self.host_tables[0][:, rows, :width], self.device)
            self.block_tables[:, upload(rows, self.device), :width] = tables

    def as_float32(self) -> "KVCache":
        """A cache that views the same memory as float32, in which a 16-bit block holds half as many tokens."""
        values = self.values.flatten(3).view(torch.float32).unflatten(3, (-1, self.values.shape[4]))
        # `replace` makes new, empty block tables. The second half of the rows is for negative prompts, so it is cut.
        return replace(self, keys=self.keys.view(torch.float32), values=values, num_rows=self.num_rows // 2)

    def prepare_blocks(self, new: list[int], copies: list[tuple[int, int]]) -> None:
        """Zeroes new blocks for torch, where a stale NaN would survive a weight of 0; then copies (source, target)."""
        if new and self.backend == "torch":
            blocks = upload(np.array(new), self.device)
            self.keys.index_fill_(1, blocks, 0)
            self.values.index_fill_(1, blocks, 0)
        for source, target in copies:
            self.keys[:, target], self.values[:, target] = self.keys[:, source], self.values[:, source]

    def release_memory(self, blocks: Sequence[int]) -> None:
        """On a CPU, gives these blocks' memory back to the system. Their contents are lost."""
        if blocks:
            ordered = np.sort(blocks)
            for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1):
                for layer in (*self.keys, *self.values):
                    release_memory(layer[run[0] : run[-1] + 1])
