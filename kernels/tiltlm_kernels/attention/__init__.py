"""Attention over a paged cache that is read where it lies.

The C and torch forms take one new token a row. `in_triton` takes any number.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiltlm_kernels.backends import power_of_two

PAGE = 16  # tokens
SMALLEST_DOT = 16


class Scoring(NamedTuple):
    """How a layer's queries score its keys."""

    scale: float
    window: int | None = None
    cap: float = 0.0  # soft: a scaled score s becomes `cap * tanh(s / cap)`. 0 is none


class Tokens(NamedTuple):
    """A pass's tokens as `in_triton` takes them, laid end to end. All tensors are int64.

    A token sees its row's pages up to its own position, where it must be stored already. One at -1 sees nothing.
    Tried tokens are not stored: each sees itself, and the pages before the first of its `tried`, and those between.
    """

    table: Tensor  # [rows, width]: each row's pages
    rows: Tensor  # [T]
    positions: Tensor  # [T]
    singles: int  # so many come first that are each taken alone
    tiles: Tensor | None = None  # for the others, from `tiles_of`
    tried: int | None = None  # with tiles, only 1


def tiles_of(counts: np.ndarray, first: int, group: int, dtype: torch.dtype) -> np.ndarray:
    """[tiles, 2]: the first token and the count of each, for rows of so many tokens that follow token `first`."""
    size = queries_a_program(group, dtype, tiled=True) // group
    tiles = -(-counts // size)
    owners, ends = np.arange(len(counts)).repeat(tiles), first + counts.cumsum()
    firsts = (ends - counts)[owners] + size * (np.arange(len(owners)) - (tiles.cumsum() - tiles)[owners])
    return np.stack([firsts, np.minimum(ends[owners] - firsts, size)], 1)[::-1].copy()  # a row's longest work first


def queries_a_program(group: int, dtype: torch.dtype, tiled: bool) -> int:
    """Float32 takes twice the registers."""
    return max(power_of_two(group), (32 if dtype == torch.float32 else 64) if tiled else SMALLEST_DOT)
