"""What a pass must be like for a CUDA graph to replay it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tiltlm_kernels.backends import power_of_two

# Besides its inputs, which it leaves as they are, it may use only tensors that never move, such as weights.
Work = Callable[[Any], list[Tensor]]


def row_bucket(rows: int) -> int:
    """Batches are padded to a power of two, from 16 rows on to a multiple of 16, and from 256 on by up to an eighth."""
    return min(power_of_two(rows), rows + -rows % max(16, power_of_two(rows) // 16))


def coarse_bucket(size: int) -> int:
    """256, 4,096 and so on, for a size that costs little."""
    return 16 ** max(-(-(size - 1).bit_length() // 4), 2)


class GraphInput:
    """Its tensors and arrays are copied to the graph's before a replay. Its other fields choose the graph."""


@dataclass(frozen=True)
class GraphEvent:
    name: str
    shape: str
    failure: str | None  # why the work runs eagerly. None means that it was captured


class Replayer(Protocol):
    @property
    def enabled(self) -> bool: ...

    @property
    def events(self) -> Sequence[GraphEvent]: ...

    def paused(self) -> AbstractContextManager[None]: ...

    def turn_off(self, name: str, reason: str) -> None: ...

    def clear(self) -> None: ...

    def run(self, name: str, work: Work, inputs: Any, times: int = 1) -> list[Tensor]: ...
