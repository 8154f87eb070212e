"""Tests that the prefix cache leaks nothing of one tenant's prompts to another."""

import csv
import itertools
from pathlib import Path

import openai
import pytest

import tiny
from batches import read_records, write_rows
from http_load import idle_metrics
from live_server import run_server

TENANT_FIELDS = "user", "safety_identifier", "prompt_cache_key", "cache_salt"
TEXT = tiny.TEXT[:300]
NAMES = (f"client {number}" for number in itertools.count())


@pytest.fixture(scope="module")
def server():
    with run_server() as running:
        yield running


def usage(server, route="completions", stream=False, **tenant):
    options = {"model": "tiny", "max_tokens": 1, "extra_body": tenant}
    options |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    if route == "chat":
        reply = server.client.chat.completions.create(messages=[{"role": "user", "content": TEXT}], **options)
    else:
        scoring = {"echo": True, "max_tokens": 0} if route == "scoring" else {}
        reply = server.client.completions.create(prompt=TEXT, **options | scoring)
    return (list(reply)[-1] if stream else reply).usage


def cache_hits(server, *mode, **tenant):
    """Sends a request, and returns its cached tokens as the response reports them and as the engine counts them."""
    server.wait_until_idle()
    before = server.engine.stats().cached_tokens
    reported = usage(server, *mode, **tenant).prompt_tokens_details.cached_tokens
    server.wait_until_idle()
    return reported, server.engine.stats().cached_tokens - before


@pytest.mark.parametrize("field", TENANT_FIELDS)
@pytest.mark.parametrize("mode", list(itertools.product(["completions", "chat"], [False, True])))
def test_each_field_isolates_cached_blocks(server, field, mode):
    usage(server, *mode)
    first, second = ({field: next(NAMES)} for _ in range(2))
    assert cache_hits(server, *mode, **first) == cache_hits(server, *mode, **second) == (0, 0)
    reported, counted = cache_hits(server, *mode, **first)
    assert reported == counted >= 32


def test_a_tenant_is_all_of_its_fields(server):
    a, b = next(NAMES), next(NAMES)
    tenants = [{field: a} for field in TENANT_FIELDS] + [{"user": a, "cache_salt": salt} for salt in (a, b)]
    tenants += [{"user": a + b}, {"user": 0}, {"cache_salt": f'{{"user": "{a}"}}'}]
    assert [cache_hits(server, **tenant) for tenant in tenants] == [(0, 0)] * len(tenants)
    assert all(cache_hits(server, **dict(reversed(tenant.items())))[0] for tenant in tenants)
    with pytest.raises(openai.BadRequestError) as error:
        usage(server, user=["a"])
    assert error.value.param == "user"


@pytest.mark.parametrize("mode", list(itertools.product(["completions", "chat"], [False, True])))
def test_requests_without_a_tenant_share_blocks_and_report_no_hits(server, mode):
    usage(server, *mode)
    for tenant in ({}, dict.fromkeys(TENANT_FIELDS), dict.fromkeys(TENANT_FIELDS, "")):
        reported, counted = cache_hits(server, *mode, **tenant)
        assert reported is None and counted >= 32


def test_a_scored_prompt_stays_with_its_tenant(server):
    first, second = next(NAMES), next(NAMES)
    assert cache_hits(server, "scoring", user=first) == cache_hits(server, user=second) == (0, 0)
    assert cache_hits(server, "scoring")[0] is None and cache_hits(server, user=first)[0] >= 32


def test_the_metrics_reveal_no_more_than_the_responses(server):
    def metric_deltas(**tenant):
        before, reported, after = idle_metrics(server.port), usage(server, **tenant), idle_metrics(server.port)
        counts = [after[name] - before[name] for name in ("tiltlm_prompt_tokens_total", "tiltlm_cached_tokens_total")]
        assert counts == [reported.prompt_tokens, reported.prompt_tokens_details.cached_tokens or 0]
        return counts

    name = next(NAMES)
    assert metric_deltas() == metric_deltas() == metric_deltas(user=name) != metric_deltas(user=name)


def batch_line(number, **tenant):
    return {"custom_id": str(number), "url": "/v1/completions", "body": {"prompt": TEXT, "max_tokens": 1, **tenant}}


def test_a_batch_file_keeps_its_users_apart(run):
    tenants = [{}, *({field: "a"} for field in TENANT_FIELDS), {"user": "b"}] * 2
    write_rows(batch_line(number, **tenant) for number, tenant in enumerate(tenants))
    run("batch", "in.jsonl", "-o", "out.jsonl", "--ordered", "--table", "out.csv")
    usages = [record["response"]["body"]["usage"] for record in read_records()]
    full_block_tokens = (usages[0]["prompt_tokens"] - 1) // 16 * 16
    reported = [counts["prompt_tokens_details"]["cached_tokens"] for counts in usages]
    assert reported == [None, *[0] * 5, None, *[full_block_tokens] * 5]
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as table:
        assert {row["finish_reason"] for row in csv.DictReader(table)} <= {"length", "stop"}


def test_a_batch_begun_by_the_last_release_resumes(run):
    """That release dropped `user` from a line before it recorded the line's digest."""
    write_rows([batch_line(0)])
    run("batch", "in.jsonl", "-o", "out.jsonl")
    [first] = read_records()
    write_rows([batch_line(0, user="a", safety_identifier="b", prompt_cache_key="c"), batch_line(1, user="a")])
    run("batch", "in.jsonl", "-o", "out.jsonl")
    assert read_records()[0] == first and [record["custom_id"] for record in read_records()] == ["0", "1"]
