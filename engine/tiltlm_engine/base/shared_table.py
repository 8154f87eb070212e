"""A reference-counted table on the device, in which sequences with equal keys share a row."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from tiltlm_engine.base.staged_writes import IMMEDIATE, StagedWrites


class SharedTable:
    """It doubles when every row is in use. An unused row keeps its contents until another key needs it."""

    def __init__(self, shape: tuple[int, ...], device: torch.device, writes: StagedWrites = IMMEDIATE) -> None:
        self.values, self._writes = torch.zeros(shape, dtype=torch.float32, device=device), writes
        self.ref_counts: Counter[Hashable] = Counter()
        self._row_of: dict[Hashable, int] = {}
        self._keys_by_slot: dict[int, list[Hashable]] = {}  # a slot is a sequence's index in the batch

    def add(self, slot: int, key: Hashable, write: Callable[[Tensor], object]) -> int:
        """Returns the key's row, which `slot` now holds. For a new key, `write` fills the zeroed row."""
        if key not in self._row_of:
            row = len(self._row_of)
            if len(self.ref_counts) == len(self.values):
                self._writes.flush()
                self.values = torch.cat([self.values, torch.empty_like(self.values)])  # all in use: double it
            elif row == len(self.values):
                row = self._row_of.pop(next(old for old in self._row_of if old not in self.ref_counts))  # evict one
            self._writes.fill(self.values[row], write)
            self._row_of[key] = row
        self.ref_counts[key] += 1
        self._keys_by_slot.setdefault(slot, []).append(key)
        return self._row_of[key]

    def fork(self, parents: list[int], children: list[int]) -> None:  # each child slot shares its parent's rows
        for parent, child in zip(parents, children, strict=True):
            if parent in self._keys_by_slot:
                self._keys_by_slot[child] = self._keys_by_slot[parent]
                self.ref_counts.update(self._keys_by_slot[child])

    def remove(self, slots: Iterable[int]) -> None:  # releases their rows, which stay cached until evicted
        for slot in self._keys_by_slot.keys() & slots:
            for key in self._keys_by_slot.pop(slot):
                self.ref_counts[key] -= 1
                if not self.ref_counts[key]:
                    del self.ref_counts[key]
