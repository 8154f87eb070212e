"""Probes that read through a classifier head. They need the final hidden states, so they run after the pass."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.models.steering import MAX_VECTORS, ProbeTerm
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_kernels.transfer import upload


class HeadProbes:
    """A head reads the mean final hidden state of the output so far; with `pool="prompt"`, of the prompt too."""

    def __init__(self, batch: InputBatch, readings: Tensor, hidden_size: int) -> None:
        self._batch, self._readings, self._hidden_size = batch, readings, hidden_size
        self._heads: tuple[list[ProbeTerm], HeadBatch] | None = None  # those of the last step

    @cached_property
    def _sums(self) -> Tensor:  # [slots, terms, H]
        return self._readings.new_zeros(self._batch.size, MAX_VECTORS, self._hidden_size)

    def add(self, slots: list[int]) -> None:
        if probed := [slot for slot in slots if self._batch.has_head_probes[slot]]:
            self._sums.index_fill_(0, upload(probed, self._sums.device), 0)

    def fork(self, parents: list[int], children: list[int]) -> None:
        if self._batch.has_head_probes[parents].any():
            sources, targets = upload([parents, children], self._sums.device)
            self._sums[targets] = self._sums[sources]

    def add_prompt(self, slot: int, end: int, hidden_states: Tensor) -> None:
        """Takes a prefill chunk that ends at `end`, before the token from which the first new one is drawn."""
        for i, probe in self._probes(slot):
            if probe.pool == "prompt" and (count := min(end, probe.prompt_len) - (end - len(hidden_states))) > 0:
                self._sums[slot, i] += hidden_states[:count].sum(0, dtype=torch.float32)
                reading = self._read([probe], self._sums[slot, i][None] / min(end, probe.prompt_len))
                self._readings[slot, i] = reading.expand(2)

    def read(self, slots: np.ndarray, hidden_states: Tensor) -> None:
        """Takes the last token's state of each sequence that is about to be sampled, and writes its readings."""
        batch, probes, entries = self._batch, [], []
        for row in np.flatnonzero(batch.has_head_probes[slots]).tolist():
            for i, probe in self._probes(slot := int(slots[row])):
                # The states in the head's mean, and the new reading's weight in the value that is compared.
                count = (length := int(batch.num_tokens[slot])) - probe.first
                weight = {"token": 1, "mean": 1 / count, "prompt": length == probe.prompt_len}[probe.pool]
                entries.append(
                    (
                        row,
                        slot,
                        i,
                        count + (min(probe.first, probe.prompt_len) if probe.pool == "prompt" else 0),
                        weight,
                    )
                )
                probes.append(probe)
        columns = upload(entries, hidden_states.device, torch.float32).T
        (rows, probed, terms), (counts, weights) = columns[:3].long(), columns[3:]
        self._sums[probed, terms] = sums = self._sums[probed, terms] + hidden_states[rows]
        readings, previous = self._read(probes, sums / counts[:, None]), self._readings[probed, terms, 1]
        self._readings[probed, terms] = torch.stack([readings, previous.nan_to_num().lerp(readings, weights)], 1)

    def _probes(self, slot: int) -> list[tuple[int, ProbeTerm]]:
        terms = self._batch.sequences[slot].phase.vectors
        return [(i, term.probe) for i, term in enumerate(terms) if term.probe and term.probe.head_target]

    def _read(self, probes: list[ProbeTerm], means: Tensor) -> Tensor:
        if not self._heads or self._heads[0] != probes:
            self._heads = probes, HeadBatch([probe.head_target for probe in probes], means.device)
        rows = torch.arange(len(means), device=means.device)
        return self._heads[1].label_logprobs(means, rows, means.new_ones(len(means))).exp()
