"""PPLM's work on one layer: attention with a way back, and the step on the steered cache.

The cache's gradient is given as factors, and never formed. The functions here take caches that lie row beside row,
in C or in torch. `in_triton` does the same work on pages.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tiltlm_kernels.backends import load_backend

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


def traced_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float, cap: float = 0
) -> tuple[Tensor, Back]:
    """Store k and v [T, kv heads, D] in the caches' last columns, and attend with q [T, heads, D].

    The caches are [R, kv heads, columns, D], in float32 or q's dtype. `hidden` is [R, 1, T / R, 1, columns]. The way
    back takes the output's float32 gradient, and gives those of q, k and v side by side, and of the two caches.
    """
    return load_backend("torch", q.device, "pplm").traced_attention(q, k, v, keys, values, hidden, scale, cap)


def update_cache_(keys: Descent, values: Descent, norms: Tensor, settings: StepSettings) -> None:
    """cache -= step_size * G / N^gamma, with G the masked gradient and N its norm over a row's keys and values.

    `norms` [R] receives N. Where `keeps_largest` is set, N is at least what it held before.
    """
    load_backend("torch", norms.device, "pplm").update_cache_(keys, values, norms, settings)
