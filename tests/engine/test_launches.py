"""What a step asks of a GPU, counted on the meta device: its operations, uploads, waits and captures."""

import warnings

import pytest
import torch

import tiny
from tiltlm import PPLM, LogitBias, Lookahead, Request, Valence
from tiltlm.bench.random_models import random_head
from tiltlm.engine import core_of

pytest.importorskip("triton")
from meta_gpu import MetaGpu, lexicon, step, submit

LAYERS, ROWS, HEAD = 32, 32, {"head": random_head(4096), "label": "positive"}
VALENCE = Valence("positive", lexicon=lexicon())
AIM = {"head": tiny.head(), "label": "positive"}
PLAIN = [
    {},
    {"controls": [LogitBias({5: 2}), VALENCE], "logprobs": 3, "n": 2, "top_p": 0.9},
    {"repetition_penalty": 1.2, "min_tokens": 2},
]
STEERED = [
    {"controls": [PPLM(**AIM, iterations=2, threshold="dynamic", lexicon=lexicon())], "trace": True, "logprobs": 1},
    {"controls": [PPLM(**AIM, iterations=1, horizon=2, token_ids=[4, 5])]},
    {"controls": [Lookahead(**AIM), VALENCE]},
]
any_kinds = pytest.mark.parametrize("kinds", [PLAIN[:1], PLAIN, PLAIN + STEERED], ids=["plain", "mixed", "steered"])


def requests(kinds, tokens=5):
    return [Request([5] * (13 + at), max_tokens=tokens, ignore_eos=True, **x) for at, x in enumerate(kinds)]


@pytest.fixture(scope="module")
def steady_steps():
    """Counts for steps of Llama-8B's shape whose 32 rows have mixed lengths, so that some take a new page in each."""
    kinds = {
        "plain": (lambda row: [], 70),  # past a new block of random numbers
        "biased": (lambda row: [VALENCE, LogitBias({row: 1}, once=True)], 20),
        "look-ahead": (lambda row: [Lookahead(**HEAD)], 1),
        "bag": (lambda row: [PPLM(token_ids=[4, 5])], 1),
        "head": (lambda row: [PPLM(**HEAD, threshold="dynamic", lexicon=lexicon())], 1),
    }
    gpu, counts = MetaGpu(), {}
    with gpu.running("llama-8b") as core:
        for name, (controls, steps) in kinds.items():
            submit(core, requests([{"controls": controls(row)} for row in range(ROWS)], 80))
            step(core), step(core)
            for _ in range(steps):
                gpu.start_counting()
                step(core)
                found = {"eager": gpu.eager.total(), "in_graphs": gpu.in_graphs.total()}
                counts.setdefault(name, []).append(found | {"replays": gpu.replays, "uploaded": gpu.uploaded})
            print(name, counts[name][-1])
            core.cancel_all()
    return counts


@pytest.mark.parametrize("kind", ["plain", "biased"])
def test_a_steady_step_is_one_graph_with_one_small_upload(steady_steps, kind):
    for counts in steady_steps[kind]:
        assert 9 * LAYERS < counts["eager"] + counts["in_graphs"] <= 10 * LAYERS
        assert counts["replays"] == 1 and counts["eager"] + counts["replays"] <= 3
        assert 0 < counts["uploaded"] <= 64 * ROWS


@pytest.mark.parametrize(("kind", "most"), [("bag", 3281), ("head", 18_950)])
def test_a_pplm_steps_operations_are_bounded_and_nearly_all_in_graphs(steady_steps, kind, most):
    [counts] = steady_steps[kind]
    assert counts["eager"] + counts["in_graphs"] <= most and counts["eager"] < 100


def test_look_aheads_pass_is_a_graph(steady_steps):
    [counts] = steady_steps["look-ahead"]
    assert counts["replays"] == 1 and counts["in_graphs"] > 9 * LAYERS and counts["eager"] < 120


def test_pplms_graphs_outlast_rows_that_join_leave_and_grow():
    gpu, controls = MetaGpu(), [PPLM(token_ids=list(range(1, 2 + row))) for row in range(24)]
    with gpu.running("tiny", max_batch=8) as core:
        submit(core, [Request([5] * (2 + 7 * row), max_tokens=9 + row, controls=[x]) for row, x in enumerate(controls)])
        steps = 0
        while core.has_work:
            step(core)
            steps += 1
    captures = [event for event in core.runner.graphs.events if "PPLM" in event.name]
    assert steps > 60 and len(captures) == 2 * len([1, 2, 4, 8])
    assert not any("scaled_dot" in name for name in gpu.eager + gpu.in_graphs)


@any_kinds
@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_downloads_once_and_never_waits_for_an_upload(kinds, graphs):
    gpu = MetaGpu()
    with gpu.running("tiny", graphs=graphs) as core:
        submit(core, requests(kinds))
        while core.has_work:
            gpu.start_counting()
            step(core)
            assert gpu.downloads == bool(gpu.eager)


def test_a_step_is_launched_before_the_last_ones_tokens_are_read():
    gpu, order = MetaGpu(), []
    with gpu.running("tiny", graphs=False) as core:
        launch, emit = core.runner.model.forward, core._process_output
        core.runner.model.forward = lambda batch: order.append("launch") or launch(batch)
        core._process_output = lambda sampled: order.append("read") or emit(sampled)
        submit(core, requests(PLAIN[:1], 3))
        while core.has_work:
            step(core)
    assert order == ["launch", "launch", "read", "launch", "read", "read"]


@pytest.mark.cuda
@any_kinds
def test_on_a_gpu_nothing_else_waits(kinds):
    engine = tiny.engine("llama", device="cuda")
    engine.generate(requests(kinds))
    submit(core_of(engine), requests(kinds))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [chunk.error for chunk in tiny.drain(engine) if chunk.error] == []
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = {f"{x.filename}:{x.lineno}" for x in caught if "called a synchronizing" in str(x.message)}
    assert len(waits) <= 1 and all("transfer.py" in place for place in waits), waits
