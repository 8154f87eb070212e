"""Tests of the server's limit on a response's size."""

import json
import random
import urllib.request

import openai
import pytest

import tiny
from live_server import run_server

HELLO = [{"role": "user", "content": "Hello"}]
LONG_PROMPT = tiny.random_prompt(1000)
FIXED_PPLM = [{"type": "pplm", "head": "mood", "label": 0, "iterations": 1, "threshold": "fixed", "lexicon": "words"}]
MAX_REPLY = 60_000


@pytest.fixture(scope="module")
def server():
    with run_server() as running:
        yield running


@pytest.fixture(scope="module")
def limited():
    with run_server(max_reply=MAX_REPLY) as running:
        yield running


def route(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        {"prompt": LONG_PROMPT, "n": 512, "echo": True, "logprobs": 5},
        {"prompt": LONG_PROMPT, "n": 512, "prompt_logprobs": 5, "max_tokens": 0},
        {"prompt": [LONG_PROMPT] * 64, "echo": True, "logprobs": 20},
        {"prompt": "A", "n": 64, "max_tokens": 1000, "logprobs": 20},
        {"prompt": "A", "n": 512, "max_tokens": 1000, "trace": True, "controls": FIXED_PPLM},
        {"messages": HELLO, "n": 32, "max_tokens": 900, "logprobs": True, "top_logprobs": 20},
        {"messages": HELLO, "n": 32, "min_tokens": 900, "logprobs": True, "top_logprobs": 20},
    ],
)
def test_a_huge_reply_is_rejected_before_any_work(server, body, stream):
    status, reply = server.fetch(route(body), body | {"stream": stream})
    assert (status, reply["error"]["code"]) == (400, "reply_too_large")
    assert "the limit is 33,554,432" in reply["error"]["message"] and server.engine.stats().prompt_tokens == 0


@pytest.mark.parametrize(
    "repeated",
    [
        {"prompt": "é" * 400, "echo": True, "n": 30},
        {"id": "x" * 10_000, "stream": True, "max_tokens": 10},
        {"controls": [{"type": "pplm", "words": ["key", *(f"{x}" * 90 for x in range(8))]}], "n": 100},
    ],
)
def test_text_that_a_reply_repeats_counts(limited, repeated):
    with pytest.raises(openai.BadRequestError) as error:
        limited.client.completions.create(model="tiny", prompt="A", max_tokens=1, extra_body=repeated)
    assert error.value.code == "reply_too_large"


def test_a_chat_with_no_max_tokens_ends_where_its_reply_is_full(limited):
    options = {"model": "tiny", "messages": HELLO, "logprobs": True, "top_logprobs": 5, "n": 2, "seed": 0}
    raw = limited.client.chat.completions.with_raw_response.create(**options, extra_body={"ignore_eos": True})
    assert [choice.finish_reason for choice in raw.parse().choices] == ["length"] * 2
    assert MAX_REPLY / 2 < len(raw.content) <= MAX_REPLY


@pytest.mark.parametrize("seed", range(12))
def test_the_largest_reply_that_is_accepted_is_near_the_limit(limited, seed):
    rng, num_logprobs = random.Random(seed), seed % 4 * 5
    body = rng.choice(
        [
            {"prompt": tiny.TEXT[:200], "echo": True, "logprobs": num_logprobs},
            {"prompt": tiny.TEXT[:200], "prompt_logprobs": num_logprobs, "logprobs": 1},
            {"prompt": "A", "logprobs": num_logprobs, "lift": True, "controls": [{"type": "niwf"}]},
            {"messages": HELLO, "logprobs": True, "top_logprobs": num_logprobs},
        ]
    ) | {"max_tokens": rng.randint(1, 20), "ignore_eos": True, "seed": seed}
    n = 1024
    while n > 1 and limited.fetch(route(body), body | {"n": n})[0] != 200:
        n //= 2
    with urllib.request.urlopen(limited.url + route(body), json.dumps(body | {"n": n}).encode()) as reply:
        assert MAX_REPLY / 4 < len(reply.read()) <= MAX_REPLY
