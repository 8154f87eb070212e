"""Steps with prompt tokens as CUDA graphs: their launches, their captures and their results; and the cache's size."""

import random
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tiny
from graph_helpers import graph_devices, graphs_of
from tiltlm import LogitBias, Request, Steer, Valence
from tiltlm.bench.random_models import random_vector
from tiltlm.warmup import warm_up
from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.runners import memory_profile
from tiltlm_engine.runners.prefill_graphs import buckets

pytest.importorskip("triton")
from meta_gpu import MetaGpu, lexicon, step, submit

GIB = 1 << 30


def run_arrivals(gpu, core, kinds, count):
    """Submits requests of mixed lengths, a few steps apart. Returns each prompt step's launches outside graphs."""
    rng, launches, events = random.Random(0), [], core.runner.graphs.events
    for number in range(count):
        for _ in range(rng.choice([1, 1, 3])):
            prompt = rng.choices(range(1, 999), k=rng.choice([1, 2, 17, 30, 31, 100, 120, 700]))
            submit(
                core, [Request(prompt, max_tokens=rng.randrange(4, 40), ignore_eos=True, **rng.choice(kinds)(number))]
            )
        for _ in range(rng.randrange(1, 3)):
            before = core.stats().prompt_tokens, len(events)
            gpu.reset_counts()
            step(core)
            if core.stats().prompt_tokens > before[0] and len(events) == before[1]:  # a capture first runs eagerly
                launches.append(gpu.eager.total() + gpu.replays)
    return launches


@pytest.mark.parametrize(
    ("name", "layers", "limit"), [("llama-8b", 1, 7), ("qwen3-30b-a3b", 1, 7), ("qwen3.5-0.8b", 4, 10)]
)
def test_a_step_with_prompt_tokens_makes_few_launches_and_no_shape_is_captured_twice(name, layers, limit):
    with (gpu := MetaGpu()).make_core(name, num_hidden_layers=layers, vocab_size=1024) as core:
        model, valence = core.assets.identity, Valence("positive", lexicon=lexicon())
        kinds = [
            lambda number: {},
            lambda number: {"controls": [valence, LogitBias({number: 1}, once=True)], "repetition_penalty": 1.1},
            lambda number: {"controls": [Steer(random_vector(model.layers, model.width, number % 9))]},
        ]
        launches = run_arrivals(gpu, core, kinds, 40)
    print(name, Counter(launches))
    assert len(launches) > 15 and sorted(launches)[len(launches) // 2] <= limit and max(launches) <= 10
    prefills = Counter(event for event in core.runner.graphs.events if event.name == "a prefill pass")
    assert len(prefills) > 3 and set(prefills.values()) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "tiny-hybrid"])
def test_after_the_warm_up_no_step_is_captured_even_with_speculation(name):
    with (gpu := MetaGpu()).make_core(name, max_batch=8, speculate=True, max_position_embeddings=2048) as core:
        warm_up(core)
        core.runner.graphs.events.clear()
        kinds = [lambda number: {}, lambda number: {"controls": [LogitBias({number: 1})]}]
        assert max(run_arrivals(gpu, core, kinds, 60)) <= 10 and not core.runner.graphs.events


def test_on_a_gpu_a_sequence_that_repeats_itself_speculates_from_the_prompts_graphs():
    with (gpu := MetaGpu()).make_core("llama-8b", speculate=True, num_hidden_layers=12, vocab_size=1024) as core:
        submit(core, [Request([5, 6], max_tokens=60, ignore_eos=True)])  # the meta device draws 1 for ever
        while core.has_work:
            step(core)
    assert core.stats().accepted_tokens > 40 and gpu.replays < 15
    assert [x.name for x in core.runner.graphs.events] == ["a prefill pass", "sampling after a prefill", "a whole step"]


@graph_devices
@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("qwen3.5 moe", "gemma 4 small"))]
)
def test_replayed_prefills_beside_decodes_match_the_cpu(device, family, caplog):
    name, settings = tiny.RECENT_FAMILIES.get(family, (family, {"num_hidden_layers": 1, "num_key_value_heads": 1}))
    model, shared = tiny.model(name, **settings), tiny.random_prompt(16)
    steered = {"controls": [Steer(tiny.vector(layers=[0])), LogitBias({9: 4}, once=True)], "presence_penalty": 1.0}
    requests = [
        Request(shared + [5], max_tokens=4, seed=0, **steered),
        Request(tiny.random_prompt(5), max_tokens=2, seed=1, prompt_logprobs=0),
        Request(shared + [6, 7], max_tokens=2, seed=2, **steered),
    ]
    engine = tiny.engine_on(device, model, max_batch=2)
    for actual, expected in zip(engine.generate(requests), tiny.engine_for(model).generate(requests), strict=True):
        assert actual.token_ids == expected.token_ids
        assert actual.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-3)
    assert Counter(x.name for x in graphs_of(engine).events)["a prefill pass"] == 1 and not caplog.text


def test_buckets_are_few_and_pad_little():
    sizes = buckets(32, 4096)
    assert len(sizes) == 21 and sizes[-1] == 4096
    assert all(0 < larger - size <= max(64, size / 4) for size, larger in zip(sizes, sizes[1:], strict=False))


def test_staged_writes_equal_immediate_ones_after_a_flush():
    rng, writes = random.Random(0), StagedWrites(is_deferred=True)
    for _ in range(20):
        tensors = [torch.zeros(9, 3, dtype=dtype) for dtype in (torch.bool, torch.int32, torch.float32, torch.float64)]
        expected = [x.clone() for x in tensors]
        for tensor, reference in zip(tensors, expected, strict=True):
            rows = rng.sample(range(9), rng.randrange(1, 9))
            values = [rng.choices(range(1, 99), k=3) for _ in rows]
            writes.write_rows(tensor, rows, values)
            reference[rows] = torch.tensor(values).to(tensor.dtype)
        assert not any(x.any() for x in tensors)
        writes.flush()
        assert all(map(torch.equal, tensors, expected))


class CardWithMemory(MetaGpu):
    """Counts the bytes of live tensors, and answers torch's questions about a card of this size."""

    def __init__(self, total):
        super().__init__()
        self.total, self.live, self.peak = total, {}, 0

    def on_operation(self, func, args, kwargs):
        out = super().on_operation(func, args, kwargs)
        for storage in (x.untyped_storage() for x in tree_leaves(out) if isinstance(x, torch.Tensor) and x.is_meta):
            if (key := storage._cdata) not in self.live:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key, None)
        self.peak = max(self.peak, self.allocated)
        if self.allocated > self.total:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return out

    @property
    def allocated(self):
        return sum(self.live.values())

    def as_cuda(self):
        return mock.patch.multiple(
            torch.cuda,
            mem_get_info=lambda device: (self.total - self.allocated, self.total),
            memory_allocated=lambda device: self.allocated,
            max_memory_allocated=lambda device: self.peak,
            reset_peak_memory_stats=lambda device: setattr(self, "peak", self.allocated),
            empty_cache=lambda: None,
        )


def cache_bytes(card, **sizes):
    """The cache of two layers of Llama-8B, after the largest step has run beside it."""
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 32_768}
    with card.as_cuda(), card.make_core("llama-8b", max_batch=256, cache_memory=None, **sizes) as core:
        submit(
            core, [Request([5 + row] * 16, max_tokens=3, ignore_eos=True, frequency_penalty=1.0) for row in range(256)]
        )
        step(core), step(core)
        assert core.stats().running == 256  # running out of memory would have halved the batch
        return core.stats().cache_bytes_total


def test_the_cache_takes_what_the_measured_peak_leaves():
    large, small = (cache_bytes(CardWithMemory(size * GIB)) for size in (80, 12))
    wide = cache_bytes(CardWithMemory(80 * GIB), intermediate_size=4 * 14_336)
    assert 64 * GIB < large < 72 * GIB and 4 * GIB < small < 8 * GIB
    extra_weights, extra_activations = 2 * 3 * 3 * 14_336 * 4096 * 2, 4096 * 3 * 3 * 14_336 * 2
    assert large - wide > 0.9 * extra_weights + 2 * extra_activations


def test_a_card_too_small_for_the_largest_step_still_gets_a_cache(monkeypatch):
    monkeypatch.setattr(memory_profile, "_run_largest_step", lambda *args: torch.empty(1 << 40, device="meta"))
    card = CardWithMemory(12 * GIB)
    with card.as_cuda(), card.make_core("llama-8b", cache_memory=None, num_hidden_layers=2) as core:
        assert 2 * GIB < core.stats().cache_bytes_total < 3 * GIB
