"""The block allocator of a hybrid model, whose sequences also hold a recurrent state.

A state cannot be rolled back, so a prefix hit needs a snapshot of it at exactly that length. A snapshot is indexed like
any block, under group numbers that follow those of the attention layers, and is evicted like any other.
"""

import numpy as np

from tiltlm_engine.kv_cache.block_pool import BlockKey, PrefixHashes
from tiltlm_engine.kv_cache.cache import BLOCK_SIZE, KVCache, blocks_for
from tiltlm_engine.kv_cache.manager import KVCacheManager, Prefix

MIN_SAVED_TOKENS = 32  # a snapshot that spares a later prefill fewer is not worth its memory
# A chat template may write the end of a prompt otherwise once the reply is history, as Qwen's does its <think> tags.
TEMPLATE_TOKENS = 8


class HybridCacheManager(KVCacheManager):
    def __init__(self, cache: KVCache, max_chunk: int) -> None:
        super().__init__(cache, max_chunk)
        assert not self.has_windows, "a shorter hit than the attention layers' would lack their window's blocks"
        self._states, self._num_rows = cache.state_tables, cache.num_rows
        self._prefixes: dict[int, Prefix] = {}  # by slot
        self._snapshots: dict[int, dict[int, bytes]] = {}  # by slot: the key of each that it took, by length

    def blocks_needed(self, num_tokens: int) -> int:
        return super().blocks_needed(num_tokens) + self.state_blocks

    def find_prefix(
        self, token_ids: np.ndarray, hashes: PrefixHashes, limit: int, with_sums: bool, forks: bool
    ) -> Prefix:
        """Cuts the attention layers' hit to the last snapshot, and chooses where the prefill takes new ones."""
        prefix = super().find_prefix(token_ids, hashes, limit, with_sums, forks)
        shared, blocks, get = prefix.num_cached, prefix.blocks, self.pool.cached.get
        prefix.num_cached, prefix.blocks = 0, blocks[:, :0]
        # Sums of hidden states exist only at the ends of blocks.
        for length in range(shared, 0, -BLOCK_SIZE) if with_sums else range(min(shared + BLOCK_SIZE - 1, limit), 0, -1):
            if ((key := hashes.of_prefix(token_ids, length)), self.num_groups, False) in self.pool.cached:
                found = [get(x, 0) for x in self._keys(key, length)]
                if all(found):
                    partial = np.array(found[self.state_blocks :], np.int64).reshape(self.num_groups, -1)
                    prefix.blocks = np.concatenate([blocks[:, : length // BLOCK_SIZE], partial], 1)
                    prefix.num_cached, prefix.state = length, found[: self.state_blocks]
                    break
        # The first snapshot is where it parts from an earlier prompt, as after a system prompt that many share.
        prefix.snapshot_at = [shared] if shared >= prefix.num_cached + MIN_SAVED_TOKENS else []
        previous, last = (
            max([prefix.num_cached, *prefix.snapshot_at]),
            len(token_ids) - (1 if forks else TEMPLATE_TOKENS),
        )
        last -= 0 if forks and not with_sums else last % BLOCK_SIZE  # a steering vector may start in a partial block
        prefix.snapshot_at += [last] if last >= previous + (1 if forks else MIN_SAVED_TOKENS) else []
        return prefix

    def fork_prefix(self, prefix: Prefix, slot: int, length: int) -> None:
        """Does nothing, since that sequence's state has moved on. `find_prefix` finds the snapshot that it took."""

    def add(self, prefixes: dict[int, tuple[Prefix, int]], kv_multiplier: int) -> None:
        for prefix, _ in prefixes.values():
            self.pool.share(prefix.state)
        super().add(prefixes, kv_multiplier)
        for slot, (prefix, _) in prefixes.items():
            self._states[slot] = prefix.state or self.pool.allocate(self.state_blocks)  # position 0 reads no state
            self._copy_on_write(self._states[slot])
            self._prefixes[slot], self._snapshots[slot] = prefix, {}
        self.updates.state_rows += prefixes

    def fork(self, parent: int, child: int) -> None:
        super().fork(parent, child)
        self._states[child], self._snapshots[child] = self._states[parent], {}
        self.pool.share(self._states[child].tolist())

    def remove(self, slot: int, keep_cached: bool, corrupt: bool = False) -> None:
        taken, cached = self._snapshots.pop(slot), self.pool.cached
        if corrupt:
            self.pool.evict(
                [cached[x] for length, key in taken.items() for x in self._keys(key, length) if x in cached]
            )
        super().remove(slot, keep_cached, corrupt)
        self._free_state(slot)
        self._prefixes.pop(slot, None)

    def allocate(
        self, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray, forked: np.ndarray, reserved: int = 0
    ) -> bool:
        """Also gives each new fork a copy of its parent's state."""
        children = slots[forked].tolist()
        if not super().allocate(slots, starts, ends, forked, reserved + len(children) * self.state_blocks):
            return False
        for slot in children:
            self._copy_on_write(self._states[slot])
        self.updates.state_rows += children
        return True

    def schedule_chunk(self, slot: int, start: int, end: int, with_sums: bool) -> None:
        """Also allocates the snapshots that fall in this chunk, where there is room. The pass writes them."""
        super().schedule_chunk(slot, start, end, with_sums)
        for number, length in enumerate(self._prefixes[slot].snapshot_at, 1):
            if start < length <= end and self.pool.num_free >= self.state_blocks:
                self._states[row := slot + number * self._num_rows] = self.pool.allocate(self.state_blocks)
                self.updates.snapshots.setdefault(slot, []).append((length, row))
                self.updates.state_rows.append(row)

    def finish_step(self) -> None:
        """Indexes the step's snapshots. Unlike K and V, they cannot be read in the pass that writes them."""
        for slot, snapshots in self.updates.snapshots.items():
            for length, row in snapshots:
                self._cache_snapshot(slot, row, self._prefixes[slot].token_ids, length)
                self._free_state(row)

    def cache_sequence(self, slot: int, token_ids: np.ndarray) -> None:
        """The state itself becomes a snapshot, from which a chat's next turn goes on."""
        super().cache_sequence(slot, token_ids)
        if len(token_ids) >= max([self._prefixes[slot].num_cached, *self._snapshots[slot]]) + MIN_SAVED_TOKENS:
            self._cache_snapshot(slot, slot, token_ids, len(token_ids))

    def _cache_snapshot(self, slot: int, row: int, token_ids: np.ndarray, length: int) -> None:
        self._snapshots[slot][length] = key = self.hashes[slot].of_prefix(token_ids, length)
        partial = self._tables[: self.num_groups, slot, length // BLOCK_SIZE : blocks_for(length)]
        for block_key, block in zip(self._keys(key, length), [*self._states[row], *partial.flat], strict=True):
            self.pool.cache(block_key, int(block))

    def _keys(self, key: bytes, length: int) -> list[BlockKey]:
        """The index's keys for a snapshot: those of its state, and then those of any partial blocks of K and V."""
        groups = [*range(self.num_groups, self.num_groups + self.state_blocks)]
        return [(key, group, False) for group in groups + [*range(self.num_groups if length % BLOCK_SIZE else 0)]]

    def _free_state(self, row: int) -> None:
        self.pool.free(self._states[row].tolist(), keep_cached=True)
        self._states[row] = 0
