"""A request's counted work and a step's budget, against the tokens that really go through the model."""

import asyncio

import pytest

import tiny
from tiltlm import AsyncEngine, Engine, Guidance, Lookahead, Request, RequestError, Steer
from tiltlm.async_engine import thread_of
from tiltlm.engine import core_of
from tiltlm_engine.core import CPU_PREFILL_TOKENS
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.requests.request import OPEN_ENDED, ServingLimits

AGAINST = "a " * 2000
LENGTH = len(tiny.tokenizer().encode(AGAINST))
GUIDED = {"prompt": "The lake", "n": 16, "controls": [Guidance(AGAINST)]}


def roomy(**options):
    return Engine.from_model(tiny.model(max_position_embeddings=4200), tiny.tokenizer(), **options)


@pytest.fixture
def tokens_a_step(monkeypatch):
    counts, forward = [], CausalLM.forward

    def counted(model, batch):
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

    monkeypatch.setattr(CausalLM, "forward", counted)
    monkeypatch.setattr("tiltlm_engine.runners.model_runner.MAX_TAPED_ROWS", 0)  # a replay would go uncounted
    return run


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize(("max_tokens", "max_batch"), [(1, 64), (3, 64), (3, 4)])
def test_a_second_prompt_is_shared_chunked_and_counted(max_tokens, max_batch, prefix_cache, tokens_a_step):
    engine = roomy(prefix_cache=prefix_cache, max_batch=max_batch)
    request = Request(**GUIDED, max_tokens=max_tokens, ignore_eos=True)
    counts = tokens_a_step(engine, request)
    assert max(counts) <= CPU_PREFILL_TOKENS + 2 * 16
    assert LENGTH < sum(counts) <= core_of(engine).prepare(request).work < LENGTH + 16 * (16 + 2 * max_tokens)
    assert bool(core_of(engine).scheduler.blocks.pool._evictable) == prefix_cache


def test_a_running_row_gets_a_token_in_every_step_of_that_prefill():
    engine = roomy()
    plain = engine.submit(Request("The road", max_tokens=50, ignore_eos=True))
    guided, chunks, steps = engine.submit(Request(**GUIDED, max_tokens=1)), [], 0
    while guided not in (chunk.handle for chunk in chunks):
        chunks, steps = engine.step(), steps + 1
        assert plain in (chunk.handle for chunk in chunks)
    assert steps > LENGTH // CPU_PREFILL_TOKENS


def test_a_second_prompt_is_cached_within_its_salt(tokens_a_step):
    engine = roomy()
    requests = [Request(**GUIDED | {"n": 1}, max_tokens=1, cache_salt=salt) for salt in ("a", "a", "b")]
    first, again, other = (sum(tokens_a_step(engine, request)) for request in requests)
    assert first == other > LENGTH and again < 24


def test_max_work_refuses_a_long_second_prompt():
    async def run():
        requests, terms = [Request(**GUIDED, max_tokens=1)], ServingLimits(max_work=LENGTH // 2)
        async with AsyncEngine(roomy()) as engine, thread_of(engine).running(requests, terms):
            pytest.fail("it was accepted")

    with pytest.raises(RequestError, match="token passes"):
        asyncio.run(run())


def test_an_open_ended_request_gets_what_the_second_prompt_leaves():
    limit = LENGTH + 600
    prepared = core_of(roomy()).prepare(Request(**GUIDED, max_tokens=OPEN_ENDED), ServingLimits(max_work=limit))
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
def test_other_requests_keep_to_the_budget_and_their_count(fields, tokens_a_step):
    engine, request = roomy(), Request(tiny.random_prompt(1500), max_tokens=3, **fields)
    counts = tokens_a_step(engine, request)
    assert max(counts) <= CPU_PREFILL_TOKENS + 16 and sum(counts) <= core_of(engine).prepare(request).work


@pytest.mark.parametrize("fields", [{"n": 8}, {"num_beams": 4}, {"n": 2, "prompt_logprobs": 0}])
def test_the_general_path_counts_each_prefill(fields):
    model, counts = tiny.model("opt"), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    engine, request = Engine.from_model(model, tiny.tokenizer()), Request([5] * 100, max_tokens=3, **fields)
    counts.clear()
    engine.generate(request)
    assert sum(counts) <= core_of(engine).prepare(request).work < 1.1 * sum(counts)
