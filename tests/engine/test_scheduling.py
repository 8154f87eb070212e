"""PPLM's budget, and requests that have no `max_tokens` of their own."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import PPLM, Request
from tiltlm_engine.requests.limits import Terms
from tiltlm_engine.scheduler import paged as promises
from tiltlm_engine.scheduler.share import PplmBudget

PAGE_BYTES = 2 * 16 * 2 * 32 * 4
SLOW = Request("The lake", controls=[PPLM(token_ids=[5], iterations=1)], seed=1, ignore_eos=True, max_tokens=6)
PLAIN = Request("The road", seed=2, ignore_eos=True, max_tokens=40)


def tokens_by_step(share, requests, **options):
    """The handles that each step served, on a clock where a step takes 1, or 10 with PPLM."""
    engine, now = tiny.engine(**options), [0]
    loop, steer = engine._loop, engine._loop.runner.steer

    def timed(rows, logits):
        now[0] += 10 if any(row.job.is_pplm for row in rows) else 1
        return steer(rows, logits)

    loop.budget, loop.runner.steer = PplmBudget(share, loop.settings.max_batch, lambda: now[0]), timed
    for request in requests:
        engine.submit(request)
    steps = []
    while engine.has_work:
        steps.append([chunk.handle for chunk in engine.step()])
    return steps


@pytest.mark.parametrize(("share", "turns"), [(1, [0, 1, 2, 3, 4, 5]), (0.5, [0, 11, 22, 33, 40, 41])])
def test_plain_rows_get_their_share_of_the_time(share, turns):
    steps = tokens_by_step(share, [SLOW, PLAIN])
    assert [step for step, handles in enumerate(steps) if 0 in handles] == turns
    assert all(1 in handles for handles in steps[:40])


@pytest.mark.parametrize(
    ("options", "iterations", "seated"), [({}, 1, 4), ({}, 20, 2), ({"cache_memory": 24 * PAGE_BYTES}, 1, 3)]
)
def test_a_plain_request_overtakes_pplm_past_its_share(options, iterations, seated):
    slow = dataclasses.replace(SLOW, controls=[PPLM(token_ids=[5], iterations=iterations)], max_tokens=2)
    steps = tokens_by_step(0.5, [slow] * 9 + [PLAIN], max_batch=8, **options)
    assert sorted(steps[0]) == [*range(seated), 9] and sum(map(len, steps)) == 9 * 2 + 40


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 3), st.sampled_from(["open", "open", "fixed", "pplm"])),
        min_size=2,
        max_size=4,
    ),
    st.integers(13, 16),
)
def test_a_crowded_cache_changes_no_text_and_ends_empty(shapes, pages):
    engine, jobs = tiny.engine(cache_memory=pages * PAGE_BYTES, max_batch=4), []
    engine._loop.budget = PplmBudget(0.25, 4)
    for seed, (length, n, kind) in enumerate(shapes):
        request = dataclasses.replace(
            SLOW if kind == "pplm" else PLAIN, prompt=tiny.random_prompt(length), n=n, seed=seed
        )
        jobs.append(engine._loop.prepare(request, Terms(to_the_end=kind == "open", max_work=length + 100 * n)))
        engine._loop.enqueue(jobs[-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(promises, "FIRST_INSTALMENT", 4)
        chunks = [chunk for _ in range(5000) if engine.has_work for chunk in engine.step()]
    done = sorted((chunk.handle, chunk.index, chunk.completion.token_ids) for chunk in chunks if chunk.completion)
    assert [ids for *_, ids in done] == [x.token_ids for x in tiny.engine().generate([job.request for job in jobs])]
    assert engine.stats().cache_bytes_used == 0


def test_open_ended_rows_run_together_and_make_way_when_they_grow():
    engine = tiny.engine(cache_memory=40 * PAGE_BYTES)
    jobs = [engine._loop.prepare(dataclasses.replace(PLAIN, prompt=[5]), Terms(to_the_end=True)) for _ in range(2)]
    for job in jobs:
        engine._loop.enqueue(job)
    chunks = engine.step()
    assert len(chunks) == 2 and jobs[0].request.max_tokens == 40 * 16
    first, second = (chunk.completion for chunk in tiny.drain(engine) if chunk.completion)
    assert first.token_ids == second.token_ids and len(first.token_ids) == 40 * 16
