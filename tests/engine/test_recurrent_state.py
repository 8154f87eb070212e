"""A hybrid model's recurrent state in the cache: its snapshots, forks and share of the memory budget."""

import math

import pytest
import torch

import tiny
from faults import check_blocks
from tiltlm import LogitBias, Lookahead, Request, RequestError, Steer
from tiltlm.engine import core_of
from tiltlm_engine.kv_cache.layout import CacheLayout, KVCacheSpec, StateSpec

MODEL, FIELDS = tiny.model("qwen3_5_text", **tiny.QWEN3_5), {"seed": 0, "logprobs": 0, "ignore_eos": True}


def make_engine(**options):
    return tiny.engine_on("cpu", MODEL, **options)


def cached_tokens(engine, prompt, **fields):
    """Runs a prompt, asserts that its result is that of an empty cache, and returns how much of it was cached."""
    request = Request(prompt, **FIELDS | {"max_tokens": 3} | fields)
    [hit], [miss] = engine.generate(request), make_engine(prefix_cache=False).generate(request)
    assert hit.token_ids == miss.token_ids and hit.token_logprobs == pytest.approx(miss.token_logprobs, abs=1e-4)
    check_blocks(engine)
    return hit.cached_tokens


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_chats_next_turn_goes_on_from_the_end_of_the_reply_or_from_before_it(async_scheduling):
    engine, prompt = make_engine(), tiny.random_prompt(75)
    core_of(engine).async_scheduling = async_scheduling
    [reply] = engine.generate(prompt, max_tokens=40, **FIELDS)
    history = prompt + reply.token_ids
    assert cached_tokens(engine, [*history, 7, 8]) == len(history) - 1  # the reply's last token never ran
    assert cached_tokens(engine, [*history, 9]) == len(history) - 1  # the first hit left the snapshot as it was
    assert cached_tokens(engine, [*prompt[:-4], *reply.token_ids]) == 64  # the template has dropped its <think> tags


def test_a_steered_chat_hits_the_part_of_its_prompt_before_the_vector_starts():
    engine, prompt, controls = make_engine(), tiny.random_prompt(79), [Steer(tiny.vector())]
    [reply] = engine.generate(prompt, max_tokens=40, controls=controls, **FIELDS)
    assert cached_tokens(engine, [*prompt, *reply.token_ids, 7], controls=controls) == 64


def test_a_shared_system_prompt_gets_a_snapshot_once_two_prompts_have_parted_there():
    engine, system = make_engine(), tiny.random_prompt(70)
    assert [cached_tokens(engine, system + tiny.random_prompt(60, seed)) for seed in range(4)] == [0, 0, 64, 64]
    assert cached_tokens(engine, system + [5], cache_salt="another tenant") == 0


def test_a_heads_mean_resumes_from_a_snapshot():
    engine, prompt = make_engine(), tiny.random_prompt(75)
    controls = [Lookahead(head=tiny.head(), label="positive", candidates=3)]
    assert [cached_tokens(engine, prompt, controls=controls) for _ in range(2)] == [0, 64]


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("length", [2, 17, 32, 45, 600])
def test_n_outputs_run_their_prompt_once(length, prefix_cache):
    engine = make_engine(prefix_cache=prefix_cache, max_batch=3)
    completions = engine.generate(
        tiny.random_prompt(length), n=5, max_tokens=3, temperature=0, logprobs=0, ignore_eos=True
    )
    assert engine.stats().prompt_tokens == length + 4  # each further output runs only the last token
    for completion in completions[1:]:
        assert completion.token_logprobs == pytest.approx(completions[0].token_logprobs, abs=1e-4)


@pytest.mark.parametrize("fields", [{}, {"n": 3}, {"num_beams": 3}], ids=str)
def test_a_cache_with_room_for_just_one_request_runs_it_and_one_block_less_refuses_it(fields):
    request, roomy = Request(tiny.random_prompt(75), max_tokens=5, **FIELDS | fields), make_engine()
    core, expected = core_of(roomy), [x.token_ids for x in roomy.generate(request)]
    memory = core.scheduler.bytes_needed(core.prepare(request), 5)
    engine = make_engine(cache_memory=memory)
    for _ in range(2):
        assert [x.token_ids for x in engine.generate(request)] == expected
    assert core_of(engine).runner.kv_cache.memory[1:].nbytes == memory
    with pytest.raises(RequestError, match="cache_memory"):
        make_engine(cache_memory=memory - 1).generate(request)


def test_with_no_room_for_a_copy_a_hit_takes_the_snapshot_over():
    prompt, core = tiny.random_prompt(40), core_of(make_engine())
    engine = make_engine(cache_memory=core.scheduler.bytes_needed(core.prepare(Request(prompt)), 24))
    [reply] = engine.generate(prompt, max_tokens=10, **FIELDS)
    assert [cached_tokens(engine, [*prompt, *reply.token_ids, token]) for token in (7, 8)] == [49, 0]


def test_a_nan_leaves_no_snapshot_behind():
    model = tiny.model("qwen3_5_text", **tiny.QWEN3_5)
    model.model.embed_tokens.weight.data[5] = math.nan
    engine, fields = tiny.engine_on("cpu", model), {"controls": [LogitBias({5: -math.inf})], "max_tokens": 3, **FIELDS}
    [bad, _] = engine.generate([[7] * 75 + [5], [8]], **fields)
    assert bad.error.code == "no_finite_score" and not any(
        key[1] for key in core_of(engine).scheduler.blocks.pool.cached
    )
    assert torch.tensor(engine.generate([7] * 75 + [6], **fields)[0].token_logprobs).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("layers", "kv_heads", "heads"), [(24, 2, 16), (40, 2, 32), (64, 4, 48)], ids=["0.8B", "35B", "27B"]
)
def test_blocks_waste_under_a_tenth_on_qwen3_5s_shapes(layers, kv_heads, heads, dtype):
    state, kv = StateSpec(heads, 128 * 128 + 3 * 384), KVCacheSpec(8, kv_heads, 256, None)
    layout = CacheLayout([state, state, state, kv] * (layers // 4), dtype)
    assert 1 <= layout.block_bytes / (layers // 4 * 16 * kv.width * dtype.itemsize) < 1.1
    assert 1 <= layout.state_blocks * layout.block_bytes / (layers * 3 * heads * state.head_size) < 1.1
