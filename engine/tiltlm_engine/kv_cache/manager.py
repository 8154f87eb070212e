"""The KV block allocator: a ref-counted pool with a prefix cache, and each sequence's block table per layer group."""

import hashlib
import heapq
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tiltlm_engine.kv_cache.cache import BLOCK_SIZE, KVCache, blocks_for
from tiltlm_kernels.backends import flatten_ranges

# A block's hash, its layer group, and whether the runner also has the sum of the hidden states up to its end.
BlockKey = tuple[bytes, int, bool]


def hash_blocks(hashes: list[bytes], root: bytes, token_ids: np.ndarray, extra_keys: Mapping[int, bytes]) -> None:
    """Extends `hashes` to a chained hash for each full block. `extra_keys`, by block, is what else changes K and V."""
    for block in range(len(hashes), len(token_ids) // BLOCK_SIZE):
        data = token_ids[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE].tobytes() + extra_keys.get(block, b"")
        hashes.append(hashlib.sha256((hashes[-1] if block else root) + data).digest())


class BlockPool:
    """Reference-counted blocks, numbered from 1. A cached block with no reference stays until it is evicted."""

    def __init__(self, size: int) -> None:
        self.size, self.ref_counts = size, [0] * (size + 1)
        self.cached: dict[BlockKey, int] = {}  # the prefix cache: (hash, layer group, has hidden-state sums) to block
        self._key_of: dict[int, BlockKey] = {}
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
                if not (keep_cached and block in self._key_of):
                    self.evict([block])

    def cache(self, key: BlockKey, block: int) -> None:
        """Enters a block in the prefix cache, unless it is the null block 0, or it or its key is already there."""
        if block and key not in self.cached and block not in self._key_of:
            self.cached[key], self._key_of[block] = block, key

    def evict(self, blocks: Sequence[int] | None = None) -> None:
        """Removes these blocks from the prefix index; by default, all that have no reference."""
        for block in list(self._evictable) if blocks is None else blocks:
            if block in self._key_of:
                del self.cached[self._key_of.pop(block)]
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


@dataclass
class BlockUpdates:
    """What the runner must do to the cache before the next step."""

    new: list[int] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target)
    slots: list[int] = field(default_factory=list)  # whose block tables changed


class KVCacheManager:
    def __init__(self, cache: KVCache, max_chunk: int) -> None:
        """Manages the pool and block tables of `cache`. `max_chunk` is the most tokens a sequence runs in a step."""
        self.pool, self.block_bytes, self.updates = BlockPool(cache.num_blocks), cache.block_bytes, BlockUpdates()
        self.num_groups = len(cache.windows)
        self.has_windows = any(cache.windows)
        self.num_blocks, self._num_tables = np.zeros((2, cache.num_rows), np.int64)  # by slot: table length, and count
        # Set 0 has a sequence's own table for each layer group. Other sets, of PPLM's scratch blocks, grow with it.
        self._tables_by_set = cache.host_tables
        self._tables = cache.host_tables.reshape(-1, *cache.host_tables.shape[2:])  # [sets * groups, slots, blocks]
        # By group: how many blocks attention reads before the current one.
        self._window_blocks = np.array([[max(blocks_for((window or 1 << 40) - 1), 1)] for window in cache.windows])
        # By group: the most blocks held at once. The 2 allow for a chunk that starts mid-block, and for late freeing.
        self._max_held = (self._window_blocks[:, 0] + blocks_for(max_chunk) + 2).tolist()

    def blocks_needed(self, num_tokens: int) -> int:
        """The most blocks that a sequence of this length holds at once, over all layer groups."""
        count = blocks_for(num_tokens)
        return sum([min(count, limit) for limit in self._max_held]) if self.has_windows else count

    def find_prefix(self, hashes: Sequence[bytes], needs_hidden_sums: bool) -> np.ndarray:
        """Returns the longest cached prefix as [layer groups, blocks], with 0 for blocks before a sliding window.

        With `needs_hidden_sums`, a block counts only if it has the sum of hidden states, for a classifier's mean.
        """
        cached, get, groups = self.pool.cached, self.pool.cached.get, range(self.num_groups)
        has_first = hashes and ((hashes[0], 0, needs_hidden_sums) in cached or (hashes[0], 0, True) in cached)
        if not (has_first or (hashes and self.has_windows)):
            return self._tables[: self.num_groups, 0, :0]
        found = np.array([[get((x, g, needs_hidden_sums)) or get((x, g, True), 0) for x in hashes] for g in groups])
        lengths = np.arange(1, found.shape[1] + 1)
        last_miss = np.maximum.accumulate(lengths * (found == 0), 1)  # as a length, so 0 means none
        is_usable = np.logical_and.reduce(last_miss <= np.maximum(lengths - self._window_blocks, 0))  # by length
        length = np.maximum.reduce(lengths * is_usable)
        return found[:, :length] * (lengths[:length] > length - self._window_blocks)

    def prefix_of(self, slot: int, position: int) -> np.ndarray | None:
        """A running sequence's blocks up to `position`, for a fork; None if a sliding window has freed one it needs."""
        last = position // BLOCK_SIZE
        needed = np.arange(last + 1) >= last - self._window_blocks
        blocks = self._tables[: self.num_groups, slot, : last + 1] * needed
        return blocks if blocks[needed].all() else None

    def add(self, prefixes: dict[int, tuple[np.ndarray, int]], kv_multiplier: int) -> None:
        """Fills new slots' block tables. `prefixes` has each one's cached blocks, and the tokens to make room for.

        Tables past the first of `kv_multiplier` are scratch space for a control such as PPLM, and get only new blocks.
        """
        for blocks, _ in prefixes.values():  # first, so that no allocation evicts them
            self.pool.share(blocks[blocks > 0].tolist() if blocks.size else ())
        for slot, (blocks, length) in prefixes.items():
            self.num_blocks[slot], self._num_tables[slot] = blocks_for(length), self.num_groups * kv_multiplier
            tables = self._tables_by_set[:kv_multiplier, :, slot, : self.num_blocks[slot]]
            is_new = tables == 0
            is_new[0, :, : blocks.shape[1]], is_new[1:, :, : blocks.shape[1]] = False, blocks > 0
            tables[0, :, : blocks.shape[1]], tables[is_new] = blocks, self._new_blocks(int(np.add.reduce(is_new, None)))
        self.updates.slots += prefixes

    def unshare_last_block(self, slot: int) -> None:
        """Copy-on-write, for a slot that is about to write to a partial block that it may share with its parent."""
        last = self._tables[: self.num_groups, slot, self.num_blocks[slot] - 1]
        if self.pool.ref_counts[last[0]] > 1:
            sources, last[:] = last.tolist(), self.pool.allocate(self.num_groups)
            self.updates.copies += zip(sources, last.tolist(), strict=True)
            self.pool.free(sources, keep_cached=False)

    def fork(self, parent: int, child: int) -> None:
        self.num_blocks[child], self._num_tables[child] = self.num_blocks[parent], self._num_tables[parent]
        self._tables_of(child)[:] = tables = self._tables_of(parent)
        self.pool.share(tables[tables > 0].tolist())

    def remove(self, slot: int, keep_cached: bool, corrupt: bool = False) -> None:
        """Frees a slot's blocks. `corrupt` ones leave the prefix index even if other sequences hold them."""
        tables = self._tables_of(slot).T
        blocks, tables[:] = tables[tables > 0].tolist(), 0
        if corrupt:
            self.pool.evict(blocks)
        self.pool.free(blocks, keep_cached)

    def allocate(self, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray, forked: np.ndarray) -> bool:
        """Gives each slot blocks to write positions [start, end), or returns False if there are too few."""
        new = blocks_for(ends) - self.num_blocks[slots]
        copied = slots[forked & (starts % BLOCK_SIZE > 0)].tolist()  # a fork's shared partial block is copied
        if not (copied or np.count_nonzero(new)):
            return True
        rows, offsets = flatten_ranges(new * self._num_tables[slots])
        owners = slots[rows]
        if len(owners) + len(copied) * self.num_groups > self.pool.num_free:
            return False
        columns, tables = np.divmod(offsets, self._num_tables[owners])
        self._tables[tables, owners, self.num_blocks[owners] + columns] = self._new_blocks(len(owners))
        self.num_blocks[slots] += new
        self.updates.slots += slots[new > 0].tolist() + copied
        for slot in copied:
            self.unshare_last_block(slot)
        return True

    def cache_blocks(self, slot: int, hashes: Sequence[bytes], start: int, end: int, with_sums: bool = False) -> None:
        """Adds the blocks that positions [start, end) fill to the prefix cache."""
        # `with_sums` records that each also has the sum of hidden states up to its end, for a classifier's mean.
        first, last = start // BLOCK_SIZE, end // BLOCK_SIZE
        for group, blocks in enumerate(self._tables[: self.num_groups, slot, first:last].tolist()):
            for block_hash, block in zip(hashes[first:last], blocks, strict=True):
                self.pool.cache((block_hash, group, with_sums), block)

    def free_outside_windows(self, slot: int, position: int, keep_cached: bool) -> None:
        """Frees the slot's blocks that the sliding windows of the token at `position` do not reach."""
        tables = self._tables_of(slot)
        first_needed = position // BLOCK_SIZE - np.resize(self._window_blocks, (len(tables), 1))
        outside = (np.arange(tables.shape[1]) < first_needed) & (tables > 0)
        self.pool.free(tables[outside].tolist(), keep_cached)
        tables[outside] = 0

    def _tables_of(self, slot: int) -> np.ndarray:
        """A view of the slot's block tables, as [tables, blocks]."""
        return self._tables[: self._num_tables[slot], slot, : self.num_blocks[slot]]

    def _new_blocks(self, count: int) -> list[int]:
        self.updates.new += (blocks := self.pool.allocate(count))  # noted for the runner, which may zero them
        return blocks
