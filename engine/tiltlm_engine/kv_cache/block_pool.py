"""The pool of cache blocks, with their reference counts, and the prefix cache's index of them by hash."""

import hashlib
import heapq
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from tiltlm_engine.kv_cache.cache import BLOCK_SIZE

# A prefix's hash, a layer group, and whether the runner also has the sum of the hidden states up to the block's end.
BlockKey = tuple[bytes, int, bool]


class PrefixHashes:
    def __init__(self, root: bytes, extra_keys: Sequence[tuple[int, bytes]]) -> None:
        """Chained hashes of one sequence's blocks. `extra_keys` is what else changes K and V, from a position on."""
        self.root, self._extra_keys, self.blocks = root, extra_keys, list[bytes]()

    def extend(self, token_ids: np.ndarray) -> None:
        """Hashes the full blocks that have no hash yet."""
        for block in range(len(self.blocks), len(token_ids) // BLOCK_SIZE):
            self.blocks.append(hashlib.sha256(self._chain(token_ids, block, (block + 1) * BLOCK_SIZE)).digest())

    def of_prefix(self, token_ids: np.ndarray, length: int) -> bytes:
        """The key of a prefix that may end inside a block. Its full blocks must have been hashed."""
        block, offset = divmod(length, BLOCK_SIZE)
        return bytes([offset]) + self._chain(token_ids, block, length) if offset else self.blocks[block - 1]

    def agrees_with(self, other: "PrefixHashes", length: int) -> bool:
        """Whether equal tokens give both sequences the same K and V before `length`."""
        ours, theirs = ([key for position, key in x._extra_keys if position < length] for x in (self, other))
        return self.root == other.root and ours == theirs

    def _chain(self, token_ids: np.ndarray, block: int, end: int) -> bytes:
        parent = self.blocks[block - 1] if block else self.root
        extra = [key for position, key in self._extra_keys if block * BLOCK_SIZE <= position < end]
        return b"".join([parent, token_ids[block * BLOCK_SIZE : end].tobytes(), *extra])


class BlockPool:
    """Reference-counted blocks, numbered from 1. A cached block with no reference stays until it is evicted."""

    def __init__(self, size: int) -> None:
        self.size, self.ref_counts = size, [0] * (size + 1)
        self.cached: dict[BlockKey, int] = {}  # the prefix cache: (hash, layer group, has hidden-state sums) to block
        self._keys_of: dict[int, list[BlockKey]] = {}  # a block can end several prefixes, at different offsets
        self._empty = list(range(1, size + 1))  # a heap: taking the lowest leaves the rest of a CPU's memory untouched
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached but unreferenced, least recently used first
        self.resident: set[int] = set()  # ever written, and so taking a CPU's memory

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        while len(self._empty) < count:
            self.evict([next(iter(self._evictable))])
        blocks = [heapq.heappop(self._empty) for _ in range(count)]
        self.resident.update(blocks)
        for block in blocks:
            self.ref_counts[block] = 1
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if not self.ref_counts[block]:
                del self._evictable[block]
            self.ref_counts[block] += 1

    def free(self, blocks: Sequence[int], keep_cached: bool) -> None:
        """Drops a reference to each block. Later ones are evicted first, as they are no use without their prefix."""
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                self._evictable[block] = None
                if not (keep_cached and block in self._keys_of):
                    self.evict([block])

    def cache(self, key: BlockKey, block: int) -> None:
        """Enters a block in the prefix cache, unless it is the null block 0 or the key is already there."""
        if block and key not in self.cached:
            self.cached[key] = block
            self._keys_of.setdefault(block, []).append(key)

    def is_private(self, block: int) -> bool:
        """Whether its one holder may write to it: no other sequence has it, and none can find it."""
        return self.ref_counts[block] == 1 and block not in self._keys_of

    def evict(self, blocks: Sequence[int] | None = None) -> None:
        """Removes these blocks from the prefix index; by default, all that have no reference."""
        for block in list(self._evictable) if blocks is None else blocks:
            for key in self._keys_of.pop(block, ()):
                del self.cached[key]
            if block in self._evictable:
                del self._evictable[block]
                heapq.heappush(self._empty, block)

    def shrink(self, max_resident: int) -> list[int]:
        """Returns free blocks whose memory to release so that `max_resident` remain. Cached ones go last."""
        if (excess := len(self.resident) - max_resident) <= 0:
            return []
        blocks = [*sorted(self.resident.intersection(self._empty), reverse=True), *self._evictable][:excess]
        self.evict(blocks)
        self.resident.difference_update(blocks)
        return blocks
