"""A step's GPU launches, uploads, syncs and graph captures, counted on the meta device."""

import warnings

import pytest
import torch

import tiny
from tiltlm import PPLM, LogitBias, Lookahead, Probe, Request, Steer, Valence
from tiltlm.bench.random_models import random_head, random_vector
from tiltlm.engine import core_of

pytest.importorskip("triton")
from meta_gpu import MetaGpu, lexicon, step, submit

LAYERS, ROWS, WIDE_HEAD_TARGET = 32, 32, {"head": random_head(4096), "label": "positive"}
VALENCE = Valence("positive", lexicon=lexicon())
HEAD_TARGET = {"head": tiny.head(), "label": "positive"}
PLAIN = [
    {},
    {"controls": [LogitBias({5: 2}), VALENCE], "logprobs": 3, "n": 2, "top_p": 0.9},
    {"repetition_penalty": 1.2, "min_tokens": 2},
]
STEERED = [
    {
        "controls": [PPLM(**HEAD_TARGET, iterations=2, threshold="dynamic", lexicon=lexicon())],
        "trace": True,
        "logprobs": 1,
    },
    {"controls": [PPLM(**HEAD_TARGET, iterations=1, horizon=2, token_ids=[4, 5])]},
    {"controls": [Lookahead(**HEAD_TARGET), VALENCE]},
]
each_request_mix = pytest.mark.parametrize(
    "kinds", [PLAIN[:1], PLAIN, PLAIN + STEERED], ids=["plain", "mixed", "steered"]
)


def make_requests(kinds, max_tokens=5):
    return [Request([5] * (13 + i), max_tokens=max_tokens, ignore_eos=True, **fields) for i, fields in enumerate(kinds)]


@pytest.fixture(scope="module")
def decode_counts():
    """Returns counts for each decode step of Llama-8B. Its 32 rows have mixed lengths, so each step adds a block."""
    kinds = {
        "plain": (lambda row: [], 70),  # past a new block of random numbers
        "biased": (lambda row: [VALENCE, LogitBias({row: 1}, once=True)], 20),
        "look-ahead": (lambda row: [Lookahead(**WIDE_HEAD_TARGET)], 1),
        "bag": (lambda row: [PPLM(token_ids=[4, 5])], 1),
        "head": (lambda row: [PPLM(**WIDE_HEAD_TARGET, threshold="dynamic", lexicon=lexicon())], 1),
    }
    gpu, counts = MetaGpu(), {}
    with gpu.make_core("llama-8b") as core:
        for name, (controls, steps) in kinds.items():
            submit(core, make_requests([{"controls": controls(row)} for row in range(ROWS)], 80))
            step(core), step(core)
            for _ in range(steps):
                gpu.reset_counts()
                step(core)
                launches = {"eager": gpu.eager.total(), "in_graphs": gpu.in_graphs.total()}
                counts.setdefault(name, []).append(launches | {"replays": gpu.replays, "uploaded": gpu.uploaded_bytes})
            print(name, counts[name][-1])
            core.cancel_all()
    return counts


@pytest.mark.parametrize("kind", ["plain", "biased"])
def test_a_decode_step_is_one_graph_with_one_small_upload(decode_counts, kind):
    for counts in decode_counts[kind]:
        assert 10 * LAYERS < counts["eager"] + counts["in_graphs"] <= 11 * LAYERS
        assert counts["replays"] == 1 and counts["eager"] + counts["replays"] <= 3
        assert 0 < counts["uploaded"] <= 64 * ROWS


@pytest.mark.parametrize(("name", "layers", "per_layer"), [("qwen3.5-0.8b", 24, 9), ("qwen3-30b-a3b-4-layers", 4, 14)])
def test_a_decode_step_of_a_hybrid_or_a_mixture_is_one_graph_too(name, layers, per_layer):
    with (gpu := MetaGpu()).make_core(name) as core:
        submit(core, make_requests([{"controls": [VALENCE]}] * ROWS, 80))
        step(core), step(core)
        gpu.reset_counts()
        step(core)
    print(gpu.in_graphs)
    assert gpu.replays == 1 and gpu.eager.total() <= 2 and gpu.uploaded_bytes <= 64 * ROWS
    assert gpu.in_graphs.total() <= per_layer * layers + 35


def test_probes_and_conditional_vectors_add_no_launch_to_a_decode_step():
    counts = []
    for is_steered in (False, True):
        with (gpu := MetaGpu()).make_core("tiny", max_batch=64) as core:
            model, rows = core.assets.identity, []
            for row in range(64):
                read, written = (random_vector(model.layers, model.width, 2 * row + i) for i in range(2))
                when = Probe(read, layer=row % model.layers, pool=("token", "mean", "prompt")[row % 3], above=0.0)
                rows.append({"controls": [Probe(written, layer=0), Steer(written, when=when)] * is_steered})
            submit(core, make_requests(rows, 80))
            while core.stats().waiting or core.scheduler.batch.is_prefilling.any():
                step(core)
            step(core), step(core)
            gpu.reset_counts()
            step(core)
            counts.append((gpu.replays, gpu.in_graphs, gpu.eager.total() - gpu.downloads, gpu.downloads))
    assert counts[0][:3] == counts[1][:3] and counts[0][0] == 1
    assert counts[1][3] == 2  # asynchronous copies: of the tokens, and of the readings


@pytest.mark.parametrize(("kind", "limit"), [("bag", 3281), ("head", 18_950)])
def test_a_pplm_steps_operations_are_bounded_and_nearly_all_in_graphs(decode_counts, kind, limit):
    [counts] = decode_counts[kind]
    assert counts["eager"] + counts["in_graphs"] <= limit and counts["eager"] < 100


def test_the_lookahead_pass_is_replayed_from_a_graph(decode_counts):
    [counts] = decode_counts["look-ahead"]
    assert counts["replays"] == 1 and counts["in_graphs"] > 9 * LAYERS and counts["eager"] < 120


def test_pplm_graphs_are_reused_as_sequences_join_finish_and_grow():
    gpu, controls = MetaGpu(), [PPLM(token_ids=list(range(1, 2 + row))) for row in range(24)]
    with gpu.make_core("tiny", max_batch=8) as core:
        submit(core, [Request([5] * (2 + 7 * row), max_tokens=9 + row, controls=[x]) for row, x in enumerate(controls)])
        steps = 0
        while core.has_work:
            step(core)
            steps += 1
    captures = [event for event in core.runner.graphs.events if "PPLM" in event.name]
    assert steps > 60 and len(captures) == 2 * len([1, 2, 4, 8])
    assert not any("scaled_dot" in name for name in gpu.eager + gpu.in_graphs)


@each_request_mix
@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_downloads_once_and_never_waits_for_an_upload(kinds, graphs):
    gpu = MetaGpu()
    with gpu.make_core("tiny", graphs=graphs) as core:
        submit(core, make_requests(kinds))
        while core.has_work:
            gpu.reset_counts()
            step(core)
            assert gpu.downloads == bool(gpu.eager)


def test_a_step_is_launched_before_the_previous_steps_tokens_are_read():
    gpu, order = MetaGpu(), []
    with gpu.make_core("tiny", graphs=False) as core:
        forward, process_output = core.runner.model.forward, core._process_output
        core.runner.model.forward = lambda batch: order.append("launch") or forward(batch)
        core._process_output = lambda sampled: order.append("read") or process_output(sampled)
        submit(core, make_requests(PLAIN[:1], 3))
        while core.has_work:
            step(core)
    assert order == ["launch", "launch", "read", "launch", "read", "read"]


@pytest.mark.cuda
@each_request_mix
def test_on_a_gpu_the_download_is_the_only_host_sync(kinds):
    engine = tiny.engine("llama", device="cuda")
    engine.generate(make_requests(kinds))
    submit(core_of(engine), make_requests(kinds))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [chunk.error for chunk in tiny.drain(engine) if chunk.error] == []
    finally:
        torch.cuda.set_sync_debug_mode("default")
    syncs = {f"{x.filename}:{x.lineno}" for x in caught if "called a synchronizing" in str(x.message)}
    assert len(syncs) <= 1 and all("transfer.py" in location for location in syncs), syncs
