"""The KV block allocator with sliding windows: which blocks it frees, and that outputs still match transformers."""

import random

import pytest
import torch

import tiny
from faults import check_blocks, fill_free_blocks_with_nan
from tiltlm import PPLM, Guidance, Lookahead, Request
from tiltlm.engine import core_of
from tiltlm_engine.kv_cache.layout import KVCacheSpec, group_layers

WINDOW, HEAD_TARGET = 20, {"head": tiny.head(), "label": "positive"}
LAYER_TYPES = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]


def gemma_model(**settings):
    defaults = tiny.GEMMA3 | {"sliding_window": WINDOW, "layer_types": LAYER_TYPES, "num_hidden_layers": 4}
    return tiny.model("gemma3_text", **defaults | settings)


@pytest.mark.parametrize(
    ("windows", "sizes"),
    [
        ([None] * 3, [3]),
        ([9, None] * 3, [3, 3]),
        ([9] * 22 + [None] * 4, [4] * 5 + [2, 4]),
        ([9] * 5 + [None] * 4, [5, 4]),
    ],
)
def test_layers_are_grouped_by_window(windows, sizes):
    groups = group_layers([KVCacheSpec(2, 1, 8, window) for window in windows])
    assert list(map(len, groups)) == sizes and sorted(sum(groups, [])) == list(range(len(windows)))
    assert all(len({windows[layer] for layer in group}) == 1 for group in groups)


@pytest.mark.parametrize(
    ("layers", "window"), [(18, 512), (26, 512), (34, 1024), (62, 1024)], ids=["270m", "1b", "4b", "27b"]
)
def test_gemma_3_at_8192_tokens_holds_under_a_third_of_a_full_cache(layers, window):
    meta_gpu = pytest.importorskip("meta_gpu")
    sizes = {"model_type": "gemma3_text", "num_hidden_layers": layers, "sliding_window": window, "head_dim": 16}
    with meta_gpu.MetaGpu().make_core("tiny", max_position_embeddings=8192, num_key_value_heads=1, **sizes) as core:
        meta_gpu.submit(core, [Request([5] * 8189, max_tokens=3, ignore_eos=True)])
        while core.stats().prompt_tokens < 8189:
            meta_gpu.step(core)
        keys = core.runner.kv_cache.layers[0].keys
        fraction = core.stats().cache_bytes_used / (layers * 8192 // 16 * 2 * keys[0].nbytes)
    print(f"{layers} layers: {fraction:.3f}")
    assert 1 / 6 * 0.8 < fraction < 1 / 3


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    "model", [gemma_model(), tiny.model("mistral", sliding_window=WINDOW)], ids=["mixed", "all sliding"]
)
@torch.no_grad()
def test_outputs_match_transformers_through_chunks_forks_hits_and_preemption(model, native, monkeypatch):
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 24)
    rng, text, requests, finished = random.Random(0), tiny.random_prompt(150), {}, []
    with tiny.c_kernels(native):
        groups = len(core_of(tiny.engine_on("cpu", model)).runner.kv_cache.windows)
        block_bytes = core_of(tiny.engine_on("cpu", model)).runner.kv_cache.block_bytes
        engine = tiny.engine_on("cpu", model, cache_memory=(9 if groups == 1 else 36) * block_bytes)
        while len(requests) < 10 or engine.has_work:
            if len(requests) < 10 and rng.random() < 0.3:
                prompt = text[: rng.choice([5, 48, 49, 97, 150])]
                request = Request(prompt, n=2, max_tokens=rng.choice([2, 45]), seed=0, logprobs=0, ignore_eos=True)
                requests[engine.submit(request)] = request
            finished += [chunk for chunk in engine.step() if chunk.completion]
            check_blocks(engine)
            fill_free_blocks_with_nan(engine)
    stats = engine.stats()
    assert len(finished) == 20 and stats.preemptions and stats.cached_tokens and not stats.cache_bytes_used
    for chunk in finished:
        prompt, output = list(requests[chunk.handle].prompt), chunk.completion.token_ids
        logprobs = tiny.output_logits(model, prompt, output).log_softmax(1)
        assert chunk.completion.token_logprobs == pytest.approx(logprobs[range(len(output)), output].tolist(), abs=3e-4)


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("replayed", marks=[*tiny.NEEDS_INTERPRETER, pytest.mark.slow]), tiny.CUDA],
    indirect=True,
)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_beams": 3},
        {"controls": [PPLM(**HEAD_TARGET, iterations=1, horizon=2, step_size=0.2)]},
        {"controls": [Lookahead(**HEAD_TARGET, candidates=3)]},
        {"controls": [Guidance(tiny.TEXT)]},
    ],
    ids=["plain", "beams", "pplm", "look-ahead", "guidance"],
)
def test_freeing_blocks_changes_no_output(device, fields, monkeypatch):
    model = gemma_model(layer_types=LAYER_TYPES[1:3], num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    request = Request(tiny.random_prompt(78), max_tokens=5, seed=0, logprobs=0, ignore_eos=True, **fields)
    engine, never_freeing = tiny.engine_on(device, model, prefix_cache=False, max_batch=4), tiny.engine_on("cpu", model)
    core_of(never_freeing).scheduler.blocks.has_windows = False
    peaks, outputs = [], []
    for tested in (engine, never_freeing):
        tested.submit(request)
        chunks, peak = [], 0
        while tested.has_work:
            chunks += tested.step()
            peak = max(peak, tested.stats().cache_bytes_used)
            fill_free_blocks_with_nan(tested)
        peaks.append(peak)
        outputs.append(chunks[-1].completion)
    assert peaks[0] < peaks[1] and outputs[0].token_ids == outputs[1].token_ids
    assert outputs[0].token_logprobs == pytest.approx(outputs[1].token_logprobs, abs=1e-3)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(("kept", "cached"), [(120, 176), (100, 160), (30, 96)])
def test_a_chats_next_turn_hits_the_prefix_cache_wherever_it_leaves_the_reply(kept, cached, async_scheduling):
    engine, prompt = tiny.engine_on("cpu", gemma_model()), tiny.random_prompt(70)
    core_of(engine).async_scheduling = async_scheduling
    [reply] = engine.generate(prompt, max_tokens=120, ignore_eos=True, seed=0)
    turn = Request(prompt + reply.token_ids[:kept] + [7], max_tokens=3, seed=0, logprobs=0)
    [hit], [miss] = engine.generate(turn), tiny.engine_on("cpu", gemma_model()).generate(turn)
    assert hit.cached_tokens == cached and hit.token_logprobs == pytest.approx(miss.token_logprobs, abs=1e-4)


def test_queued_outputs_of_a_request_share_its_prompt_without_prefix_caching():
    engine = tiny.engine_on("cpu", gemma_model(), max_batch=2, prefix_cache=False)
    engine.generate(tiny.random_prompt(200), n=6, max_tokens=60, seed=0, ignore_eos=True)
    assert engine.stats().prompt_tokens <= 200 + 5 * 16


def test_a_sequence_may_be_longer_than_the_cache_if_its_windows_fit(monkeypatch):
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 32)
    model = tiny.model("mistral", sliding_window=WINDOW)
    request = Request(tiny.random_prompt(500), max_tokens=40, seed=0)
    small = tiny.engine_on("cpu", model, cache_memory=3 * tiny.BLOCK_BYTES)  # six of this model's blocks
    assert small.generate(request)[0].token_ids == tiny.engine_on("cpu", model).generate(request)[0].token_ids
