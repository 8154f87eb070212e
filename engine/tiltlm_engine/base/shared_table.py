"""A table on the device whose rows are shared by content."""

from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class SharedTable:
    """It grows only to what is held at once. An entry stays in its place until another needs the room."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.values = torch.zeros(shape, dtype=torch.float32, device=device)
        self.holders: Counter[Hashable] = Counter()
        self._places: dict[Hashable, int] = {}

    def hold(self, key: Hashable, write: Callable[[Tensor], object]) -> int:
        """Its place. If it is new, `write` fills a zeroed entry."""
        if key not in self._places:
            place = len(self._places)
            if len(self.holders) == len(self.values):
                self.values = torch.cat([self.values, torch.empty_like(self.values)])
            elif place == len(self.values):
                place = self._places.pop(next(old for old in self._places if old not in self.holders))
            write(self.values[place].zero_())
            self._places[key] = place
        self.holders[key] += 1
        return self._places[key]

    def drop(self, key: Hashable) -> None:
        self.holders[key] -= 1
        if not self.holders[key]:
            del self.holders[key]
