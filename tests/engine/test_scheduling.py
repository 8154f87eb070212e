"""PPLM's share, admission and preemption."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import PPLM, LogitBias, Request
from tiltlm.engine import core_of
from tiltlm_engine.requests.request import OPEN_ENDED, ServingLimits

SLOW = Request("The lake", controls=[PPLM(token_ids=[5], iterations=1)], seed=1, ignore_eos=True, max_tokens=6)
PLAIN = Request("The road", seed=2, ignore_eos=True, max_tokens=40)


def tokens_by_step(share, requests, **options):
    """The handles that each step served, on a clock where a step takes 1, or 10 with PPLM."""
    engine, now = tiny.engine(**options), [0]
    core = core_of(engine)

    def tick(part):
        now[0] += (part == "model") * (10 if core.quota.step_started is not None else 1)

    core.quota.fraction, core.quota.clock, core.on_phase_end = share, lambda: now[0], tick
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
    ("options", "iterations", "admitted"), [({}, 1, 4), ({}, 20, 2), ({"cache_memory": 12 * tiny.BLOCK_BYTES}, 1, 3)]
)
def test_a_plain_request_overtakes_pplm_past_its_share(options, iterations, admitted):
    slow = dataclasses.replace(SLOW, controls=[PPLM(token_ids=[5], iterations=iterations)], max_tokens=2)
    steps = tokens_by_step(0.5, [slow] * 9 + [PLAIN], max_batch=8, **options)
    assert sorted(steps[0]) == [*range(admitted), 9] and sum(map(len, steps)) == 9 * 2 + 40


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 3), st.sampled_from(["open", "open", "fixed", "pplm"])),
        min_size=2,
        max_size=4,
    ),
    st.integers(13, 16),
)
def test_a_crowded_cache_changes_no_text_and_ends_empty(shapes, pages):
    engine, prepared = tiny.engine(cache_memory=pages * tiny.BLOCK_BYTES, max_batch=4), []
    core = core_of(engine)
    core.quota.fraction = 0.25
    for seed, (length, n, kind) in enumerate(shapes):
        request = dataclasses.replace(
            SLOW if kind == "pplm" else PLAIN, prompt=tiny.random_prompt(length), n=n, seed=seed
        )
        request = dataclasses.replace(request, max_tokens=OPEN_ENDED) if kind == "open" else request
        prepared.append(core.prepare(request, ServingLimits(max_work=length + 100 * n)))
        core.add_request(prepared[-1], core.outbox, streams=False)
    chunks = [chunk for _ in range(5000) if engine.has_work for chunk in engine.step()]
    done = sorted((chunk.handle, chunk.index, chunk.completion.token_ids) for chunk in chunks if chunk.completion)
    assert [ids for *_, ids in done] == [x.token_ids for x in tiny.engine().generate([own.params for own in prepared])]
    assert engine.stats().cache_bytes_used == 0


def test_open_ended_rows_run_together_and_make_way_when_they_grow():
    engine = tiny.engine(cache_memory=40 * tiny.BLOCK_BYTES)
    core = core_of(engine)
    prepared = [core.prepare(dataclasses.replace(PLAIN, prompt=[5], max_tokens=OPEN_ENDED)) for _ in range(2)]
    for own in prepared:
        core.add_request(own, core.outbox, streams=True)
    chunks = engine.step()
    assert len(chunks) == 2 and prepared[0].params.max_tokens == 40 * 16
    first, second = (chunk.completion for chunk in tiny.drain(engine) if chunk.completion)
    assert first.token_ids == second.token_ids and len(first.token_ids) == 40 * 16


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_large_max_tokens_holds_no_memory(family):
    """The cache holds two whole contexts."""
    engine = tiny.engine(family, cache_memory=2 * 64 * tiny.BLOCK_BYTES)
    ending = [LogitBias({0: 2.5})] * (not engine.fast_path)  # the general path is slow, so its samples end sooner
    requests = [
        Request(
            tiny.random_prompt(6, k), seed=k, max_tokens=1000, min_tokens=140, ignore_eos=not ending, controls=ending
        )
        for k in range(16)
    ]
    handles = [engine.submit(request) for request in requests]
    assert [chunk.handle for chunk in engine.step()] == handles
    ended = {chunk.handle: chunk.completion.token_ids for chunk in tiny.drain(engine) if chunk.completion}
    assert [ended[handle] for handle in handles] == [x.token_ids for x in tiny.engine(family).generate(requests)]
    assert engine.stats().preemptions and engine.stats().cache_bytes_used == 0


def test_the_youngest_makes_way_and_a_stream_of_newcomers_starves_nobody():
    engine = tiny.engine(cache_memory=8 * tiny.BLOCK_BYTES)
    oldest, second = (engine.submit(dataclasses.replace(PLAIN, max_tokens=120)) for _ in range(2))
    served = []
    for _ in range(200):
        engine.submit(dataclasses.replace(PLAIN, max_tokens=3))
        served.append({chunk.handle for chunk in engine.step()})
    assert all(oldest in handles for handles in served[:120]) and engine.stats().preemptions
    assert sum(second in handles for handles in served) == 120
