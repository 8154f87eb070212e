"""Tapes, which replay a CPU's decode passes as CUDA graphs do a GPU's."""

import copy
import functools
import random
import sys

import pytest
import torch

import tiny
from tiltlm import Guidance, LogitBias, Request, Steer, Valence
from tiltlm.engine import core_of
from tiltlm_kernels.tape import MemoryPool, Tape

pytestmark = tiny.NEEDS_NATIVE
WIDE = {"hidden_size": 320, "intermediate_size": 252}  # 252 fills no strip, so some matmuls run in torch


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"weights": "int4"}], ids=str)
@pytest.mark.parametrize(("family", "sizes"), [("gpt2", {}), ("qwen3", {"head_dim": 16}), ("llama", WIDE)])
def test_tapes_match_eager_passes_exactly(family, sizes, options):
    engine = tiny.engine_on("cpu", tiny.model(family, **sizes), prefix_cache=False, **options)
    graphs, fields = core_of(engine).runner.graphs, {"ignore_eos": True, "seed": 0, "logprobs": 3}
    requests = [Request(tiny.random_prompt(3 + 9 * row), max_tokens=9 + 6 * row, **fields) for row in range(3)]
    with graphs.paused():
        eager = engine.generate(requests)
    assert engine.generate(requests) == eager
    assert [event.failure for event in graphs.events] == [None] * 3


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"weights": "int4"}], ids=str)
@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma 4 small", "gemma 4 moe", "gpt-oss", "ministral 3"])
def test_tapes_of_recent_families_match_eager_passes_exactly(name, options):
    test_tapes_match_eager_passes_exactly(*tiny.RECENT_FAMILIES[name], options)


@pytest.mark.parametrize("options", [{}, {"weights": "int4"}], ids=str)
def test_whole_step_tapes_draw_the_tokens_of_the_eager_sampler(options):
    engine, rng = tiny.engine_on("cpu", tiny.model("llama"), speculate=False, **options), random.Random(0)
    biases = [
        LogitBias({5: 7, 6: 7}),
        LogitBias({7: 9, 8: 9}, once=True),
        Valence("positive", lexicon=tiny.lexicon()[0]),
    ]
    others = [{}, {"top_p": 0.8}, {"frequency_penalty": 0.7}, {"dry_multiplier": 1.0}, {"min_tokens": 4}]
    requests = [
        Request(
            [5, 6],
            controls=rng.sample(biases, rng.randrange(4)),
            max_tokens=rng.randrange(6, 24),
            seed=seed,
            **rng.choice(others),
        )
        for seed in range(18)
    ]
    batches = [requests[start : start + size] for start, size in [*((i, 1) for i in range(8)), (8, 3), (11, 7)]]
    taped, events = [*map(engine.generate, batches)], core_of(engine).runner.graphs.events
    assert sum(x.name == "a whole step" for x in events) > 5 and not any(x.failure for x in events)
    core_of(engine).captures_sampling = False
    assert [*map(engine.generate, batches)] == taped


def test_guidances_two_contexts_share_one_tape():
    engine, fields = tiny.engine_on("cpu", tiny.model("llama"), prefix_cache=False), {"ignore_eos": True, "logprobs": 3}
    kinds = [[Guidance("a b"), Steer(tiny.vector())], [Guidance()], []]
    requests = [Request([5, 6], controls=x, max_tokens=20 + 3 * row, seed=0, **fields) for row, x in enumerate(kinds)]
    with (graphs := core_of(engine).runner.graphs).paused():
        eager = engine.generate(requests)
    assert engine.generate(requests) == eager
    expected = {("a pass with auxiliary contexts", None), ("a decode pass", None)}
    assert {(x.name, x.failure) for x in graphs.events} == expected


def test_an_extra_quantised_layer_adds_no_python_call_to_a_step():
    def count_calls(num_layers):
        engine, events = (
            tiny.engine_on("cpu", tiny.model("llama", num_hidden_layers=num_layers), weights="int8", speculate=False),
            [],
        )
        forced = tiny.ForceTokens((5,) * 9)
        engine.submit(Request([5, 6], max_tokens=9, temperature=0, ignore_eos=True, controls=[forced]))
        for _ in range(6):
            engine.step()
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            engine.step()
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_calls(6) == count_calls(2)


def test_a_tape_refuses_work_that_reads_a_tensors_value():
    with pytest.raises(RuntimeError, match="reads a tensor"), torch.inference_mode():
        Tape().record(lambda x=torch.ones(2): [x * x.sum().item()])  # noqa: B008


def test_a_replayed_gather_follows_its_inputs_and_refuses_an_index_out_of_range():
    table, indices, tape = torch.arange(24.0).view(4, 6), torch.tensor([2, 0]), Tape()
    gathers = [(table, 0), (table[:, :3], 0), (table[:, 1], 0), (table.T, 0), (table, 1)]
    results = tape.record(lambda: [source.index_select(dim, indices) for source, dim in gathers])
    indices[0], table[3] = 3, -table[3]
    tape.replay()
    assert all(
        torch.equal(x, source.index_select(dim, indices)) for x, (source, dim) in zip(results, gathers, strict=True)
    )
    (tape := Tape()).record(lambda: [table.index_select(0, indices)])
    indices[0] = 4
    with pytest.raises(IndexError):
        tape.replay()


def test_tapes_reuse_freed_memory_and_share_their_pool():
    def work(x):
        kept = x.sin()[1:]  # a view keeps its base's memory from being reused
        for _ in range(20):
            x = x.cos().add_(1)
        return [x[1:] + kept]

    pool, inputs = MemoryPool(list), [torch.zeros(size) for size in (1000, 900)]
    tapes = [Tape(pool) for _ in inputs]
    outputs = [tape.record(functools.partial(work, x)) for tape, x in zip(tapes, inputs, strict=True)]
    assert {size: len(blocks) for size, blocks in pool.items()} == {4096: 3}
    for tape, x, [out] in [*zip(tapes, inputs, outputs, strict=True)] * 2:
        x.normal_()
        tape.replay()
        assert torch.equal(out, work(x)[0])


def test_a_crowd_is_replayed_with_memory_that_does_not_grow_with_the_layers():
    def pool_bytes(num_layers):
        engine = tiny.engine_on("cpu", tiny.model("llama", num_hidden_layers=num_layers), weights="int8")
        requests = [Request([5, 6 + row], max_tokens=4 + row // 10 * 4, ignore_eos=True, seed=0) for row in range(30)]
        with (graphs := core_of(engine).runner.graphs).paused():
            eager = [x.token_ids for x in engine.generate(requests)]
        assert [x.token_ids for x in engine.generate(requests)] == eager
        assert [(x.name, x.failure) for x in graphs.events] == [("a whole step", None)] * 3
        return sum(size * len(blocks) for size, blocks in graphs._recorder._pools["a whole step"].items())

    assert pool_bytes(6) == pool_bytes(3)


def test_a_plain_step_of_a_quantised_llama_is_one_call_into_c():
    model = copy.deepcopy(tiny.model("llama")).bfloat16()
    engine = tiny.engine_on("cpu", model, weights="int8", dtype="bfloat16", speculate=False)
    engine.generate([5, 6], max_tokens=5, ignore_eos=True, controls=[LogitBias({7: 1}, once=True)])
    [graph] = core_of(engine).runner.graphs._graphs["a whole step"].values()
    assert len(graph.replay.__self__._steps) == 1
