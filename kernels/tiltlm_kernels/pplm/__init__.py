"""PPLM's work on one layer: attention with a way back, and the step on the steered cache.

The cache's gradient is given as factors, and never formed. `in_torch` takes caches that lie row beside row, and
`in_triton` does the same work on pages.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

SMALLEST_NORM = 1e-15


class Descent(NamedTuple):
    """A cache, and its gradient `weights.mT @ vectors`. All are float32."""

    cache: Tensor  # [R, heads, columns, D]; only its last two dimensions need be adjacent in memory
    weights: Tensor  # [R, heads, queries, columns]
    vectors: Tensor  # [R, heads, queries, D]


class StepSettings(NamedTuple):
    mask: Tensor  # [R, columns]
    step_size: Tensor  # [R]
    gamma: Tensor  # [R]
    keeps_largest: Tensor  # [R]: 1 or 0


class PagedStep(NamedTuple):
    """As `update_cache_`, for rows that try one token on float32 pages.

    A row's settings are its step size, gamma and `keeps_largest`, and then its mask: the first position that moves,
    how many do, and whether their shares rise from the first to the last.
    """

    settings: Tensor  # [R, 6] float32
    norms: Tensor  # one for each row of the table


Back = Callable[[Tensor], tuple[Tensor, Descent, Descent]]
