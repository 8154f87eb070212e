"""Guidance against transformers in float64, which runs both contexts anew for every token."""

import copy
import math
import random

import pytest
import torch

import tiny
from faults import check_blocks
from tiltlm import PPLM, Guidance, LogitBias, Request, RequestError, Steer
from tiltlm.engine import core_of
from vector_hooks import blocks, hooked

TURNS = [{"role": "user", "content": "Write about a key."}]
CONTROLS = [Guidance(), Guidance(tiny.TEXT[:150], 1.5, plausibility=0), Guidance(TURNS, -0.5), Guidance("a", 2)]


def request(controls, length, **fields):
    fields = {"max_tokens": 20, "ignore_eos": True, "seed": length, "logprobs": 20} | fields
    return Request(tiny.random_prompt(length), controls=controls, **fields)


def mixed(**fields):
    return [request([own], length, **fields) for own, length in zip(CONTROLS, [30, 2, 16, 1], strict=True)]


@torch.no_grad()
def assert_follows(model, asked, completion, slack=2e-3):
    model, tokenizer, (control, *steers) = copy.deepcopy(model).double(), tiny.tokenizer(), asked.controls
    against = control.against
    if not isinstance(against, str):
        against = tokenizer.apply_chat_template(list(against), add_generation_prompt=True, tokenize=False)

    def logprobs(start):
        return model(torch.tensor([[*start, *completion.token_ids]])).logits[0, len(start) - 1 : -1].log_softmax(1)

    with hooked(blocks(model), steers, len(asked.prompt)):
        p = logprobs(asked.prompt)
    scores = p + control.strength * (p - logprobs(tokenizer.encode(against) or [0]))
    scores[p.exp() < control.plausibility * p.exp().amax(1, keepdim=True)] = -math.inf
    for right, reported in zip(scores.log_softmax(1), completion.logprobs, strict=True):
        ids, values = map(list, zip(*reported, strict=True))
        assert values == pytest.approx(right[ids].tolist(), abs=slack)
        assert len(ids) == min(20, right.isfinite().sum())


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("family", "config"), [("gpt2", {}), ("mistral", {"sliding_window": 6})])
def test_a_mixed_batch_follows_the_formula(family, config, native, monkeypatch):
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 23)
    model, others = tiny.model(family, **config), [request([], 9), request([PPLM(token_ids=[5], iterations=1)], 4)]
    requests = [*mixed(n=2), request([CONTROLS[1], Steer(tiny.vector())], 7, n=2)]
    with tiny.native_loops(native):
        engine = tiny.on("cpu", model, cache_memory=200 * tiny.BLOCK_BYTES)
        for part in (cache := core_of(engine).runner.kv_cache).keys, cache.values:
            part.numpy()[:] = math.nan  # as an earlier row may leave a page
        completions = engine.generate(requests + others)
        assert [x.token_ids for x in completions[10:]] == [engine.generate(own)[0].token_ids for own in others]
    for completion in completions[:10]:
        assert_follows(model, requests[completion.id], completion)
    assert engine.stats().cache_bytes_used == 0


@pytest.mark.slow
@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_the_formula_holds_in_graphs(device):
    model, requests = (
        tiny.model("llama"),
        [*mixed(max_tokens=4)[:2], request([Guidance(), Steer(tiny.vector())], 15, max_tokens=4)],
    )
    engine = tiny.on(device, model)
    for own, completion in zip(requests, engine.generate(requests), strict=True):
        assert_follows(model, own, completion)
    assert [x.failure for x in core_of(engine).runner.graphs.events if "auxiliary" in x.name] == [None]


@pytest.mark.parametrize("seed", range(6))
def test_prompts_and_second_prompts_may_share_pages(seed, monkeypatch):
    """Both are cut from one text, so that each kind borrows pages that the other has yet to fill."""
    draw, model, text = random.Random(seed), tiny.model("llama"), tiny.tokenizer().encode(tiny.TEXT)
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", draw.choice([2, 16, 17, 40]))
    engine = tiny.on("cpu", model, cache_memory=draw.choice([12, 40]) * tiny.BLOCK_BYTES, prefix_cache=seed != 0)
    for part in (cache := core_of(engine).runner.kv_cache).keys, cache.values:
        part.numpy()[:] = math.nan
    requests, done = {}, []
    while len(requests) < 6 or engine.has_work:
        if len(requests) < 6 and draw.random() < 0.6:
            prompt, against = (text[: draw.choice([1, 2, 15, 16, 17, 32, 33, 34, 65])] for _ in range(2))
            controls = [Guidance(tiny.tokenizer().decode(against)), *[Steer(tiny.vector())] * draw.randrange(2)]
            own = Request(prompt, controls=controls, n=3, max_tokens=draw.choice([1, 18]), seed=0, logprobs=20)
            requests[engine.submit(own)] = own
        done += [chunk for chunk in engine.step() if chunk.completion]
        check_blocks(engine)
    assert len(done) == 18 and engine.stats().cache_bytes_used == 0
    for chunk in done:
        assert_follows(model, requests[chunk.handle], chunk.completion)


def test_a_preempted_row_keeps_its_tokens():
    engine, requests = tiny.engine(cache_memory=20 * tiny.BLOCK_BYTES), mixed(max_tokens=50)
    assert [x.token_ids for x in engine.generate(requests)] == [x.token_ids for x in tiny.engine().generate(requests)]
    assert engine.stats().preemptions


def test_with_no_strength_and_no_cut_it_is_plain_text():
    engine = tiny.engine(dtype="bfloat16")
    texts = [engine.generate("The", seed=1, controls=x)[0].text for x in ([], [Guidance("A", 0, plausibility=0)])]
    assert texts[0] == texts[1]


def test_a_ban_on_all_that_is_plausible_leaves_the_next_best():
    engine = tiny.engine()
    best, second = (x for x, _ in engine.generate("The", max_tokens=1, logprobs=2)[0].logprobs[0])
    controls = [Guidance(plausibility=1), LogitBias({best: -math.inf})]
    assert engine.generate("The", max_tokens=1, controls=controls)[0].token_ids == [second]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"against": 3}, "against"),
        ({"against": [{"role": "user"}]}, "against"),
        ({"against": "a " * 10**6}, "against"),
        ({"against": "a " * 1020}, "against"),
        ({"plausibility": 2}, "plausibility"),
    ],
)
def test_refusals_name_the_field(fields, field):
    with pytest.raises(RequestError) as caught:
        tiny.engine().generate("a", controls=[{"type": "guidance", **fields}])
    assert caught.value.field == field


def test_what_cannot_run_is_refused():
    with pytest.raises(RequestError, match="at most"):
        Request("a", controls=CONTROLS[:2])
    with pytest.raises(RequestError, match="cache"):
        tiny.engine(cache_memory=2 * tiny.BLOCK_BYTES).generate("a", max_tokens=2, controls=CONTROLS[1:2])
