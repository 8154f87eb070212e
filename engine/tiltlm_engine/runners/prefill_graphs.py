"""Replays a pass with prompt tokens or speculative tokens from a CUDA graph, after padding it to a bucket."""

import bisect
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.kv_cache.cache import KVCache
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.graphs import Graphs
from tiltlm_kernels.backends import next_power_of_2

ON_DEVICE = -1  # in `input_ids`: the slot's last token, which the host may not have yet
MIN_DECODES, MIN_PREFILL_TOKENS = 16, 32
FEW_CHUNKS = 8  # a padding segment costs a hybrid more than a padding tile, so it has graphs for few chunks as well


def buckets(smallest: int, largest: int) -> list[int]:
    """Powers of two, from 64 on multiples of 64, and from 512 on four for each doubling."""
    sizes = [smallest]
    while (size := sizes[-1]) < largest:
        sizes.append(size + min(size, max(64, next_power_of_2(size + 1) // 8)))
    return sizes


class PrefillGraphs:
    """A graph is for a number of decodes and a number of other tokens, since each kind has its own attention launch."""

    def __init__(self, model: CausalLM, cache: KVCache, graphs: Graphs, padding_slot: int, max_tokens: int) -> None:
        self._model, self._cache, self._graphs, self._padding_slot = model, cache, graphs, padding_slot
        self._decode_sizes = buckets(MIN_DECODES, cache.num_rows)
        self._prefill_sizes = buckets(MIN_PREFILL_TOKENS, max_tokens)
        size = self._decode_sizes[-1] + self._prefill_sizes[-1], model.embed_tokens.shape[1]
        self.hidden_states = torch.empty(size, dtype=model.dtype, device=cache.device)  # of the last pass

    def run(self, batch: ForwardBatch, last_token_ids: Tensor) -> int:
        """Writes every token's state to `hidden_states`. Returns how far those after the decodes have moved there."""
        num_decodes, count = batch.num_decodes, len(batch.input_ids)
        decode_size = self._decode_sizes[bisect.bisect(self._decode_sizes, num_decodes)]  # one at least is padding
        prefill_size = self._prefill_sizes[bisect.bisect_left(self._prefill_sizes, count - num_decodes)]
        is_few = self._cache.recurrent and (not batch.segments or len(batch.segments[0]) <= FEW_CHUNKS)
        self._run(batch, last_token_ids, decode_size, prefill_size, bool(is_few))
        return decode_size - num_decodes

    def capture(self, last_token_ids: Tensor, max_batch: int) -> None:
        """Captures every bucket on padding alone. The largest is first, so that the others can reuse its memory."""
        nothing = np.zeros(0, np.int64)
        sizes = buckets(MIN_DECODES, max_batch + 1)[::-1], self._prefill_sizes[::-1]
        for shape in itertools.product(*sizes, {False, bool(self._cache.recurrent)}):
            self._run(ForwardBatch.build(self._cache, None, nothing, nothing, nothing), last_token_ids, *shape)

    def _run(self, batch: ForwardBatch, last_token_ids: Tensor, decodes: int, others: int, few_chunks: bool) -> None:
        def forward(inputs: Any) -> list[Tensor]:
            inputs.input_ids = gather_input_ids(inputs, last_token_ids)
            self.hidden_states[: decodes + others].copy_(self._model.forward(inputs))
            return []

        max_chunks = FEW_CHUNKS if few_chunks else min(others, self._cache.num_rows)
        batch.pad_prefill(decodes, others, max_chunks, self._padding_slot)
        self._graphs.run("a prefill pass", forward, batch, keeps_pool=True)


def gather_input_ids(batch: ForwardBatch, last_token_ids: Tensor) -> Tensor:
    return torch.where(batch.input_ids == ON_DEVICE, last_token_ids.index_select(0, batch.slots), batch.input_ids)
