"""Converts directions, as tensors, arrays, lists of numbers or base64, to checked float32 tensors by block."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.identity import finite_copy
from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.base.fields import Index, check

MAX_LAYERS, MAX_WIDTH = 1024, 1 << 16
Values = Tensor | np.ndarray | list | tuple


def as_directions(directions: Mapping[Any, Any]) -> dict[int, Tensor]:
    """Returns copies in the blocks' order. As in JSON, a key may be text, and a null is an entry left out."""
    _check_count(len(directions))
    by_layer = {}
    for key, values in directions.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 10
        layer = check("a block's number", int(key) if is_digits else key, Index, lt=MAX_LAYERS)
        if layer in by_layer:
            raise TiltError(f"block {layer} is given twice")
        if values is not None:
            by_layer[layer] = _as_direction(values, f"the direction of block {layer}")
    if len(widths := {len(direction) for direction in by_layer.values()}) > 1:
        raise TiltError(f"a vector's directions must have one width, not [{preview(sorted(widths))}]")
    return dict(sorted(by_layer.items()))


def as_rows(values: Any) -> list[Tensor]:
    """Returns copies of the rows of [layers, width], or the one row of [width]."""
    if isinstance(values, Tensor | np.ndarray):
        if values.ndim not in (1, 2):
            raise TiltError(f"its shape is {list(values.shape)}, and not [width] or [layers, width]")
        has_rows = values.ndim == 2 and len(values) > 0
    else:
        has_rows = isinstance(values, list | tuple) and len(values) > 0 and isinstance(values[0], Values)
    if not has_rows:
        return [_as_direction(values, "the direction")]
    _check_count(len(values))
    return list(as_directions({layer: () if row is None else row for layer, row in enumerate(values)}).values())


def _check_count(count: int) -> None:
    if count > MAX_LAYERS:
        raise TiltError(f"there are {count:,} directions, one for each block, and the limit is {MAX_LAYERS:,}")


def _as_direction(values: Any, name: str) -> Tensor:
    if isinstance(values, str):
        try:
            values = np.frombuffer(base64.b64decode(values, validate=True), "<f4")
        except ValueError:
            raise TiltError(f"{name} is text, but not base64 of little-endian float32 values") from None
    elif isinstance(values, list | tuple):
        if not all(issubclass(x, int | float | np.floating) and x is not bool for x in set(map(type, values))):
            raise TiltError(f"{name} must hold only numbers")
        try:
            values = np.array(values, np.float64)
        except OverflowError:
            raise TiltError(f"{name} holds NaN or infinity") from None
    if not isinstance(values, Tensor | np.ndarray):
        raise TiltError(f"{name} must be a tensor, an array, a list of numbers or base64, not {type(values).__name__}")
    # Leading dimensions of 1, as a mean with `keepdim` leaves, are dropped.
    if set(values.shape[:-1]) - {1} or not (values.ndim and 0 < values.shape[-1] <= MAX_WIDTH):
        raise TiltError(f"{name} has the shape {list(values.shape)}, and not [width], from 1 to {MAX_WIDTH:,}")
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
        values = torch.from_numpy(np.array(values, np.float64))  # in this machine's byte order
    if isinstance(values, np.ndarray) or values.is_complex() or values.is_quantized or values.dtype == torch.bool:
        raise TiltError(f"{name} must hold real numbers, not {values.dtype}")
    if values.layout != torch.strided or values.is_meta:
        raise TiltError(f"{name} must be a dense tensor that has its values")
    return finite_copy(values.flatten(), name)
