"""Look-ahead against transformers in float64, run anew for every candidate."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm import PPLM, LogitBias, Lookahead, Request, RequestError, Valence
from tiltlm.engine import core_of

HEAD, OTHER_HEAD = tiny.head(), tiny.head(("a", "b", "c"), seed=1)
CONTROLS = [
    Lookahead(head=HEAD, label=1, strength=1, softness=1),
    Lookahead(head=OTHER_HEAD, label=2, strength=0.3, candidates=3, cutoff=0),
    Lookahead(head=HEAD, label=0, strength=0.5, candidates=20, cutoff=0.4),
    Lookahead(head=HEAD, label=0, candidates=1),
]


def request(controls, length, **fields):
    fields = {"max_tokens": 5, "ignore_eos": True, "seed": length, "logprobs": 20} | fields
    return Request(tiny.random_prompt(length), controls=controls, **fields)


@torch.no_grad()
def assert_follows(model, prompt, control, completion, bias=0.0, temperature=1.0, first_judged=0, others=()):
    model, tokens = copy.deepcopy(model).double(), list(prompt)
    for token, reported in zip(completion.token_ids, completion.logprobs, strict=True):
        logits = model(torch.tensor([tokens])).logits[0, -1] + bias
        for place in range(len(prompt), len(tokens) - 1):
            logits[tokens[place + 1]] -= control.pair_penalty * (tokens[place] == tokens[-1])
        scores, ids = logits.topk(control.candidates)
        likely = ((scores - scores[0]) / max(temperature, 1)).exp() >= control.cutoff
        scores, ids = scores[likely], ids[likely].tolist()
        states = model.base_model(torch.tensor([[*tokens, own] for own in ids])).last_hidden_state[:, first_judged:]
        means = torch.stack([own[: len(own) - (last == 0)].mean(0) for own, last in zip(states, ids, strict=True)])
        for own in (control, *others):
            verdicts = F.linear(means, own.head.weight.double(), own.head.bias.double())
            verdicts = own.softness * (verdicts / own.softness).log_softmax(1)
            scores = scores + own.strength * states.shape[1] * verdicts[:, own.label]
        expected = (scores / temperature).log_softmax(0)
        assert dict(reported) == pytest.approx(dict(zip(ids, expected.tolist(), strict=True)), abs=2e-3)
        assert token in ids
        tokens.append(token)


@pytest.mark.parametrize("device", ["cpu", tiny.CUDA], indirect=True)
@pytest.mark.parametrize(
    ("family", "config"), [("gpt2", {}), ("llama", {}), ("mistral", {"sliding_window": 6}), *tiny.UNLIKE_LLAMA]
)
def test_a_mixed_batch_follows_the_formula(family, config, device):
    model = tiny.model(family, **config)
    engine = tiny.on(device, model)
    requests = [request([control], length, n=2) for control, length in zip(CONTROLS, [14, 1, 70, 5], strict=True)]
    others = [request([], 9), request([PPLM(token_ids=[5])], 4)]
    completions = engine.generate(requests + others)
    for completion in completions[:8]:
        assert_follows(model, requests[completion.id].prompt, CONTROLS[completion.id], completion)
    assert [x.token_ids for x in completions[8:]] == [engine.generate(own)[0].token_ids for own in others]
    assert [x.label for x in completions[:4:2]] == ["positive", "c"] and engine.stats().cache_bytes_used == 0


@pytest.mark.parametrize("device", [tiny.REPLAYED], indirect=True)
def test_the_formula_holds_in_replayed_triton_kernels(device):
    model = tiny.model("mistral", sliding_window=6)
    requests = [request([x], length, max_tokens=3) for x, length in zip(CONTROLS, [14, 1, 31, 5], strict=True)]
    for own, completion in zip(requests, tiny.on(device, model).generate(requests), strict=True):
        assert_follows(model, own.prompt, own.controls[0], completion)


def test_several_heads_add_up_over_the_first_ones_candidates():
    mixes = [CONTROLS[:2], CONTROLS[2:3], CONTROLS[1:]]
    requests = [request(own, 5 + place) for place, own in enumerate(mixes)]
    for own, completion in zip(requests, tiny.engine().generate(requests), strict=True):
        assert_follows(tiny.model(), own.prompt, own.controls[0], completion, others=own.controls[1:])


def test_the_formula_holds_without_the_c_loops():
    with tiny.native_loops(False):
        test_a_mixed_batch_follows_the_formula("mistral", {"sliding_window": 6}, "cpu")


def test_a_pair_costs_more_each_time_that_it_comes():
    bias, engine = torch.zeros(len(tiny.tokenizer())), tiny.engine()
    bias[[7, 8]] = 12.0
    controls = [Lookahead(head=HEAD, label=1, strength=0.3, pair_penalty=penalty) for penalty in (0, 1, 6)]
    requests = [request([control, LogitBias({7: 12, 8: 12})], 4, max_tokens=20) for control in controls]
    completions = engine.generate(requests)
    for own, completion in zip(requests, completions, strict=True):
        assert_follows(tiny.model(), own.prompt, own.controls[0], completion, bias)
    assert len(set(completions[0].token_ids)) <= 2 < len(set(completions[2].token_ids))


def test_a_bias_chooses_the_candidates_and_the_end_is_judged_as_the_text_stands():
    bias = torch.zeros(len(tiny.tokenizer()))
    bias[[0, 7]] = torch.tensor([4.0, 3.0])
    own = request([CONTROLS[0], LogitBias({0: 4, 7: 3})], 6, temperature=1.5)
    [completion] = tiny.engine().generate(own)
    assert any(0 in dict(step) for step in completion.logprobs)
    assert_follows(tiny.model(), own.prompt, CONTROLS[0], completion, bias, 1.5)


def test_in_chat_the_head_judges_the_reply_alone():
    messages = [{"role": "user", "content": "The lake"}]
    [reply] = tiny.engine().generate(messages=messages, controls=CONTROLS[1:2], max_tokens=5, logprobs=5, seed=0)
    prompt = tiny.tokenizer().encode(reply.prompt)
    assert_follows(tiny.model(), prompt, CONTROLS[1], reply, first_judged=len(prompt))


def test_each_token_takes_one_pass(monkeypatch):
    engine, passes = tiny.engine(), []
    model, forward = core_of(engine).runner.model, core_of(engine).runner.model.forward
    monkeypatch.setattr(model, "forward", lambda batch: passes.append(len(batch.input_ids)) or forward(batch))
    engine.generate(request([CONTROLS[1], Valence("positive", lexicon=tiny.lexicon()[0])], 8, n=1))
    assert passes == [8, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_close(dtype):
    own = request([Lookahead(head=HEAD, label=1, strength=0.2, candidates=20, cutoff=0)], 6, max_tokens=1)
    exact, half = (dict(tiny.engine(dtype=kind).generate(own)[0].logprobs[0]) for kind in ("float32", dtype))
    assert len(both := exact.keys() & half.keys()) > 17 and max(abs(exact[x] - half[x]) for x in both) < 0.3


def test_cancelling_and_failing_free_the_cache():
    engine = tiny.engine()
    handle = engine.submit(request(CONTROLS[:1], 15, n=3))
    engine.submit(request([CONTROLS[0], tiny.Script((5,) * 5), LogitBias({5: -math.inf})], 3))
    chunks = engine.step() + engine.step()
    engine.cancel(handle)
    ends = [chunk.finish_reason for chunk in chunks + tiny.drain(engine) if chunk.finish_reason]
    assert sorted(ends) == ["cancelled"] * 3 + ["error"] and engine.stats().cache_bytes_used == 0


@pytest.mark.parametrize(
    ("fields", "field"),
    [({}, "label"), ({"label": 0, "candidates": 65}, "candidates"), ({"label": 0, "cutoff": 2}, "cutoff")],
)
def test_refusals_name_the_field(fields, field):
    with pytest.raises(RequestError) as caught:
        Request("a", controls=[{"type": "lookahead", **fields}])
    assert caught.value.field == field


def test_it_is_refused_beside_pplm_and_on_other_models():
    with pytest.raises(RequestError, match="at most"):
        Request("a", controls=[CONTROLS[0], PPLM(token_ids=[1])])
    with pytest.raises(RequestError, match="Llama family"):
        tiny.engine("gemma").generate("a", controls=CONTROLS[:1])
