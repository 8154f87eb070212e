"""Prompts that begin alike are run once, and give what they would from an empty cache."""

import math

import pytest

import tiny
from faults import check_blocks
from tiltlm import PPLM, Engine, LogitBias, Lookahead, Request, RequestError

START, AIM = tiny.random_prompt(600), {"head": tiny.head(), "label": "positive"}
FIELDS = {"seed": 0, "max_tokens": 5, "ignore_eos": True}


def cached(engine, prompt, **fields):
    return engine.generate(prompt, **FIELDS | fields)[0].cached_tokens


def assert_as_uncached(completions, requests, family="gpt2"):
    for own, right in zip(completions, tiny.engine(family, prefix_cache=False).generate(requests), strict=True):
        assert own.token_ids == right.token_ids and own.token_logprobs == pytest.approx(right.token_logprobs, abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_requests_that_arrive_together_run_their_prefix_once(family):
    engine = tiny.engine(family)
    requests = [Request(START + tiny.random_prompt(8, k), logprobs=0, **FIELDS) for k in range(12)]
    completions, stats = engine.generate(requests), engine.stats()
    assert_as_uncached(completions, requests, family)
    assert [own.cached_tokens for own in completions] == [0] + [592] * 11
    assert (stats.prompt_tokens, stats.cached_tokens, stats.cache_bytes_used) == (608 + 11 * 16, 11 * 592, 0)


@pytest.mark.parametrize(("length", "hit"), [(15, 0), (16, 0), (17, 16), (32, 16), (47, 32), (600, 48)])
def test_a_hit_is_whole_pages_and_leaves_the_last_token_to_run(length, hit):
    engine = tiny.engine()
    assert (cached(engine, START[:50], max_tokens=1), cached(engine, START[:length])) == (0, hit)


def test_a_page_is_found_only_after_the_same_pages():
    engine = tiny.engine()
    cached(engine, START[:49])
    assert cached(engine, START[16:49]) == 0 and cached(engine, START[:16] + [1] * 16 + START[32:49]) == 16


def test_only_equal_salts_share():
    engine, salts = tiny.engine(), [None, "", "a", "None", "b"]
    assert [cached(engine, START[:40], cache_salt=salt) for salt in salts * 2] == [0] * 5 + [32] * 5
    together = engine.generate([Request(START[100:140], cache_salt=salt) for salt in "xyx"])
    assert [own.cached_tokens for own in together] == [0, 0, 32]
    with pytest.raises(RequestError, match="cache_salt"):
        Request("A", cache_salt=5)


def test_turned_off_only_the_samples_of_one_request_share():
    engine = tiny.engine(prefix_cache=False)
    for _ in range(2):
        assert not any(own.cached_tokens for own in engine.generate([START[:40]] * 2, n=3, **FIELDS))
    assert engine.stats().prompt_tokens == 4 * (40 + 2)


def test_the_next_turn_finds_the_reply_too():
    engine = tiny.engine()
    [reply] = engine.generate(START[:20], **FIELDS | {"max_tokens": 45})
    turn = Request(START[:20] + reply.token_ids + [7, 8], logprobs=0, **FIELDS)
    assert (completions := engine.generate(turn))[0].cached_tokens == 64
    assert_as_uncached(completions, turn)


def test_pages_that_only_the_cache_keeps_make_way_oldest_first():
    engine, prompts = tiny.engine(cache_memory=9 * tiny.BLOCK_BYTES), [tiny.random_prompt(50, k) for k in range(3)]
    assert [cached(engine, prompts[k]) for k in (0, 1, 0, 2, 0, 1)] == [0, 0, 48, 0, 48, 32]
    assert cached(engine, START[: 9 * 16 - 4]) == 0 and engine.stats().preemptions == 0
    check_blocks(engine)


@pytest.mark.parametrize("control", [PPLM(**AIM, iterations=1, step_size=0.2), Lookahead(**AIM)], ids=type)
def test_it_serves_the_clean_cache_of_a_model_control(control):
    """A head needs the prompt's final states, which a plain request does not compute."""
    engine, steered = tiny.engine(), {"controls": [control], "logprobs": 0, **FIELDS}
    cached(engine, START[:70])
    requests = [Request(START[:length], n=2, **steered) for length in (65, 49, 70, 90, 33)]
    completions = engine.generate(requests[:3]) + engine.generate(requests[3:])
    assert [own.cached_tokens for own in completions[::2]] == [0, 48, 64, 64, 32] and cached(engine, START[:90]) == 80
    assert_as_uncached(completions, requests)

    chat = Request(messages=[{"role": "user", "content": tiny.TEXT}], **steered)
    first, second = engine.generate(chat) + engine.generate(chat)
    assert second.cached_tokens == (first.prompt_tokens - 1) // 16 * 16 > 0
    assert_as_uncached([second], chat)


def test_a_follower_runs_the_prefix_itself_if_its_leader_is_cancelled():
    engine, request = tiny.engine(), Request(START + START[:300], logprobs=0, **FIELDS)
    leader, _ = engine.submit(request), engine.submit(request)
    engine.step()
    engine.cancel(leader)
    *_, last = tiny.drain(engine)
    assert last.completion.cached_tokens == 512
    assert_as_uncached([last.completion], request)


def test_a_nan_in_one_prompt_does_not_reach_those_that_share_its_start():
    model = tiny.model("llama")
    model.model.embed_tokens.weight.data[5] = math.nan
    engine, fields = Engine.from_model(model, tiny.tokenizer()), {"controls": [LogitBias({5: -math.inf})], **FIELDS}
    prompts = [[7] * 40 + [5], [7] * 40 + [6]]
    right = Engine.from_model(model, tiny.tokenizer()).generate(prompts[1], **fields)[0].token_ids
    bad, good = engine.generate(prompts, **fields)
    assert bad.error.code == "no_finite_score"
    assert good.token_ids == right == engine.generate(prompts[1], **fields)[0].token_ids
