"""Sums each sequence's final hidden states, whose mean a classifier head reads."""

from functools import cached_property

import torch
from torch import Tensor

from tiltlm_engine.controls.executor import ControlBatch
from tiltlm_engine.kv_cache.cache import BLOCK_SIZE, KVCache
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_kernels.transfer import upload


class HiddenStatePooler:
    def __init__(self, batch: InputBatch, cache: KVCache, hidden_size: int) -> None:
        """Keeps each slot's sum of final hidden states from its `pooling_start` on, for a classifier head's mean."""
        self._batch, self._cache, self._device = batch, cache, cache.device
        self.state_sums = torch.zeros(batch.size, hidden_size, dtype=torch.float32, device=cache.device)
        self._sums_before_last_token = torch.zeros_like(self.state_sums)  # a fork of the prompt starts from this

    @cached_property
    def _sums_by_block(self) -> Tensor:  # made on first use, since it takes several percent of the cache's size
        """The sum of hidden states up to each KV block's end, so that mean pooling can skip a cached prefix."""
        return self.state_sums.new_empty(self._cache.num_blocks + 1, self.state_sums.shape[1])

    def add(self, slot: int) -> None:
        """Starts a slot's sum of hidden states for mean pooling: at zero, or at its fork parent's sum of the prompt."""
        if (parent := self._batch.parent[slot]) >= 0 and self._batch.pooling_start[slot] == 0:
            self.state_sums[slot] = self._sums_before_last_token[parent]  # the fork runs the last prompt token itself
        else:
            self.state_sums[slot].zero_()

    def add_prefill(self, slot: int, end: int, hidden_states: Tensor) -> None:
        """Adds the hidden states of a chunk that ends at `end` to the slot's sum, for a classifier's mean pooling."""
        start, table = end - len(hidden_states), self._cache.host_tables[0, 0, slot]
        sums, from_zero = hidden_states.cumsum(0, dtype=torch.float32), self._batch.pooling_start[slot] == 0
        resumes_block = from_zero and start and not start % BLOCK_SIZE
        sums += self._sums_by_block[table[start // BLOCK_SIZE - 1]] if resumes_block else self.state_sums[slot]
        self.state_sums[slot], self._sums_before_last_token[slot] = sums[-1], sums[-1] - hidden_states[-1]
        if from_zero:  # the sum at each full block's end is kept, so that a prefix cache hit can resume from it
            completed = upload(table[start // BLOCK_SIZE : end // BLOCK_SIZE].copy(), self._device)
            self._sums_by_block[completed] = sums[BLOCK_SIZE - 1 - start % BLOCK_SIZE :: BLOCK_SIZE]

    def add_decodes(self, control: ControlBatch) -> None:
        """Adds each decoding sequence's newest hidden state to its running sum, for a classifier's mean pooling."""
        pooled = (control.seq_lens > control.pooling_starts) & (self._batch.is_prefilling[control.slots] == 0)
        if pooled.any():
            new_states = control.hidden_states.where(upload(pooled[:, None], self._device), 0)
            self.state_sums[control.slot_indices] += new_states
