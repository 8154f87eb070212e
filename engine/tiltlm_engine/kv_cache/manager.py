"""The KV block allocator: each sequence's block table for each layer group, and lookups in the prefix cache."""

from dataclasses import dataclass, field

import numpy as np

from tiltlm_engine.kv_cache.block_pool import BlockPool, PrefixHashes
from tiltlm_engine.kv_cache.cache import BLOCK_SIZE, KVCache, blocks_for
from tiltlm_kernels.backends import flatten_ranges


@dataclass
class Prefix:
    """The tokens that a sequence starts with, and how much of them is cached."""

    token_ids: np.ndarray
    hashes: PrefixHashes
    num_cached: int
    blocks: np.ndarray  # [layer groups, blocks], with 0 before a sliding window. The last may be a partial block
    state: list[int] = field(default_factory=list)  # the blocks of a snapshot of the recurrent state
    snapshot_at: list[int] = field(default_factory=list)  # the lengths at which its prefill should take snapshots


@dataclass
class BlockUpdates:
    """What the runner must do to the cache in the next step."""

    new: list[int] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target)
    slots: list[int] = field(default_factory=list)  # whose block tables changed
    state_rows: list[int] = field(default_factory=list)  # the same for the tables of recurrent state
    snapshots: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by slot: each one's length and row


class KVCacheManager:
    def __init__(self, cache: KVCache, max_chunk: int) -> None:
        """Manages the pool and block tables of `cache`. `max_chunk` is the most tokens a sequence runs in a step."""
        self.pool, self.block_bytes, self.updates = BlockPool(cache.num_blocks), cache.block_bytes, BlockUpdates()
        self.num_groups = len(cache.windows)
        self.has_windows = any(cache.windows)
        self.state_blocks = cache.layout.state_blocks  # that each sequence holds, whatever its length
        self.hashes: dict[int, PrefixHashes] = {}  # by slot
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

    def find_prefix(
        self, token_ids: np.ndarray, hashes: PrefixHashes, limit: int, with_sums: bool, forks: bool
    ) -> Prefix:
        """Looks up the longest cached prefix of up to `limit` tokens. `forks` says that others will start alike.

        `with_sums`, a block counts only if it has the sum of hidden states, for a classifier's mean.
        """
        hashes.extend(token_ids)
        blocks = self._find_blocks(hashes.blocks[: limit // BLOCK_SIZE], with_sums)
        return Prefix(token_ids, hashes, blocks.shape[1] * BLOCK_SIZE, blocks)

    def _find_blocks(self, hashes: list[bytes], needs_hidden_sums: bool) -> np.ndarray:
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

    def fork_prefix(self, prefix: Prefix, slot: int, length: int) -> None:
        """Lengthens `prefix` to a running sequence's first `length` tokens, if that still has the blocks they need."""
        last = length // BLOCK_SIZE
        needed = np.arange(last + 1) >= last - self._window_blocks
        blocks = self._tables[: self.num_groups, slot, : last + 1] * needed
        if blocks[needed].all() and self.hashes[slot].agrees_with(prefix.hashes, length):
            prefix.num_cached, prefix.blocks = length, blocks

    def add(self, prefixes: dict[int, tuple[Prefix, int]], kv_multiplier: int) -> None:
        """Fills new slots' block tables. `prefixes` has each one's prefix, and the further tokens to make room for.

        Tables past the first of `kv_multiplier` are scratch space for a control such as PPLM, and get only new blocks.
        """
        for prefix, _ in prefixes.values():  # first, so that no allocation evicts them
            self.pool.share(prefix.blocks[prefix.blocks > 0].tolist() if prefix.blocks.size else ())
        for slot, (prefix, count) in prefixes.items():
            blocks, self.hashes[slot] = prefix.blocks, prefix.hashes
            self.num_blocks[slot] = blocks_for(prefix.num_cached + count)
            self._num_tables[slot] = self.num_groups * kv_multiplier
            tables = self._tables_by_set[:kv_multiplier, :, slot, : self.num_blocks[slot]]
            is_new = tables == 0
            is_new[0, :, : blocks.shape[1]], is_new[1:, :, : blocks.shape[1]] = False, blocks > 0
            tables[0, :, : blocks.shape[1]], tables[is_new] = blocks, self._new_blocks(int(np.add.reduce(is_new, None)))
            if prefix.num_cached % BLOCK_SIZE:
                self._copy_on_write(tables[0, :, blocks.shape[1] - 1])
        self.updates.slots += prefixes

    def fork(self, parent: int, child: int) -> None:
        self.num_blocks[child], self._num_tables[child] = self.num_blocks[parent], self._num_tables[parent]
        self.hashes[child] = self.hashes[parent]
        self._tables_of(child)[:] = tables = self._tables_of(parent)
        self.pool.share(tables[tables > 0].tolist())

    def remove(self, slot: int, keep_cached: bool, corrupt: bool = False) -> None:
        """Frees a slot's blocks. `corrupt` ones leave the prefix index even if other sequences hold them."""
        tables = self._tables_of(slot).T
        blocks, tables[:] = tables[tables > 0].tolist(), 0
        if corrupt:
            self.pool.evict(blocks)
        self.pool.free(blocks, keep_cached)

    def allocate(
        self, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray, forked: np.ndarray, reserved: int = 0
    ) -> bool:
        """Gives each slot blocks to write positions [start, end), or returns False if `reserved` would not be left."""
        new = np.maximum(blocks_for(ends) - self.num_blocks[slots], 0)  # rejected speculative tokens may leave a block
        copied = slots[forked & (starts % BLOCK_SIZE > 0)].tolist()  # a fork's shared partial block is copied
        if not (copied or reserved or np.count_nonzero(new)):
            return True
        rows, offsets = flatten_ranges(new * self._num_tables[slots])
        owners = slots[rows]
        if len(owners) + len(copied) * self.num_groups + reserved > self.pool.num_free:
            return False
        columns, tables = np.divmod(offsets, self._num_tables[owners])
        self._tables[tables, owners, self.num_blocks[owners] + columns] = self._new_blocks(len(owners))
        self.num_blocks[slots] += new
        self.updates.slots += slots[new > 0].tolist() + copied
        for slot in copied:
            self._copy_on_write(self._tables[: self.num_groups, slot, self.num_blocks[slot] - 1])
        return True

    def schedule_chunk(self, slot: int, start: int, end: int, with_sums: bool) -> None:
        """Indexes the blocks that this step's prefill completes, so that later sequences of the step can share them."""
        self.cache_blocks(slot, start, end, with_sums)

    def finish_step(self) -> None:
        """Called once the step's forward pass has been launched."""

    def cache_sequence(self, slot: int, token_ids: np.ndarray) -> None:
        """Adds all that a slot has computed to the prefix cache, just before it is removed."""
        self.hashes[slot].extend(token_ids)
        self.cache_blocks(slot, 0, len(token_ids))

    def cache_blocks(self, slot: int, start: int, end: int, with_sums: bool = False) -> None:
        """Adds the blocks that positions [start, end) fill to the prefix cache."""
        # `with_sums` records that each also has the sum of hidden states up to its end, for a classifier's mean.
        first, last = start // BLOCK_SIZE, end // BLOCK_SIZE
        for group, blocks in enumerate(self._tables[: self.num_groups, slot, first:last].tolist()):
            for block_hash, block in zip(self.hashes[slot].blocks[first:last], blocks, strict=True):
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

    def _copy_on_write(self, blocks: np.ndarray) -> None:
        """Makes these entries of a table safe to write to. With no room for copies, cached blocks are taken over."""
        pool, sources = self.pool, blocks.tolist()
        if all(map(pool.is_private, sources)):
            return
        if pool.num_free < len(sources) and all(pool.ref_counts[block] == 1 for block in sources):
            return pool.evict(sources)
        blocks[:] = targets = pool.allocate(len(sources))
        self.updates.copies += zip(sources, targets, strict=True)
        pool.free(sources, keep_cached=True)

    def _new_blocks(self, count: int) -> list[int]:
        self.updates.new += (blocks := self.pool.allocate(count))  # noted for the runner, which may zero them
        return blocks
