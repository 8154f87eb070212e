"""The scheduler: PPLM's fair-share quota, admission and preemption."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import PPLM, LogitBias, Request
from tiltlm.engine import core_of
from tiltlm_engine.requests.request import OPEN_ENDED, ServingLimits

PPLM_REQUEST = Request("The lake", controls=[PPLM(token_ids=[5], iterations=1)], seed=1, ignore_eos=True, max_tokens=6)
PLAIN_REQUEST = Request("The road", seed=2, ignore_eos=True, max_tokens=40)


def handles_by_step(quota, requests, **options):
    """Returns the handles that got a token in each step, on a fake clock where a step takes 1, or 10 with PPLM."""
    engine, now = tiny.engine(**options), [0]
    core = core_of(engine)

    def tick(phase):
        now[0] += (phase == "model") * (10 if core.quota.step_started is not None else 1)

    core.quota.fraction, core.quota.clock, core.on_phase_end = quota, lambda: now[0], tick
    core.captures_sampling = False  # a step that is one tape has no phases
    for request in requests:
        engine.submit(request)
    steps = []
    while engine.has_work:
        steps.append([chunk.handle for chunk in engine.step()])
    return steps


@pytest.mark.parametrize(("quota", "pplm_steps"), [(1, [0, 1, 2, 3, 4, 5]), (0.5, [0, 11, 22, 33, 40, 41])])
def test_the_quota_limits_pplms_share_of_the_time(quota, pplm_steps):
    steps = handles_by_step(quota, [PPLM_REQUEST, PLAIN_REQUEST])
    assert [step for step, handles in enumerate(steps) if 0 in handles] == pplm_steps
    assert all(1 in handles for handles in steps[:40])


@pytest.mark.parametrize(
    ("options", "iterations", "admitted"), [({}, 1, 4), ({}, 20, 2), ({"cache_memory": 12 * tiny.BLOCK_BYTES}, 1, 3)]
)
def test_a_plain_request_overtakes_pplm_requests_that_are_over_quota(options, iterations, admitted):
    controls = [PPLM(token_ids=[5], iterations=iterations)]
    pplm_request = dataclasses.replace(PPLM_REQUEST, controls=controls, max_tokens=2)
    steps = handles_by_step(0.5, [pplm_request] * 9 + [PLAIN_REQUEST], max_batch=8, **options)
    assert sorted(steps[0]) == [*range(admitted), 9] and sum(map(len, steps)) == 9 * 2 + 40


def test_a_pplm_request_within_its_quota_keeps_its_place_during_a_pause():
    short = dataclasses.replace(PLAIN_REQUEST, max_tokens=3)
    steps = handles_by_step(0.5, [PPLM_REQUEST, PLAIN_REQUEST, short, short, PPLM_REQUEST] + [short] * 30, max_batch=4)
    first_step = next(step for step, handles in enumerate(steps) if 4 in handles)
    assert first_step == [step for step, handles in enumerate(steps) if 0 in handles][1]  # as the first pause ends
    assert 5 in steps[3]  # the other freed row is not held


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 3), st.sampled_from(["open", "open", "fixed", "pplm"])),
        min_size=2,
        max_size=4,
    ),
    st.integers(13, 16),
)
def test_a_small_cache_changes_no_tokens_and_ends_empty(shapes, num_blocks):
    engine, prepared = tiny.engine(cache_memory=num_blocks * tiny.BLOCK_BYTES, max_batch=4), []
    core = core_of(engine)
    core.quota.fraction = 0.25
    for seed, (length, n, kind) in enumerate(shapes):
        template = PPLM_REQUEST if kind == "pplm" else PLAIN_REQUEST
        request = dataclasses.replace(template, prompt=tiny.random_prompt(length), n=n, seed=seed)
        request = dataclasses.replace(request, max_tokens=OPEN_ENDED) if kind == "open" else request
        prepared.append(core.prepare(request, ServingLimits(max_work=length + 100 * n)))
        core.add_request(prepared[-1], core.outbox, streams=False)
    chunks = [chunk for _ in range(5000) if engine.has_work for chunk in engine.step()]
    finished = sorted((chunk.handle, chunk.index, chunk.completion.token_ids) for chunk in chunks if chunk.completion)
    assert [ids for *_, ids in finished] == [x.token_ids for x in tiny.engine().generate([x.params for x in prepared])]
    assert engine.stats().cache_bytes_used == 0


def test_open_ended_sequences_run_together_and_are_preempted_as_they_grow():
    engine = tiny.engine(cache_memory=40 * tiny.BLOCK_BYTES)
    core = core_of(engine)
    prepared = [core.prepare(dataclasses.replace(PLAIN_REQUEST, prompt=[5], max_tokens=OPEN_ENDED)) for _ in range(2)]
    for request in prepared:
        core.add_request(request, core.outbox, streams=True)
    chunks = engine.step()
    assert len(chunks) == 2 and prepared[0].params.max_tokens == 40 * 16
    first, second = (chunk.completion for chunk in tiny.drain(engine) if chunk.completion)
    assert first.token_ids == second.token_ids and len(first.token_ids) == 40 * 16


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_large_max_tokens_reserves_no_memory(family):
    """The cache holds two whole contexts."""
    engine = tiny.engine(family, cache_memory=2 * 64 * tiny.BLOCK_BYTES)
    favour_eos = [LogitBias({0: 2.5})] * (not engine.fast_path)  # the transformers runner is slow, so it stops sooner
    fields = {"max_tokens": 1000, "min_tokens": 140, "ignore_eos": not favour_eos, "controls": favour_eos}
    requests = [Request(tiny.random_prompt(6, k), seed=k, **fields) for k in range(16)]
    handles = [engine.submit(request) for request in requests]
    assert [chunk.handle for chunk in engine.step()] == handles
    output_ids = {chunk.handle: chunk.completion.token_ids for chunk in tiny.drain(engine) if chunk.completion}
    assert [output_ids[handle] for handle in handles] == [x.token_ids for x in tiny.engine(family).generate(requests)]
    assert engine.stats().preemptions and engine.stats().cache_bytes_used == 0


def test_the_youngest_is_preempted_and_new_arrivals_starve_no_request():
    engine = tiny.engine(cache_memory=8 * tiny.BLOCK_BYTES)
    oldest, second = (engine.submit(dataclasses.replace(PLAIN_REQUEST, max_tokens=120)) for _ in range(2))
    served = []
    for _ in range(200):
        engine.submit(dataclasses.replace(PLAIN_REQUEST, max_tokens=3))
        served.append({chunk.handle for chunk in engine.step()})
    assert all(oldest in handles for handles in served[:120]) and engine.stats().preemptions
    assert sum(second in handles for handles in served) == 120
