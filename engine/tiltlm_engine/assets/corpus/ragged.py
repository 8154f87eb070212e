"""Lists of numbers laid end to end, with the offsets at which they start."""

import itertools
from collections.abc import Sequence

import numpy as np


def gather(values: np.ndarray, offsets: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The chosen lists end to end, and their lengths."""
    starts = offsets[lists]
    lengths = offsets[lists + 1] - starts
    return values[np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)], lengths


class Ragged:
    """A bytearray grows in place, so the values are never held twice."""

    def __init__(self, dtype: type) -> None:
        self._dtype, self._values, self._lengths = dtype, bytearray(), [np.zeros(1, np.int64)]

    def extend(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self._values += values.astype(self._dtype).tobytes()
        self._lengths.append(lengths)

    def extend_lists(self, lists: Sequence[Sequence[int]]) -> None:
        self.extend(np.fromiter(itertools.chain.from_iterable(lists), np.int64), np.fromiter(map(len, lists), np.int64))

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Values and offsets. Nothing can be added while the values are in use."""
        return np.frombuffer(self._values, self._dtype), np.concatenate(self._lengths).cumsum()
