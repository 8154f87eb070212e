"""The vectors that rows add to the residual stream: a table shared by content, and each slot's terms in it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.shared_table import SharedTable
from tiltlm_kernels.layers import Shift
from tiltlm_kernels.transfer import upload

MAX_VECTORS = 8  # a request
FIRST_ROWS = 16


@dataclass(frozen=True, eq=False)
class VectorTerm:
    key: bytes  # equal for equal directions and modes
    directions: Mapping[int, Tensor]  # by block
    strength: float
    first: int  # position that it acts on
    ablates: bool


@dataclass(frozen=True)
class Steering:
    """Of one pass."""

    table: Tensor  # [vectors, blocks, H] float32
    terms: Tensor  # these three are as a `Shift` has them
    used: int
    owners: Tensor
    ablates: bool = False  # whether any term may

    def shift(self, block: int, positions: Tensor, wanted: Tensor | slice = slice(None)) -> Shift:
        return Shift(self.table[:, block], self.terms, self.used, self.owners[wanted], positions[wanted])


class SlotVectors:
    def __init__(self, slots: int, blocks: int, width: int, device: torch.device) -> None:
        self._shape, self._device = (FIRST_ROWS, blocks, width), device
        self._on_host = np.zeros((slots, MAX_VECTORS, 4), np.float32)
        self.clear()

    def clear(self) -> None:
        self._on_host[:], self._count, self._ablates = 0, 0, False
        self.table = SharedTable(self._shape, self._device)
        self._terms = torch.zeros(self._on_host.shape, dtype=torch.float32, device=self._device)

    @property
    def kind(self) -> Hashable:
        """All that a graph fixes of it, or None while no row has a vector. It only grows, so there are few kinds."""
        return (len(self.table.values), self._count, self._ablates) if self.table.holders else None

    def steering(self, owners: Tensor | np.ndarray) -> Steering | None:
        """`owners` has each token's slot."""
        if not self.table.holders:
            return None
        owners = upload(owners, self._device) if isinstance(owners, np.ndarray) else owners
        return Steering(self.table.values, self._terms, self._count, owners, self._ablates)

    def join(self, slots: Sequence[int], terms: Sequence[Sequence[VectorTerm]]) -> None:
        """Samples with these terms have taken the slots."""
        if not self._count and not any(terms):
            return
        self._on_host[slots] = 0
        for slot, own in zip(slots, terms, strict=True):
            for place, term in enumerate(own):
                row = self.table.hold(term.key, partial(_write, term))
                self._on_host[slot, place] = row, term.strength, term.first, term.ablates
                self._count, self._ablates = max(self._count, place + 1), self._ablates or term.ablates
        self._send(slots)

    def fork(self, parents: np.ndarray, children: np.ndarray) -> None:
        if self._count and len(children):
            self._on_host[children] = self._on_host[parents]
            self._send(children)

    def release(self, terms: Sequence[VectorTerm]) -> None:
        for term in terms:
            self.table.drop(term.key)

    def _send(self, slots: Sequence[int] | np.ndarray) -> None:
        if len(slots):
            self._terms[upload(slots, self._device)] = upload(self._on_host[slots], self._device)


def _write(term: VectorTerm, entry: Tensor) -> None:
    directions = torch.stack(list(term.directions.values()))
    if term.ablates:  # in float64, where no square is too small or too large
        directions = torch.nn.functional.normalize(directions.double(), dim=1, eps=1e-300).float()
    entry[upload(list(term.directions), entry.device)] = upload(directions, entry.device)
