"""What a pass must be like for a CUDA graph to replay it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from torch import Tensor

Work = Callable[[Any], list[Tensor]]  # besides its inputs, it may use only tensors that never move, such as weights


def row_bucket(rows: int) -> int:
    """Batches are padded to a power of two, and from 16 rows on to a multiple of 16."""
    return min(1 << (rows - 1).bit_length(), rows + -rows % 16)


class GraphInput:
    """Its tensors are copied to the graph's before a replay. Other fields are constants, and choose the graph."""

    resident: ClassVar[tuple[str, ...]] = ()  # tensors too large to copy, whose addresses choose the graph too


class Replayer(Protocol):
    @property
    def enabled(self) -> bool: ...

    def paused(self) -> AbstractContextManager[None]: ...

    def run(self, name: str, work: Work, inputs: Any, times: int = 1) -> list[Tensor]: ...
