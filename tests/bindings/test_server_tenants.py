"""What one client of a server can learn of another's prompts."""

import csv
import itertools
from pathlib import Path

import openai
import pytest

import tiny
from batches import records, write_rows
from http_load import idle_metrics
from served import served

FIELDS = "user", "safety_identifier", "prompt_cache_key", "cache_salt"
TEXT = tiny.TEXT[:300]
NAMES = (f"client {number}" for number in itertools.count())


@pytest.fixture(scope="module")
def server():
    with served() as running:
        yield running


def usage(server, route="completions", stream=False, **named):
    options = {"model": "tiny", "max_tokens": 1, "extra_body": named}
    options |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    if route == "chat":
        reply = server.client.chat.completions.create(messages=[{"role": "user", "content": TEXT}], **options)
    else:
        scoring = {"echo": True, "max_tokens": 0} if route == "scoring" else {}
        reply = server.client.completions.create(prompt=TEXT, **options | scoring)
    return (list(reply)[-1] if stream else reply).usage


def hits(server, *form, **named):
    """As the reply tells them, and as the engine counts them."""
    server.wait_until_idle()
    before = server.engine.stats().cached_tokens
    told = usage(server, *form, **named).prompt_tokens_details.cached_tokens
    server.wait_until_idle()
    return told, server.engine.stats().cached_tokens - before


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("form", list(itertools.product(["completions", "chat"], [False, True])))
def test_each_field_keeps_cached_pages_apart(server, field, form):
    usage(server, *form)
    first, second = ({field: next(NAMES)} for _ in range(2))
    assert hits(server, *form, **first) == hits(server, *form, **second) == (0, 0)
    told, counted = hits(server, *form, **first)
    assert told == counted >= 32


def test_a_tenant_is_all_of_its_fields(server):
    a, b = next(NAMES), next(NAMES)
    tenants = [{field: a} for field in FIELDS] + [{"user": a, "cache_salt": own} for own in (a, b)]
    tenants += [{"user": a + b}, {"user": 0}, {"cache_salt": f'{{"user": "{a}"}}'}]
    assert [hits(server, **named) for named in tenants] == [(0, 0)] * len(tenants)
    assert all(hits(server, **dict(reversed(named.items())))[0] for named in tenants)
    with pytest.raises(openai.BadRequestError) as refusal:
        usage(server, user=["a"])
    assert refusal.value.param == "user"


@pytest.mark.parametrize("form", list(itertools.product(["completions", "chat"], [False, True])))
def test_requests_that_name_nobody_share_pages_and_are_told_no_count(server, form):
    usage(server, *form)
    for named in ({}, dict.fromkeys(FIELDS), dict.fromkeys(FIELDS, "")):
        told, counted = hits(server, *form, **named)
        assert told is None and counted >= 32


def test_a_scored_prompt_stays_with_its_tenant(server):
    first, second = next(NAMES), next(NAMES)
    assert hits(server, "scoring", user=first) == hits(server, user=second) == (0, 0)
    assert hits(server, "scoring")[0] is None and hits(server, user=first)[0] >= 32


def test_the_metrics_tell_no_more_than_the_replies(server):
    def change(**named):
        before, told, after = idle_metrics(server.port), usage(server, **named), idle_metrics(server.port)
        counts = [after[name] - before[name] for name in ("tiltlm_prompt_tokens_total", "tiltlm_cached_tokens_total")]
        assert counts == [told.prompt_tokens, told.prompt_tokens_details.cached_tokens or 0]
        return counts

    name = next(NAMES)
    assert change() == change() == change(user=name) != change(user=name)


def line(number, **named):
    return {"custom_id": str(number), "url": "/v1/completions", "body": {"prompt": TEXT, "max_tokens": 1, **named}}


def test_a_batch_file_keeps_its_users_apart(run):
    tenants = [{}, *({field: "a"} for field in FIELDS), {"user": "b"}] * 2
    write_rows(line(number, **named) for number, named in enumerate(tenants))
    run("batch", "in.jsonl", "-o", "out.jsonl", "--ordered", "--table", "out.csv")
    usages = [own["response"]["body"]["usage"] for own in records()]
    whole_pages = (usages[0]["prompt_tokens"] - 1) // 16 * 16
    told = [own["prompt_tokens_details"]["cached_tokens"] for own in usages]
    assert told == [None, *[0] * 5, None, *[whole_pages] * 5]
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as table:
        assert {row["finish_reason"] for row in csv.DictReader(table)} <= {"length", "stop"}


def test_a_batch_begun_by_the_last_release_resumes(run):
    """That release dropped `user` from a line before it recorded the line's digest."""
    write_rows([line(0)])
    run("batch", "in.jsonl", "-o", "out.jsonl")
    [first] = records()
    write_rows([line(0, user="a", safety_identifier="b", prompt_cache_key="c"), line(1, user="a")])
    run("batch", "in.jsonl", "-o", "out.jsonl")
    assert records()[0] == first and [own["custom_id"] for own in records()] == ["0", "1"]
