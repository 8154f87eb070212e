"""PPLM's masked, normalised step on one layer's steered cache. Its gradient is given as factors, and never formed."""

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


def update_cache_(keys: Descent, values: Descent, norms: Tensor, settings: StepSettings, backend: str | None) -> None:
    """cache -= step_size * G / N^gamma, with G the masked gradient and N its norm over a row's keys and values.

    `norms` [R] receives N. Where `keeps_largest` is set, N is at least what it held before.
    """
    load_backend(backend, norms.device, "update").update_cache_(keys, values, norms, settings)
