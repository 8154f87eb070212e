"""The transposed weights that PPLM's backward pass keeps on a CPU, and how they count against `cache_memory`."""

import gc
import sys

import pytest
import torch

import tiny
from faults import check_blocks
from tiltlm import PPLM, Head
from tiltlm.engine import core_of

pytestmark = [tiny.NEEDS_NATIVE, pytest.mark.skipif(sys.platform != "linux", reason="only Linux releases memory")]
WIDTH = 128
HEAD = Head(torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0)), torch.zeros(2), ("no", "yes"))
STEERED = {"controls": [PPLM(head=HEAD, label=1, iterations=1)], "max_tokens": 3, "seed": 0, "logprobs": 3}
each_weight_format = pytest.mark.parametrize("weights", [None, "int4"])


def make_engine(**options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 256, "num_key_value_heads": 4}
    engine = tiny.engine_on("cpu", tiny.model("llama", **sizes), dtype="float32", **options)
    # A head's table of pooled states is made on first use. Making it now keeps it out of the transposes' count.
    assert core_of(engine).runner._pooler._sums_by_block.numel()
    return engine


@pytest.fixture(autouse=True, scope="module")
def allocate_sampler_scratch():
    """Allocates the sampler's scratch memory, which is made once a process, so that no test counts it."""
    make_engine().generate([5], **STEERED)


def tensor_bytes():
    """Returns the bytes of all CPU tensors but the block tables, of which only the written entries take memory."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu and x.dtype != torch.int64]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors if not x.is_mkldnn}
    return sum(storages.values()) + sum(x.nbytes for x in tensors if x.is_mkldnn)


def resident_cache_bytes(engine):
    """Returns the KV cache's nonzero bytes. Memory that was released to the system reads as zeros."""
    cache = core_of(engine).runner.kv_cache
    return cache.memory.itemsize * int(cache.memory.count_nonzero())


@each_weight_format
def test_the_transposes_and_a_full_prefix_cache_stay_within_cache_memory(weights, caplog):
    budget = 4 << 20
    engine = make_engine(cache_memory=budget, weights=weights)
    engine.generate([tiny.random_prompt(512, seed) for seed in range(10)], max_tokens=1)
    assert resident_cache_bytes(engine) > 0.95 * budget
    before = tensor_bytes()
    engine.generate([5, 6, 7], **STEERED)
    copies = tensor_bytes() - before
    assert copies > 300_000 and not caplog.text
    for seed in (8, 9):
        # The 2% above the budget allows for the edges of released memory ranges.
        assert 0.8 * budget < copies + resident_cache_bytes(engine) < 1.02 * budget
        engine.generate(tiny.random_prompt(512, seed), max_tokens=1)
    check_blocks(engine)


@each_weight_format
def test_with_no_room_for_the_transposes_pplm_gives_the_same_result(weights, caplog):
    budget = 256 << 10
    engine, expected = make_engine(cache_memory=budget, weights=weights), make_engine(weights=weights)
    before = tensor_bytes()
    [completion] = engine.generate([5, 6, 7], **STEERED)
    assert tensor_bytes() - before + resident_cache_bytes(engine) <= budget
    assert completion.logprobs == expected.generate([5, 6, 7], **STEERED)[0].logprobs
    assert caplog.text.count("more cache_memory") == 1


def test_running_sequences_evict_the_transposes():
    engine = make_engine(cache_memory=2 << 20)
    engine.generate([5, 6, 7], **STEERED)
    transposes = core_of(engine).runner.model.lm_head.projection.transpose_cache
    assert transposes.nbytes > 1 << 20
    [completion] = engine.generate(tiny.random_prompt(1000), max_tokens=2, ignore_eos=True)
    assert len(completion.token_ids) == 2 and transposes.nbytes + resident_cache_bytes(engine) <= 2 << 20
