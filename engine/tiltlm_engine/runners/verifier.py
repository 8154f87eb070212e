"""Speculative decoding's pass, which gives the logits after each sequence's last token and each speculative one."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.kv_cache.cache import KVCache
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.graphs import Graphs
from tiltlm_engine.models.layers.lm_head import Logits
from tiltlm_engine.models.steering import Steering
from tiltlm_engine.runners.prefill_graphs import ON_DEVICE, PrefillGraphs, gather_input_ids
from tiltlm_engine.runners.step_costs import CPU
from tiltlm_engine.scheduler.scheduler import Schedule
from tiltlm_kernels.transfer import upload


class Verifier:
    _logits: Logits  # of the last pass
    _offsets: dict[int, int]  # by slot: a token's row in those, less its position

    def __init__(
        self, model: CausalLM, cache: KVCache, prefill_graphs: PrefillGraphs | None, tapes: Graphs | None
    ) -> None:
        """The pass is replayed as a prefill on a GPU, or from `tapes` on a CPU. With neither, it runs eagerly."""
        self._model, self._cache, self._prefill_graphs, self._tapes = model, cache, prefill_graphs, tapes

    def run(self, schedule: Schedule, steering: Steering | None, last_token_ids: Tensor) -> Tensor:
        """Runs the pass and keeps its logits. Returns the hidden states of all its tokens."""
        slots, starts, device = schedule.slots, schedule.starts, self._cache.device
        queries = [[ON_DEVICE, *schedule.spec_token_ids.get(slot, ())] for slot in slots.tolist()]
        query_lens, input_ids = np.array([*map(len, queries)]), np.concatenate(queries)
        first_rows = query_lens.cumsum() - query_lens
        batch = ForwardBatch.build(self._cache, steering, input_ids, slots, starts, query_lens)
        if self._prefill_graphs:
            rows, num_decodes = np.arange(len(input_ids)), batch.num_decodes
            rows[num_decodes:] += self._prefill_graphs.run(batch, last_token_ids)
            hidden_states = self._prefill_graphs.hidden_states[upload(rows, device)]
        elif self._tapes:  # with every row as a tile, there is one tape for each number of tokens
            tiles, input_ids[first_rows] = np.zeros((CPU.max_rows, 2), np.int64), last_token_ids.numpy()[slots]
            tiles[: len(slots), 0], tiles[: len(slots), 1] = first_rows, query_lens
            batch.num_decodes, batch.query_tiles = 0, [tiles] * len(batch.query_tiles)
            inputs = [batch, torch.get_num_threads()]
            [hidden_states] = self._tapes.run("a verification pass", lambda x: [self._model.forward(x[0])], inputs)
        else:
            batch.input_ids = gather_input_ids(batch.to(device), last_token_ids)
            hidden_states = self._model.forward(batch)
        self._logits = self._model.lm_head(hidden_states)
        self._offsets = dict(zip(slots.tolist(), (first_rows - starts).tolist(), strict=True))
        return hidden_states

    def rows(self, schedule: Schedule) -> slice | Tensor:
        """Where the last pass has the token that each of these slots runs."""
        pairs = zip(schedule.slots.tolist(), schedule.starts.tolist(), strict=True)
        rows = [self._offsets[slot] + position for slot, position in pairs]
        return upload(rows, self._cache.device) if rows[1:] else slice(rows[0], rows[0] + 1)

    def logits(self, schedule: Schedule) -> Logits:
        return self._logits.select(self.rows(schedule))
