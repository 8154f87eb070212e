"""Activation steering and probes: a device table of distinct vectors, and each slot's terms, which name its rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.shared_table import SharedTable
from tiltlm_engine.base.staged_writes import IMMEDIATE, StagedWrites
from tiltlm_kernels.layers import NO_LAYER, Conditions, SteeringArgs
from tiltlm_kernels.transfer import upload

MAX_VECTORS = 8  # and probes, for each request
INITIAL_ROWS = 16
NO_CONDITION = math.inf, 0, -1, 0, 0, 0, 0, 0


@dataclass(frozen=True, eq=False)
class ProbeTerm:
    key: bytes  # equal for equal directions and layers
    layer: int  # a head's is past the last
    direction: Tensor | None
    head_target: Any  # in place of a direction, a `HeadTarget`
    pool: Literal["token", "mean", "prompt"]
    above: float
    below: float
    stops: bool
    prompt_len: int
    first: int  # the position from which the first token that it judges is drawn

    def is_met(self, value: float) -> bool:
        return self.above < value < self.below

    @property
    def pooled(self) -> tuple[float, float]:
        """The start and end of the positions that the kernel averages."""
        spans = {"token": (0, 0), "mean": (self.first, math.inf), "prompt": (0, self.prompt_len)}
        return (0, 0) if self.head_target else spans[self.pool]


@dataclass(frozen=True, eq=False)
class VectorTerm:
    """A vector, which acts where its probe's condition holds if it has one. With no directions, it is only a probe."""

    key: bytes  # equal for equal directions and modes
    directions: Mapping[int, Tensor]  # by layer
    strength: float
    start: int  # the first position that it steers
    ablates: bool
    end: float = math.inf
    probe: ProbeTerm | None = None

    @property
    def first_read(self) -> float:
        """The first position that its probe needs. Layers below a probe's see the reading of the position before."""
        if not (probe := self.probe):
            return math.inf
        needs_previous = (
            probe.pool == "token" and not probe.head_target and min(self.directions, default=math.inf) < probe.layer
        )
        return 0 if probe.pool == "prompt" else max(probe.first - needs_previous, 0)


@dataclass(frozen=True, eq=False)
class Steering:
    """The tensors that the fused residual kernel reads. Its identity is part of a CUDA graph's key."""

    table: Tensor  # [vectors, layers, H] float32
    terms: Tensor  # [slots, MAX_VECTORS, 4], as in `SteeringArgs`
    num_terms: int
    ablates: bool = False  # whether any term may
    conditions: Conditions | None = None  # if any term may have one

    def for_layer(self, layer: int, slots: Tensor, positions: Tensor, reads: bool = False) -> SteeringArgs:
        """The arguments with which the residual kernel steers these tokens at a layer's output, and `reads` them."""
        conditions = self.conditions and self.conditions._replace(layer=layer if reads else NO_LAYER)
        return SteeringArgs(self.table[:, layer], self.terms, self.num_terms, slots, positions, conditions)


class SteeringTable:
    def __init__(
        self, num_slots: int, num_layers: int, hidden_size: int, device: torch.device, writes: StagedWrites = IMMEDIATE
    ) -> None:
        self.vectors = SharedTable((INITIAL_ROWS, num_layers, hidden_size), device, writes)
        self._device, self._writes = device, writes
        self._host_terms = np.zeros((num_slots, MAX_VECTORS, 4 + len(NO_CONDITION)), np.float32)  # with conditions
        self._host_terms[:, :, 4:] = NO_CONDITION
        zeros = partial(torch.zeros, num_slots, MAX_VECTORS, dtype=torch.float32, device=device)
        settings = upload(self._host_terms[:, :, 4:].copy(), device)
        self.conditions = Conditions(settings, zeros(2, dtype=torch.int64), zeros(2), NO_LAYER)
        self._steering, self._slots = Steering(self.vectors.values, zeros(4), 0), set[int]()  # those that have terms
        self.active: Steering | None = None  # None while no sequence has a term, which lets passes skip steering

    def add(self, slots: list[int], terms: Sequence[Sequence[VectorTerm]]) -> None:
        """Uploads the vectors and probes of the sequences that have taken these slots."""
        if not self._steering.num_terms and not any(terms):
            return
        self._host_terms[slots] = 0, 0, 0, 0, *NO_CONDITION
        for slot, slot_terms in zip(slots, terms, strict=True):
            for i, term in enumerate(slot_terms):
                self._host_terms[slot, i] = self._row(slot, term)
                self._slots.add(slot)
        # The sizes only grow, so that graphs are seldom captured again.
        old, ablates = self._steering, bool(self._host_terms[slots, :, 3].any())
        has_condition = any(term.probe or term.end < math.inf for slot_terms in terms for term in slot_terms)
        sizes = max(old.num_terms, *map(len, terms)), old.ablates or ablates, bool(old.conditions or has_condition)
        if old.table is not self.vectors.values or sizes != (old.num_terms, old.ablates, bool(old.conditions)):
            self._steering = Steering(self.vectors.values, old.terms, *sizes[:2], self.conditions if sizes[2] else None)
        self._upload(slots)
        if self._steering.conditions:
            self._writes.write_rows(self.conditions.sums, slots, 0)
            self._writes.write_rows(self.conditions.readings, slots, math.nan)

    def fork(self, parents: list[int], children: list[int]) -> None:
        if self._steering.num_terms:  # some sequence has been steered, so each child copies its parent's vectors
            self.vectors.fork(parents, children)
            self._slots.update(child for parent, child in zip(parents, children, strict=True) if parent in self._slots)
            self._host_terms[children] = self._host_terms[parents]
            self._upload(children)
            self._writes.flush()  # a child may be freed, and its slot written again, before the next pass
            self.copy_probes(parents, children)

    def copy_probes(self, sources: list[int], targets: list[int]) -> None:
        """Gives each target slot the probes' state of its source."""
        if self._steering.conditions:
            source_indices, target_indices = upload([sources, targets], self._device)
            for state in (self.conditions.sums, self.conditions.readings):
                state[target_indices] = state[source_indices]

    def remove(self, slots: list[int]) -> None:
        self.vectors.remove(slots)
        self._slots.difference_update(slots)
        self.active = self._steering if self._slots else None

    def _row(self, slot: int, term: VectorTerm) -> tuple[float, ...]:
        """Puts a term's directions in the table, and returns its numbers in `SteeringArgs` and in `Conditions`."""
        row = self.vectors.add(slot, term.key, partial(_write, term.directions, term.ablates)) if term.directions else 0
        settings = row, term.strength, term.start, term.ablates, term.end
        if not (probe := term.probe):
            return *settings, *NO_CONDITION[1:]
        probe_row = 0
        if probe.direction is not None:
            probe_row = self.vectors.add(slot, probe.key, partial(_write, {probe.layer: probe.direction}, True))
        read_from = probe.first if probe.pool == "prompt" else term.first_read
        return *settings, probe_row, probe.layer, read_from, *probe.pooled, probe.above, probe.below

    def _upload(self, slots: list[int]) -> None:
        self._writes.write_rows(self._steering.terms, slots, self._host_terms[slots, :, :4])
        if self._steering.conditions:
            self._writes.write_rows(self.conditions.settings, slots, self._host_terms[slots, :, 4:])
        self.active = self._steering if self._slots else None


def _write(by_layer: Mapping[int, Tensor], as_unit_vectors: bool, row: Tensor) -> None:
    """Writes a vector's direction for each layer into its [layers, H] table row."""
    directions = torch.stack(list(by_layer.values()))
    if as_unit_vectors:  # normalised in float64, where no square overflows or underflows
        directions = torch.nn.functional.normalize(directions.double(), dim=1, eps=1e-300).float()
    row[upload(list(by_layer), row.device)] = upload(directions, row.device)
