"""What each mixer keeps for a sequence, and how that is laid out in blocks of one size.

Attention layers with equal specs form groups. A block holds `BLOCK_SIZE` tokens of one group's layers, or the recurrent
states of a few heads. So all blocks come from one pool, and each group has its own block table.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tiltlm_kernels.attention import BLOCK_SIZE
from tiltlm_kernels.attention.int8_cache import stored_dim
from tiltlm_kernels.backends import cdiv


class KVCacheSpec(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_window: int | None

    @property
    def width(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim  # the elements of one token's K and V

    def stored_width(self, dtype: torch.dtype) -> int:
        return 2 * self.num_kv_heads * stored_dim(self.head_dim, dtype)  # with an int8 cache's scales


class StateSpec(NamedTuple):
    """A recurrent state, whose size does not depend on the sequence's length. A model's are all alike."""

    num_heads: int
    head_size: int  # float32 elements


CacheSpec = KVCacheSpec | StateSpec | None  # None: the layer reads another's K and V


def group_layers(specs: Sequence[CacheSpec]) -> list[list[int]]:
    """Splits the attention layers into groups of about equal width. A narrower group wastes memory."""
    counts = Counter(spec for spec in specs if isinstance(spec, KVCacheSpec))
    totals = [spec.width * count for spec, count in counts.items()]
    width = max(max(totals) if max(totals) < 1.5 * min(totals) else min(totals), *(spec.width for spec in counts))
    groups = []
    for spec in counts:
        layers, size = [i for i, other in enumerate(specs) if other == spec], width // spec.width
        groups += [layers[start : start + size] for start in range(0, len(layers), size)]
    return groups


class CacheLayout:
    def __init__(self, specs: Sequence[CacheSpec], dtype: torch.dtype) -> None:
        """Sizes a block for layers with these specs, and K and V in `dtype`."""
        self.groups, self.dtype = group_layers(specs), dtype
        kv_specs = {i: spec for i, spec in enumerate(specs) if isinstance(spec, KVCacheSpec)}
        self.group_specs = [kv_specs[layers[0]] for layers in self.groups]
        self.group_of = {layer: group for group, layers in enumerate(self.groups) for layer in layers}
        # A prefill's attention tiles depend on the query heads for each KV head, and on the head size.
        shapes = [(spec.num_heads // spec.num_kv_heads, spec.head_dim) for spec in self.group_specs]
        self.tile_shapes = list(dict.fromkeys(shapes))
        self.tile_shape_of = list(map(self.tile_shapes.index, shapes))  # by group
        self.token_width = max(sum(kv_specs[layer].width for layer in layers) for layers in self.groups)
        self.stored_token_width = max(self.token_width // x.width * x.stored_width(dtype) for x in self.group_specs)
        # The attention kernels need a block stride that is a multiple of each head size, and of 16.
        alignment = 4 * math.lcm(16, *(spec.head_dim for spec in self.group_specs))  # bytes
        self.block_bytes = cdiv(BLOCK_SIZE * self.stored_token_width * dtype.itemsize, alignment) * alignment

        states = {i: spec for i, spec in enumerate(specs) if isinstance(spec, StateSpec)}
        self.state_layers, self.state_spec = list(states), next(iter(states.values()), StateSpec(0, 0))
        self.states_per_block = self.state_blocks = 0  # the latter: of one sequence
        if states:  # a block grows to a whole number of heads' states
            head_bytes = cdiv(4 * self.state_spec.head_size, alignment) * alignment
            self.states_per_block = cdiv(self.block_bytes, head_bytes)
            self.block_bytes = self.states_per_block * head_bytes
            self.state_blocks = cdiv(len(states) * self.state_spec.num_heads, self.states_per_block)
