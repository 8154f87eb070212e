"""Sizes a GPU's KV cache from the measured peak memory of the largest step."""

import numpy as np
import torch

from tiltlm_engine.kv_cache.cache import KVCache
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.forward_batch import ForwardBatch

HEADROOM = 0.1  # of the free memory: for controls' passes, classifiers, CUDA's own code, and fragmentation
MIN_CACHE_SHARE = 0.25  # of the free memory. If a step then runs out, the engine goes on with smaller ones
PEAKS = 3  # a pass that runs eagerly, the pool of the prefill graphs, and those of the other graphs
# Float32 arrays of [slots, vocabulary]: the tables of biases, counts and DRY's breakers; and the logits and the
# sampling kernel's lists, outside graphs and in the pools of two kinds of graph.
VOCABULARY_ARRAYS = 12


def measure_cache_budget(model: CausalLM, cache: KVCache, num_slots: int, prefill_tokens: int) -> int:
    """The bytes that the KV cache may take. `cache` is a stand-in with full-sized tables, and only the null block."""
    device = cache.device
    torch.cuda.reset_peak_memory_stats(device)
    allocated = torch.cuda.memory_allocated(device)
    try:
        _run_largest_step(model, cache, num_slots, prefill_tokens)
        peak = torch.cuda.max_memory_allocated(device) - allocated
    except torch.OutOfMemoryError:
        peak = None
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    tables = VOCABULARY_ARRAYS * num_slots * model.lm_head.vocab_size * torch.float32.itemsize
    left = 0 if peak is None else free * (1 - HEADROOM) - PEAKS * peak - tables
    return int(max(left, free * MIN_CACHE_SHARE))


def _run_largest_step(model: CausalLM, cache: KVCache, num_slots: int, prefill_tokens: int) -> None:
    """Runs a decode for every slot beside a whole budget of prompt tokens. All of them use the null block."""
    chunk = min(prefill_tokens, cache.max_tokens)
    query_lens = np.array([1] * num_slots + [chunk] * -(-prefill_tokens // chunk))
    zeros, input_ids = np.zeros_like(query_lens), np.zeros(query_lens.sum(), np.int64)
    batch = ForwardBatch.build(cache, None, input_ids, zeros, zeros, query_lens)
    model.lm_head(model.forward(batch.to(cache.device))[:num_slots])
