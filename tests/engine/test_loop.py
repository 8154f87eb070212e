"""Batching, the cache, cancellation and failure."""

import math
import threading
from collections import Counter
from dataclasses import asdict, dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import Engine, LogitBias, Request, RequestError, StepControl


@pytest.fixture(scope="module", params=["gpt2", "gemma"])
def engine(request):
    return tiny.engine(request.param)


def tokens(completions):
    return [completion.token_ids for completion in completions]


def test_a_row_keeps_its_text_alone_together_and_reversed(engine):
    requests = [
        Request(tiny.random_prompt(3), seed=1, top_k=0, n=2),
        Request(tiny.random_prompt(200), seed=2, temperature=0.7, top_p=0.8, controls=[LogitBias({5: 2})]),
        Request("The lake", seed=3, top_k=100, frequency_penalty=1, max_tokens=9),
        Request("The lake", seed=-4, temperature=0, controls=[LogitBias({9: 1}), LogitBias({6: 3}, once=True)]),
    ]
    alone = [tokens(engine.generate(request)) for request in requests]
    assert tokens(engine.generate(requests)) == sum(alone, [])
    assert tokens(engine.generate(requests[::-1])) == sum(alone[::-1], [])
    assert alone[0][0] != alone[0][1]


def test_the_reported_seed_repeats_a_sample(engine):
    first, second = engine.generate(["The lake"] * 2)
    assert first.seed != second.seed
    assert engine.generate("The lake", seed=second.seed)[0].token_ids == second.token_ids


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_both_back_ends_give_the_same_text():
    pytest.importorskip("triton")
    fields = {"n": 2, "max_tokens": 4, "seed": 0, "controls": [LogitBias({5: 9, 6: 8}, once=True)]}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    texts = [tokens(tiny.engine(backend=name, device=device).generate("The", **fields)) for name in ("torch", "triton")]
    assert texts[0] == texts[1]


def test_samples_share_one_prefill_and_its_pages():
    prompt, fields = tiny.random_prompt(100), {"n": 20, "max_tokens": 5, "seed": 0, "ignore_eos": True}
    engine = tiny.engine()
    engine.submit(Request(prompt, **fields))
    engine.step(), engine.step()
    assert engine.stats().cache_bytes_used == (6 + 20) * tiny.BLOCK_BYTES
    tiny.drain(engine)
    assert engine.stats().prompt_tokens == 100 + 19  # a later sample runs only the last token
    assert tokens(tiny.engine(max_batch=3).generate(prompt, **fields)) == tokens(engine.generate(prompt, **fields))


def test_the_cache_follows_the_tokens_held():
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
def test_what_never_fits_is_refused(family):
    with pytest.raises(RequestError, match="cache_memory") as refusal:
        tiny.engine(family, cache_memory="20kB").generate("The lake", max_tokens=500)
    assert refusal.value.code == "too_long"


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 14), st.integers(1, 5), st.integers(0, 25)), max_size=8))
def test_any_traffic_ends_whole_within_a_small_cache(plan):
    tight, roomy = tiny.engine(cache_memory=5 * tiny.BLOCK_BYTES, max_batch=3), tiny.engine()
    requests = [Request(tiny.random_prompt(length), max_tokens=new, n=n, seed=0) for length, new, n, _ in plan]
    handles = [tight.submit(request) for request in requests]
    chunks = []
    for step in range(12):
        for handle, (*_, cancel_at) in zip(handles, plan, strict=True):
            if cancel_at == step:
                tight.cancel(handle)
        chunks += tight.step()
    chunks += tiny.drain(tight)
    finals = Counter((chunk.handle, chunk.index) for chunk in chunks if chunk.finish_reason)
    assert finals == {(handle, i): 1 for handle, r in zip(handles, requests, strict=True) for i in range(r.n)}
    expected = [tokens(roomy.generate(request)) for request in requests]
    for chunk in (chunk for chunk in chunks if chunk.completion):
        whole, drawn = expected[handles.index(chunk.handle)][chunk.index], chunk.completion.token_ids
        assert drawn == (whole[: len(drawn)] if chunk.finish_reason == "cancelled" else whole)
    assert tight.stats().cache_bytes_used == 0


@pytest.mark.parametrize("steps", range(5))  # queued, in prefill, decoding, and on its last step
def test_cancelling_frees_the_cache(engine, steps):
    threads = threading.active_count()
    handle = engine.submit(
        Request(tiny.random_prompt(600, seed=steps), n=3, max_tokens=5 - engine.fast_path, ignore_eos=True)
    )
    chunks = [chunk for _ in range(steps) for chunk in engine.step()]
    engine.cancel(handle)
    stats = engine.stats()
    assert (stats.cache_bytes_used, stats.running, stats.waiting) == (0, 0, 0) and threading.active_count() == threads
    finals = sorted((c.index, c.finish_reason) for c in chunks + tiny.drain(engine) if c.finish_reason)
    assert finals == [(index, "cancelled") for index in range(3)]


def test_a_row_of_nan_fails_alone_and_leaves_no_trace():
    model = tiny.model("llama")
    model.model.embed_tokens.weight.data[5] = math.nan
    engine = Engine.from_model(model, tiny.tokenizer())
    good = [Request([7 + row] * 30, seed=row, controls=[LogitBias({5: -math.inf})]) for row in range(6)]
    expected = tokens(engine.generate(good))
    failed, *others = engine.generate([Request([5] * 31, n=3), *good])
    assert failed.to_dict().keys() == {"id", "error"} and failed.error.code == "no_finite_score"
    assert tokens(others) == expected == tokens(engine.generate(good))


@dataclass(frozen=True)
class Brittle(StepControl):
    where: str

    def start(self, scope):
        self.break_if("start", scope.prompt == "bad")
        return scope.prompt

    def adjust(self, logits, rows):
        logits[:, 9] += 2
        self.break_if("adjust", any(row.state == "bad" and len(row.output_ids) == 2 for row in rows))
        return logits

    def advance(self, state, token):
        self.break_if("advance", state == "bad")
        return state

    def break_if(self, where, bad):
        if bad and where == self.where:
            raise KeyError(where)


@pytest.mark.parametrize("where", ["start", "adjust", "advance"])
def test_a_control_that_raises_fails_only_its_request(engine, where):
    fields = {"controls": [Brittle(where)], "seed": 0, "n": 2, "max_tokens": 6, "ignore_eos": True}
    *good, bad = engine.generate(["good", "bad"], **fields)
    assert bad.error.code == "control_failed" and where in bad.error.message
    assert tokens(good) == tokens(engine.generate("good", **fields)) and engine.stats().cache_bytes_used == 0


def test_a_model_that_raises_loses_its_batch_and_goes_on():
    model = tiny.model("gemma")
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: 1 / 0 if (ids[0] == 5).any() else None)
    engine = Engine.from_model(model, tiny.tokenizer(), max_batch=1)
    bad, good = engine.generate([[5], [6]], max_tokens=1)
    assert "ZeroDivisionError" in bad.error.message and len(good.token_ids) == 1


def test_many_distinct_biases_take_turns_in_the_table():
    requests = [Request("The", max_tokens=1 + t % 3, controls=[LogitBias({t: 99})]) for t in range(1, 90)]
    for rows in (5, 40):
        assert tokens(tiny.engine(max_batch=rows).generate(requests)) == [[t] * (1 + t % 3) for t in range(1, 90)]


def test_equal_controls_share_a_row_whatever_their_strength():
    engine = tiny.engine()
    for strength in range(1, 30):
        engine.submit(Request("The", ignore_eos=True, controls=[LogitBias({5: 0.1}, strength=strength)]))
    engine.step()
    assert engine.stats().bias_rows == 1


@torch.no_grad()
def test_penalties_bias_and_temperature_come_in_order():
    model, prompt = tiny.model(), tiny.random_prompt(5)
    fields = {"presence_penalty": 0.7, "frequency_penalty": 0.3, "temperature": 0.5, "top_k": 2, "logprobs": 0}
    [completion] = tiny.engine().generate(prompt, controls=[LogitBias({5: 7, 6: 7})], seed=0, **fields)
    output = completion.token_ids
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].double()
    logits[:, 5:7] += 7
    for step, (token, logprob) in enumerate(zip(output, completion.token_logprobs, strict=True)):
        for seen, count in Counter(output[:step]).items():
            logits[step, seen] -= 0.7 + 0.3 * count
        assert logprob == pytest.approx((logits[step] / 0.5).log_softmax(0)[token].item(), abs=1e-3)
    assert max(Counter(output).values()) > 2 and completion.logprobs == [[]] * len(output)


def test_when_eos_may_end_a_sample(engine):
    eager = {"controls": [LogitBias({0: 99})], "max_tokens": 6}
    [at_once], [later], [never] = (
        engine.generate("The", **eager, **x) for x in ({}, {"min_tokens": 3}, {"ignore_eos": True})
    )
    assert (at_once.token_ids, at_once.text, at_once.finish_reason) == ([0], "", "stop")
    assert later.token_ids.index(0) == 3 and later.finish_reason == "stop"
    assert (never.token_ids, never.finish_reason) == ([0] * 6, "length")


@pytest.mark.parametrize("eq", [True, False])
def test_unlike_step_controls_keep_to_their_own_rows(eq):
    @dataclass(frozen=True, eq=eq)
    class Force(StepControl):
        token: int

        def adjust(self, logits, rows):
            return logits.index_fill(1, torch.tensor(self.token), 1e4)

    requests = [Request([3], controls=[Force(token)], max_tokens=2) for token in (5, 6, 5)]
    assert [x.token_ids for x in tiny.engine().generate(requests)] == [[5, 5], [6, 6], [5, 5]]


def test_a_step_control_can_hand_on_a_changed_view():
    seen = []

    @dataclass(frozen=True)
    class Wrapping(StepControl):
        def adjust(self, logits, rows):
            seen.append(asdict(replace(rows[0], state="inner")))
            return logits

    [completion] = tiny.engine().generate([3, 4], controls=[Wrapping()], max_tokens=2, ignore_eos=True)
    assert seen[1] == {"prompt_ids": [3, 4], "output_ids": completion.token_ids[:1], "state": "inner"}
