"""Sampling parameters as tensors with one value for each row, and their validation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Setting = float | Sequence[float] | Tensor

ID_BITS = 20  # a token's id shares a sort key with its score
MAX_VOCAB = 1 << ID_BITS
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e30  # clamped to these, so that float32 neither flushes nor overflows


class SamplingTensors(NamedTuple):
    temperature: Tensor  # [B] float32
    top_k: Tensor  # [B] int32
    top_p: Tensor  # [B] float32
    min_p: Tensor  # [B] float32

    def select(self, rows: Tensor | slice | list[int]) -> "SamplingTensors":
        return SamplingTensors(*(setting[rows] for setting in self))


def temperature_divisor(temperature: Tensor) -> Tensor:
    """Returns what scores are divided by: the clamped temperature, or 1 for a greedy row."""
    return temperature.clamp(MIN_TEMPERATURE, MAX_TEMPERATURE).masked_fill_(temperature == 0, 1)


class PairArgs(NamedTuple):
    """What `sample_pair` takes besides the arguments of `sample`."""

    steered: Tensor  # [B, V]
    gm_scale: Tensor  # [B] float32
    valence: Tensor  # [B, V] float32; its row stride is 0 where rows share a lexicon
    direction: Tensor  # [B] float32
    min_change: Tensor  # [B] float32


# Each rule holds for a number and, element by element, for a tensor. NaN fails them all.
_RULES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "temperature": (lambda x: (x >= 0) & (x < math.inf), "finite and at least 0"),
    "top_k": (lambda x: (x >= 0) & (x % 1 == 0), "a whole number of at least 0"),
    "top_p": (lambda x: (x >= 0) & (x <= 1), "between 0 and 1"),
    "min_p": (lambda x: (x >= 0) & (x <= 1), "between 0 and 1"),
    "gm_scale": (lambda x: (x >= 0) & (x <= 1), "between 0 and 1"),
    "direction": (lambda x: abs(x) < math.inf, "finite"),
    "min_change": (lambda x: x == x, "a number"),
}


def to_row_tensor(name: str, value: Setting, logits: Tensor) -> Tensor:
    """Validates a parameter and returns it as [B]. Values on a GPU go unchecked, since reading them would sync."""
    (batch, vocab), device = logits.shape, logits.device
    is_valid, requirement = _RULES[name]
    dtype = torch.int32 if name == "top_k" else torch.float32
    if isinstance(value, int | float):
        if not is_valid(value):
            raise ValueError(f"{name} must be {requirement}, not {value}")
        return torch.full((batch,), min(value, vocab) if name == "top_k" else value, dtype=dtype, device=device)

    values = torch.as_tensor(value)
    if values.shape not in ((), (batch,)):
        raise ValueError(f"{name} must be a scalar or have shape [{batch}], not {list(values.shape)}")
    if values.is_cpu and not is_valid(values).all():
        raise ValueError(f"{name} must be {requirement}, not {values[~is_valid(values)].flatten()[0].item()}")
    if name == "top_k" and values.dtype != dtype:
        values = values.long().clamp(max=vocab)
    return values.to(device, dtype).expand(batch).contiguous()
