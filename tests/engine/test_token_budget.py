"""A request's counted work and a step's token budget, against the tokens that go through the model."""

import asyncio

import pytest

import tiny
from tiltlm import AsyncEngine, Guidance, Lookahead, Request, RequestError, Steer
from tiltlm.async_engine import thread_of
from tiltlm.engine import core_of
from tiltlm_engine.core import CPU_PREFILL_TOKENS
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.requests.request import OPEN_ENDED, ServingLimits

AGAINST = "a " * 2000
AGAINST_LEN = len(tiny.tokenizer().encode(AGAINST))
GUIDED = {"prompt": "The lake", "n": 16, "controls": [Guidance(AGAINST)]}


def long_context_engine(**options):
    return tiny.engine_for(tiny.model(max_position_embeddings=4200), **options)


@pytest.fixture
def count_step_tokens(monkeypatch):
    """Returns a function that runs requests on an engine, and gives the number of tokens in each step."""
    counts, forward = [], CausalLM.forward

    def counting_forward(model, batch):
        counts[-1] += len(batch.input_ids)
        return forward(model, batch)

    def run(engine, *requests):
        for request in requests:
            engine.submit(request)
        counts.clear()
        while engine.has_work:
            counts.append(0)
            assert not any(chunk.error for chunk in engine.step())
        return counts.copy()

    monkeypatch.setattr(CausalLM, "forward", counting_forward)
    monkeypatch.setattr("tiltlm_engine.runners.model_runner.MAX_TAPED_ROWS", 0)  # a replay would go uncounted
    return run


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize(("max_tokens", "max_batch"), [(1, 64), (3, 64), (3, 4)])
def test_an_auxiliary_prompt_is_shared_chunked_and_counted(max_tokens, max_batch, prefix_cache, count_step_tokens):
    engine = long_context_engine(prefix_cache=prefix_cache, max_batch=max_batch)
    request = Request(**GUIDED, max_tokens=max_tokens, ignore_eos=True)
    counts = count_step_tokens(engine, request)
    assert max(counts) <= CPU_PREFILL_TOKENS + 2 * 16
    assert AGAINST_LEN < sum(counts) <= core_of(engine).prepare(request).work < AGAINST_LEN + 16 * (16 + 2 * max_tokens)
    assert bool(core_of(engine).scheduler.blocks.pool._evictable) == prefix_cache


def test_a_decoding_sequence_gets_a_token_in_every_step_of_an_auxiliary_prefill():
    engine = long_context_engine()
    plain = engine.submit(Request("The road", max_tokens=50, ignore_eos=True))
    guided, chunks, steps = engine.submit(Request(**GUIDED, max_tokens=1)), [], 0
    while guided not in (chunk.handle for chunk in chunks):
        chunks, steps = engine.step(), steps + 1
        assert plain in (chunk.handle for chunk in chunks)
    assert steps > AGAINST_LEN // CPU_PREFILL_TOKENS


def test_an_auxiliary_prompt_is_cached_within_its_salt(count_step_tokens):
    engine = long_context_engine()
    requests = [Request(**GUIDED | {"n": 1}, max_tokens=1, cache_salt=salt) for salt in ("a", "a", "b")]
    first, again, other = (sum(count_step_tokens(engine, request)) for request in requests)
    assert first == other > AGAINST_LEN and again < 24


def test_max_work_refuses_a_long_auxiliary_prompt():
    async def run():
        requests, limits = [Request(**GUIDED, max_tokens=1)], ServingLimits(max_work=AGAINST_LEN // 2)
        async with AsyncEngine(long_context_engine()) as engine, thread_of(engine).submit(requests, limits):
            pytest.fail("it was accepted")

    with pytest.raises(RequestError, match="token passes"):
        asyncio.run(run())


def test_an_open_ended_request_gets_the_work_that_the_auxiliary_prompt_leaves():
    limit = AGAINST_LEN + 600
    request = Request(**GUIDED, max_tokens=OPEN_ENDED)
    prepared = core_of(long_context_engine()).prepare(request, ServingLimits(max_work=limit))
    assert limit - 2 * 16 < prepared.work <= limit


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": 0, "controls": [Steer(tiny.vector(), positions="all")]},
        {"n": 4},
        {"num_beams": 4},
        {"controls": [Lookahead(head=tiny.head(), label=0)]},
    ],
)
def test_other_requests_stay_within_the_token_budget_and_their_counted_work(fields, count_step_tokens):
    engine, request = long_context_engine(), Request(tiny.random_prompt(1500), max_tokens=3, **fields)
    counts = count_step_tokens(engine, request)
    assert max(counts) <= CPU_PREFILL_TOKENS + 16 and sum(counts) <= core_of(engine).prepare(request).work


@pytest.mark.parametrize("fields", [{"n": 8}, {"num_beams": 4}, {"n": 2, "prompt_logprobs": 0}])
def test_the_transformers_runner_counts_each_prefill(fields):
    model, counts = tiny.model("opt"), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    engine, request = tiny.engine_for(model), Request([5] * 100, max_tokens=3, **fields)
    counts.clear()
    engine.generate(request)
    assert sum(counts) <= core_of(engine).prepare(request).work < 1.1 * sum(counts)
