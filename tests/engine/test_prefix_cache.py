"""The prefix cache: a shared prefix is prefilled once, and outputs match those of an engine without it."""

import math

import pytest

import tiny
from faults import check_blocks
from tiltlm import PPLM, LogitBias, Lookahead, Request, RequestError

PREFIX, HEAD_TARGET = tiny.random_prompt(600), {"head": tiny.head(), "label": "positive"}
FIELDS = {"seed": 0, "max_tokens": 5, "ignore_eos": True}


def count_cached_tokens(engine, prompt, **fields):
    """Runs the prompt, and returns how many of its tokens hit the prefix cache."""
    return engine.generate(prompt, **FIELDS | fields)[0].cached_tokens


def assert_matches_uncached(completions, requests, family="gpt2"):
    for actual, expected in zip(completions, tiny.engine(family, prefix_cache=False).generate(requests), strict=True):
        assert actual.token_ids == expected.token_ids
        assert actual.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_requests_that_arrive_together_prefill_their_prefix_once(family):
    engine = tiny.engine(family)
    requests = [Request(PREFIX + tiny.random_prompt(8, k), logprobs=0, **FIELDS) for k in range(12)]
    completions, stats = engine.generate(requests), engine.stats()
    assert_matches_uncached(completions, requests, family)
    assert [x.cached_tokens for x in completions] == [0] + [592] * 11
    assert (stats.prompt_tokens, stats.cached_tokens, stats.cache_bytes_used) == (608 + 11 * 16, 11 * 592, 0)


@pytest.mark.parametrize(("length", "hit"), [(15, 0), (16, 0), (17, 16), (32, 16), (47, 32), (600, 48)])
def test_a_hit_is_whole_blocks_and_excludes_the_last_token(length, hit):
    engine = tiny.engine()
    assert count_cached_tokens(engine, PREFIX[:50], max_tokens=1) == 0
    assert count_cached_tokens(engine, PREFIX[:length]) == hit


def test_a_block_hits_only_after_the_same_preceding_blocks():
    engine = tiny.engine()
    count_cached_tokens(engine, PREFIX[:49])
    assert count_cached_tokens(engine, PREFIX[16:49]) == 0
    assert count_cached_tokens(engine, PREFIX[:16] + [1] * 16 + PREFIX[32:49]) == 16


def test_only_requests_with_equal_salts_share_blocks():
    engine, salts = tiny.engine(), [None, "", "a", "None", "b"]
    assert [count_cached_tokens(engine, PREFIX[:40], cache_salt=salt) for salt in salts * 2] == [0] * 5 + [32] * 5
    together = engine.generate([Request(PREFIX[100:140], cache_salt=salt) for salt in "xyx"])
    assert [x.cached_tokens for x in together] == [0, 0, 32]
    with pytest.raises(RequestError, match="cache_salt"):
        Request("A", cache_salt=5)


def test_without_the_prefix_cache_only_one_requests_sequences_share_blocks():
    engine = tiny.engine(prefix_cache=False)
    for _ in range(2):
        assert not any(x.cached_tokens for x in engine.generate([PREFIX[:40]] * 2, n=3, **FIELDS))
    assert engine.stats().prompt_tokens == 4 * (40 + 2)


def test_the_next_turn_also_hits_the_previous_reply():
    engine = tiny.engine()
    [reply] = engine.generate(PREFIX[:20], **FIELDS | {"max_tokens": 45})
    turn = Request(PREFIX[:20] + reply.token_ids + [7, 8], logprobs=0, **FIELDS)
    assert (completions := engine.generate(turn))[0].cached_tokens == 64
    assert_matches_uncached(completions, turn)


def test_unreferenced_blocks_are_evicted_least_recently_used_first():
    engine, prompts = tiny.engine(cache_memory=9 * tiny.BLOCK_BYTES), [tiny.random_prompt(50, k) for k in range(3)]
    assert [count_cached_tokens(engine, prompts[k]) for k in (0, 1, 0, 2, 0, 1)] == [0, 0, 48, 0, 48, 32]
    assert count_cached_tokens(engine, PREFIX[: 9 * 16 - 4]) == 0 and engine.stats().preemptions == 0
    check_blocks(engine)


@pytest.mark.parametrize(
    "control", [PPLM(**HEAD_TARGET, iterations=1, step_size=0.2), Lookahead(**HEAD_TARGET)], ids=type
)
def test_model_controls_hit_the_unperturbed_prefix(control):
    """A head needs the prompt's final hidden states, which a plain request does not compute."""
    engine, steered = tiny.engine(), {"controls": [control], "logprobs": 0, **FIELDS}
    count_cached_tokens(engine, PREFIX[:70])
    requests = [Request(PREFIX[:length], n=2, **steered) for length in (65, 49, 70, 90, 33)]
    completions = engine.generate(requests[:3]) + engine.generate(requests[3:])
    assert [x.cached_tokens for x in completions[::2]] == [0, 48, 64, 64, 32]
    assert count_cached_tokens(engine, PREFIX[:90]) == 80
    assert_matches_uncached(completions, requests)

    chat = Request(messages=[{"role": "user", "content": tiny.TEXT}], **steered)
    first, second = engine.generate(chat) + engine.generate(chat)
    assert second.cached_tokens == (first.prompt_tokens - 1) // 16 * 16 > 0
    assert_matches_uncached([second], chat)


def test_a_request_prefills_a_shared_prefix_if_the_one_ahead_is_cancelled():
    engine, request = tiny.engine(), Request(PREFIX + PREFIX[:300], logprobs=0, **FIELDS)
    leader, _ = engine.submit(request), engine.submit(request)
    engine.step()
    engine.cancel(leader)
    *_, last = tiny.drain(engine)
    assert last.completion.cached_tokens == 512
    assert_matches_uncached([last.completion], request)


def test_a_nan_in_one_prompt_does_not_reach_those_that_share_its_prefix():
    model = tiny.model("llama")
    model.model.embed_tokens.weight.data[5] = math.nan
    engine, fields = tiny.engine_for(model), {"controls": [LogitBias({5: -math.inf})], **FIELDS}
    prompts = [[7] * 40 + [5], [7] * 40 + [6]]
    expected = tiny.engine_for(model).generate(prompts[1], **fields)[0].token_ids
    bad, good = engine.generate(prompts, **fields)
    assert bad.error.code == "no_finite_score"
    assert good.token_ids == expected == engine.generate(prompts[1], **fields)[0].token_ids
