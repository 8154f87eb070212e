"""Continuous batching: batch invariance, KV cache use, cancellation, and the isolation of failures."""

import math
import threading
from collections import Counter
from dataclasses import asdict, dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import LogitBias, Request, RequestError, StepControl


@pytest.fixture(scope="module", params=["gpt2", "gemma"])
def engine(request):
    return tiny.engine(request.param)


def token_ids_of(completions):
    return [completion.token_ids for completion in completions]


def test_a_requests_tokens_are_the_same_alone_batched_and_in_reverse_order(engine):
    requests = [
        Request(tiny.random_prompt(3), seed=1, top_k=0, n=2),
        Request(tiny.random_prompt(200), seed=2, temperature=0.7, top_p=0.8, controls=[LogitBias({5: 2})]),
        Request("The lake", seed=3, top_k=100, frequency_penalty=1, max_tokens=9),
        Request("The lake", seed=-4, temperature=0, controls=[LogitBias({9: 1}), LogitBias({6: 3}, once=True)]),
    ]
    alone = [token_ids_of(engine.generate(request)) for request in requests]
    assert token_ids_of(engine.generate(requests)) == sum(alone, [])
    assert token_ids_of(engine.generate(requests[::-1])) == sum(alone[::-1], [])
    assert alone[0][0] != alone[0][1]


def test_the_reported_seed_reproduces_a_completion(engine):
    first, second = engine.generate(["The lake"] * 2)
    assert first.seed != second.seed
    assert engine.generate("The lake", seed=second.seed)[0].token_ids == second.token_ids


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_the_torch_and_triton_backends_give_the_same_tokens():
    pytest.importorskip("triton")
    fields = {"n": 2, "max_tokens": 4, "seed": 0, "controls": [LogitBias({5: 9, 6: 8}, once=True)]}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_torch, on_triton = (tiny.engine(backend=name, device=device) for name in ("torch", "triton"))
    assert token_ids_of(on_torch.generate("The", **fields)) == token_ids_of(on_triton.generate("The", **fields))


def test_a_requests_sequences_share_one_prefill_and_its_kv_blocks():
    prompt, fields = tiny.random_prompt(100), {"n": 20, "max_tokens": 5, "seed": 0, "ignore_eos": True}
    engine = tiny.engine()
    engine.submit(Request(prompt, **fields))
    engine.step(), engine.step()
    assert engine.stats().cache_bytes_used == (6 + 20) * tiny.BLOCK_BYTES
    tiny.drain(engine)
    assert engine.stats().prompt_tokens == 100 + 19  # a later sequence runs only the last token
    expected = token_ids_of(engine.generate(prompt, **fields))
    assert token_ids_of(tiny.engine(max_batch=3).generate(prompt, **fields)) == expected


def test_cache_use_is_proportional_to_the_tokens_held():
    engine = tiny.engine()
    for length in [900] + [10] * 30:
        engine.submit(Request(tiny.random_prompt(length), max_tokens=100, ignore_eos=True))
    for _ in range(4):
        engine.step()
    assert engine.stats().running == 31 and engine.stats().cache_bytes_used == (57 + 30) * tiny.BLOCK_BYTES


def test_a_request_joins_a_running_batch():
    engine = tiny.engine()
    long = engine.submit(Request("The road", max_tokens=50, ignore_eos=True))
    engine.step()
    short = engine.submit(Request("The lake", max_tokens=1))
    assert {chunk.handle: bool(chunk.finish_reason) for chunk in engine.step()} == {long: False, short: True}


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_a_request_too_long_for_the_cache_is_refused(family):
    with pytest.raises(RequestError, match="cache_memory") as excinfo:
        tiny.engine(family, cache_memory="20kB").generate("The lake", max_tokens=500)
    assert excinfo.value.code == "too_long"


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 14), st.integers(1, 5), st.integers(0, 25)), max_size=8))
def test_random_requests_and_cancellations_finish_correctly_in_a_small_cache(plan):
    small, reference = tiny.engine(cache_memory=5 * tiny.BLOCK_BYTES, max_batch=3), tiny.engine()
    requests = [Request(tiny.random_prompt(length), max_tokens=count, n=n, seed=0) for length, count, n, _ in plan]
    handles = [small.submit(request) for request in requests]
    chunks = []
    for step in range(12):
        for handle, (*_, cancel_at) in zip(handles, plan, strict=True):
            if cancel_at == step:
                small.cancel(handle)
        chunks += small.step()
    chunks += tiny.drain(small)
    finals = Counter((chunk.handle, chunk.index) for chunk in chunks if chunk.finish_reason)
    assert finals == {(handle, i): 1 for handle, r in zip(handles, requests, strict=True) for i in range(r.n)}
    expected = [token_ids_of(reference.generate(request)) for request in requests]
    for chunk in (chunk for chunk in chunks if chunk.completion):
        expected_ids, actual_ids = expected[handles.index(chunk.handle)][chunk.index], chunk.completion.token_ids
        assert actual_ids == (expected_ids[: len(actual_ids)] if chunk.finish_reason == "cancelled" else expected_ids)
    assert small.stats().cache_bytes_used == 0


@pytest.mark.parametrize("steps", range(5))  # queued, in prefill, decoding, and on its last step
def test_cancelling_frees_the_cache(engine, steps):
    threads = threading.active_count()
    prompt = tiny.random_prompt(600, seed=steps)
    handle = engine.submit(Request(prompt, n=3, max_tokens=5 - engine.fast_path, ignore_eos=True))
    chunks = [chunk for _ in range(steps) for chunk in engine.step()]
    engine.cancel(handle)
    stats = engine.stats()
    assert (stats.cache_bytes_used, stats.running, stats.waiting) == (0, 0, 0) and threading.active_count() == threads
    finals = sorted((c.index, c.finish_reason) for c in chunks + tiny.drain(engine) if c.finish_reason)
    assert finals == [(index, "cancelled") for index in range(3)]


def test_nan_logits_fail_only_their_request():
    model = tiny.model("llama")
    model.model.embed_tokens.weight.data[5] = math.nan
    engine = tiny.engine_for(model)
    good = [Request([7 + row] * 30, seed=row, controls=[LogitBias({5: -math.inf})]) for row in range(6)]
    expected = token_ids_of(engine.generate(good))
    failed, *others = engine.generate([Request([5] * 31, n=3), *good])
    assert failed.to_dict().keys() == {"id", "error"} and failed.error.code == "no_finite_score"
    assert token_ids_of(others) == expected == token_ids_of(engine.generate(good))


@dataclass(frozen=True)
class RaisesOnBadPrompt(StepControl):
    where: str

    def start(self, scope):
        self.raise_if("start", scope.prompt == "bad")
        return scope.prompt

    def adjust(self, logits, rows):
        logits[:, 9] += 2
        self.raise_if("adjust", any(row.state == "bad" and len(row.output_ids) == 2 for row in rows))
        return logits

    def advance(self, state, token):
        self.raise_if("advance", state == "bad")
        return state

    def raise_if(self, where, bad):
        if bad and where == self.where:
            raise KeyError(where)


@pytest.mark.parametrize("where", ["start", "adjust", "advance"])
def test_a_control_that_raises_fails_only_its_request(engine, where):
    fields = {"controls": [RaisesOnBadPrompt(where)], "seed": 0, "n": 2, "max_tokens": 6, "ignore_eos": True}
    *good, bad = engine.generate(["good", "bad"], **fields)
    assert bad.error.code == "control_failed" and where in bad.error.message
    assert token_ids_of(good) == token_ids_of(engine.generate("good", **fields))
    assert engine.stats().cache_bytes_used == 0


def test_a_model_that_raises_fails_its_batch_and_the_engine_continues():
    model = tiny.model("gemma")
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: 1 / 0 if (ids[0] == 5).any() else None)
    engine = tiny.engine_for(model, max_batch=1)
    bad, good = engine.generate([[5], [6]], max_tokens=1)
    assert "ZeroDivisionError" in bad.error.message and len(good.token_ids) == 1


def test_many_distinct_biases_reuse_the_rows_of_the_bias_table():
    requests = [Request("The", max_tokens=1 + t % 3, controls=[LogitBias({t: 99})]) for t in range(1, 90)]
    for max_batch in (5, 40):
        completions = tiny.engine(max_batch=max_batch).generate(requests)
        assert token_ids_of(completions) == [[t] * (1 + t % 3) for t in range(1, 90)]


def test_equal_controls_share_a_bias_row_whatever_their_strength():
    engine = tiny.engine()
    for strength in range(1, 30):
        engine.submit(Request("The", ignore_eos=True, controls=[LogitBias({5: 0.1}, strength=strength)]))
    engine.step()
    assert engine.stats().bias_rows == 1


@torch.no_grad()
def test_penalties_bias_and_temperature_apply_in_order():
    model, prompt = tiny.model(), tiny.random_prompt(5)
    fields = {"presence_penalty": 0.7, "frequency_penalty": 0.3, "temperature": 0.5, "top_k": 2, "logprobs": 0}
    [completion] = tiny.engine().generate(prompt, controls=[LogitBias({5: 7, 6: 7})], seed=0, **fields)
    output = completion.token_ids
    logits = tiny.output_logits(model, prompt, output).double()
    logits[:, 5:7] += 7
    for step, (token, logprob) in enumerate(zip(output, completion.token_logprobs, strict=True)):
        for seen, count in Counter(output[:step]).items():
            logits[step, seen] -= 0.7 + 0.3 * count
        assert logprob == pytest.approx((logits[step] / 0.5).log_softmax(0)[token].item(), abs=1e-3)
    assert max(Counter(output).values()) > 2 and completion.logprobs == [[]] * len(output)


def test_min_tokens_and_ignore_eos_delay_or_ignore_eos(engine):
    favour_eos = {"controls": [LogitBias({0: 99})], "max_tokens": 6}
    [at_once] = engine.generate("The", **favour_eos)
    [later] = engine.generate("The", min_tokens=3, **favour_eos)
    [never] = engine.generate("The", ignore_eos=True, **favour_eos)
    assert (at_once.token_ids, at_once.text, at_once.finish_reason) == ([0], "", "stop")
    assert later.token_ids.index(0) == 3 and later.finish_reason == "stop"
    assert (never.token_ids, never.finish_reason) == ([0] * 6, "length")


@pytest.mark.parametrize("eq", [True, False])
def test_different_step_controls_affect_only_their_rows(eq):
    @dataclass(frozen=True, eq=eq)
    class Force(StepControl):
        token: int

        def adjust(self, logits, rows):
            return logits.index_fill(1, torch.tensor(self.token), 1e4)

    requests = [Request([3], controls=[Force(token)], max_tokens=2) for token in (5, 6, 5)]
    assert [x.token_ids for x in tiny.engine().generate(requests)] == [[5, 5], [6, 6], [5, 5]]


def test_a_step_controls_row_works_with_dataclasses_replace():
    seen = []

    @dataclass(frozen=True)
    class Wrapping(StepControl):
        def adjust(self, logits, rows):
            seen.append(asdict(replace(rows[0], state="inner")))
            return logits

    [completion] = tiny.engine().generate([3, 4], controls=[Wrapping()], max_tokens=2, ignore_eos=True)
    assert seen[1] == {"prompt_ids": [3, 4], "output_ids": completion.token_ids[:1], "state": "inner"}
