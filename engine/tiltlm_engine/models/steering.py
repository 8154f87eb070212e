"""Activation steering: a device table of distinct vectors, and each slot's terms (row, strength, start, ablates)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.shared_table import SharedTable
from tiltlm_kernels.layers import SteeringArgs
from tiltlm_kernels.transfer import upload

MAX_VECTORS = 8  # for each request
INITIAL_ROWS = 16


@dataclass(frozen=True, eq=False)
class VectorTerm:
    key: bytes  # equal for equal directions and modes
    directions: Mapping[int, Tensor]  # by layer
    strength: float
    start: int  # the first position that it steers
    ablates: bool


@dataclass(frozen=True, eq=False)
class Steering:
    """The tensors that the fused residual kernel reads. Its identity is part of a CUDA graph's key."""

    table: Tensor  # [vectors, layers, H] float32
    terms: Tensor  # [slots, MAX_VECTORS, 4], as in `SteeringArgs`
    num_terms: int
    ablates: bool = False  # whether any term may

    def for_layer(self, layer: int, slots: Tensor, positions: Tensor) -> SteeringArgs:
        """The arguments with which the residual kernel steers these tokens at one layer's output."""
        return SteeringArgs(self.table[:, layer], self.terms, self.num_terms, slots, positions)


class SteeringTable:
    def __init__(self, num_slots: int, num_layers: int, hidden_size: int, device: torch.device) -> None:
        self.vectors, self._device = SharedTable((INITIAL_ROWS, num_layers, hidden_size), device), device
        self._host_terms = np.zeros((num_slots, MAX_VECTORS, 4), np.float32)  # each batch slot's terms
        terms = torch.zeros(self._host_terms.shape, dtype=torch.float32, device=device)
        self._steering = Steering(self.vectors.values, terms, 0)
        self.active: Steering | None = None  # None while no sequence has a vector

    def add(self, slots: list[int], terms: Sequence[Sequence[VectorTerm]]) -> None:
        """Uploads the vectors of the sequences that have taken these slots."""
        if not self._steering.num_terms and not any(terms):
            return
        self._host_terms[slots] = 0
        for slot, slot_terms in zip(slots, terms, strict=True):
            for i, term in enumerate(slot_terms):
                row = self.vectors.add(slot, term.key, partial(_write_directions, term))
                self._host_terms[slot, i] = row, term.strength, term.start, term.ablates
        # The sizes only grow, so that graphs are seldom captured again.
        old, ablates = self._steering, bool(self._host_terms[slots, :, 3].any())
        sizes = max(old.num_terms, *map(len, terms)), old.ablates or ablates
        if old.table is not self.vectors.values or sizes != (old.num_terms, old.ablates):
            self._steering = Steering(self.vectors.values, old.terms, *sizes)
        self._upload(slots)

    def fork(self, parents: list[int], children: list[int]) -> None:
        if self._steering.num_terms:  # some sequence has been steered, so each child copies its parent's vectors
            self.vectors.fork(parents, children)
            self._host_terms[children] = self._host_terms[parents]
            self._upload(children)

    def remove(self, slots: list[int]) -> None:
        self.vectors.remove(slots)
        self.active = self._steering if self.vectors.ref_counts else None  # None lets passes skip steering

    def _upload(self, slots: list[int]) -> None:
        self._steering.terms[upload(slots, self._device)] = upload(self._host_terms[slots], self._device)
        self.active = self._steering if self.vectors.ref_counts else None  # None lets passes skip steering


def _write_directions(term: VectorTerm, row: Tensor) -> None:
    """Writes a vector's direction for each layer into its [layers, H] table row; as unit vectors for ablation."""
    directions = torch.stack(list(term.directions.values()))
    if term.ablates:  # normalised in float64, where no square overflows or underflows
        directions = torch.nn.functional.normalize(directions.double(), dim=1, eps=1e-300).float()
    row[upload(list(term.directions), row.device)] = upload(directions, row.device)
