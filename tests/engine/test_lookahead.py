"""Look-ahead, against transformers in float64 with a full forward pass for every candidate."""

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


def make_request(controls, length, **fields):
    fields = {"max_tokens": 5, "ignore_eos": True, "seed": length, "logprobs": 20} | fields
    return Request(tiny.random_prompt(length), controls=controls, **fields)


@torch.no_grad()
def assert_matches_formula(model, prompt, control, completion, bias=0.0, temperature=1.0, pooling_start=0, others=()):
    """Asserts that the completion's logprobs at each step match the look-ahead formula on the transformers model."""
    model, tokens = copy.deepcopy(model).double(), list(prompt)
    for token, reported in zip(completion.token_ids, completion.logprobs, strict=True):
        logits = model(torch.tensor([tokens])).logits[0, -1] + bias
        for position in range(len(prompt), len(tokens) - 1):
            logits[tokens[position + 1]] -= control.pair_penalty * (tokens[position] == tokens[-1])
        scores, ids = logits.topk(control.candidates)
        likely = ((scores - scores[0]) / max(temperature, 1)).exp() >= control.cutoff
        scores, ids = scores[likely], ids[likely].tolist()
        states = model.base_model(torch.tensor([[*tokens, x] for x in ids])).last_hidden_state[:, pooling_start:]
        means = torch.stack([row[: len(row) - (last == 0)].mean(0) for row, last in zip(states, ids, strict=True)])
        for term in (control, *others):
            head_scores = F.linear(means, term.head.weight.double(), term.head.bias.double())
            head_scores = term.softness * (head_scores / term.softness).log_softmax(1)
            scores = scores + term.strength * states.shape[1] * head_scores[:, term.label]
        expected = (scores / temperature).log_softmax(0)
        assert dict(reported) == pytest.approx(dict(zip(ids, expected.tolist(), strict=True)), abs=2e-3)
        assert token in ids
        tokens.append(token)


@pytest.mark.parametrize("device", ["cpu", tiny.CUDA], indirect=True)
@pytest.mark.parametrize(
    ("family", "config"), [("gpt2", {}), ("llama", {}), ("mistral", {"sliding_window": 6}), *tiny.NON_LLAMA_FAMILIES]
)
def test_a_mixed_batch_matches_the_formula(family, config, device):
    model = tiny.model(family, **config)
    engine = tiny.engine_on(device, model)
    requests = [make_request([control], length, n=2) for control, length in zip(CONTROLS, [14, 1, 70, 5], strict=True)]
    others = [make_request([], 9), make_request([PPLM(token_ids=[5])], 4)]
    completions = engine.generate(requests + others)
    for completion in completions[:8]:
        assert_matches_formula(model, requests[completion.id].prompt, CONTROLS[completion.id], completion)
    assert [x.token_ids for x in completions[8:]] == [engine.generate(request)[0].token_ids for request in others]
    assert [x.label for x in completions[:4:2]] == ["positive", "c"] and engine.stats().cache_bytes_used == 0


@pytest.mark.parametrize("device", [tiny.REPLAYED], indirect=True)
def test_the_formula_holds_in_replayed_triton_kernels(device):
    model = tiny.model("mistral", sliding_window=6)
    requests = [make_request([x], length, max_tokens=3) for x, length in zip(CONTROLS, [14, 1, 31, 5], strict=True)]
    for request, completion in zip(requests, tiny.engine_on(device, model).generate(requests), strict=True):
        assert_matches_formula(model, request.prompt, request.controls[0], completion)


def test_several_heads_scores_add_up_over_the_first_controls_candidates():
    mixes = [CONTROLS[:2], CONTROLS[2:3], CONTROLS[1:]]
    requests = [make_request(controls, 5 + i) for i, controls in enumerate(mixes)]
    for request, completion in zip(requests, tiny.engine().generate(requests), strict=True):
        first, *others = request.controls
        assert_matches_formula(tiny.model(), request.prompt, first, completion, others=others)


def test_the_formula_holds_without_the_c_kernels():
    with tiny.c_kernels(False):
        test_a_mixed_batch_matches_the_formula("mistral", {"sliding_window": 6}, "cpu")


def test_the_pair_penalty_grows_with_each_repeat_of_a_bigram():
    bias, engine = torch.zeros(len(tiny.tokenizer())), tiny.engine()
    bias[[7, 8]] = 12.0
    controls = [Lookahead(head=HEAD, label=1, strength=0.3, pair_penalty=penalty) for penalty in (0, 1, 6)]
    requests = [make_request([control, LogitBias({7: 12, 8: 12})], 4, max_tokens=20) for control in controls]
    completions = engine.generate(requests)
    for request, completion in zip(requests, completions, strict=True):
        assert_matches_formula(tiny.model(), request.prompt, request.controls[0], completion, bias)
    assert len(set(completions[0].token_ids)) <= 2 < len(set(completions[2].token_ids))


def test_a_bias_selects_the_candidates_and_eos_is_left_out_of_the_mean():
    bias = torch.zeros(len(tiny.tokenizer()))
    bias[[0, 7]] = torch.tensor([4.0, 3.0])
    request = make_request([CONTROLS[0], LogitBias({0: 4, 7: 3})], 6, temperature=1.5)
    [completion] = tiny.engine().generate(request)
    assert any(0 in dict(step) for step in completion.logprobs)
    assert_matches_formula(tiny.model(), request.prompt, CONTROLS[0], completion, bias, 1.5)


def test_in_a_chat_the_head_pools_only_the_reply():
    messages = [{"role": "user", "content": "The lake"}]
    [reply] = tiny.engine().generate(messages=messages, controls=CONTROLS[1:2], max_tokens=5, logprobs=5, seed=0)
    prompt = tiny.tokenizer().encode(reply.prompt)
    assert_matches_formula(tiny.model(), prompt, CONTROLS[1], reply, pooling_start=len(prompt))


def test_each_token_takes_one_forward_pass(monkeypatch):
    engine, passes = tiny.engine(), []
    model, forward = core_of(engine).runner.model, core_of(engine).runner.model.forward
    monkeypatch.setattr(model, "forward", lambda batch: passes.append(len(batch.input_ids)) or forward(batch))
    engine.generate(make_request([CONTROLS[1], Valence("positive", lexicon=tiny.lexicon()[0])], 8, n=1))
    assert passes == [8, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_close(dtype):
    request = make_request([Lookahead(head=HEAD, label=1, strength=0.2, candidates=20, cutoff=0)], 6, max_tokens=1)
    exact, half = (dict(tiny.engine(dtype=name).generate(request)[0].logprobs[0]) for name in ("float32", dtype))
    assert len(both := exact.keys() & half.keys()) > 17 and max(abs(exact[x] - half[x]) for x in both) < 0.3


def test_cancelling_and_failing_free_the_cache():
    engine = tiny.engine()
    handle = engine.submit(make_request(CONTROLS[:1], 15, n=3))
    engine.submit(make_request([CONTROLS[0], tiny.ForceTokens((5,) * 5), LogitBias({5: -math.inf})], 3))
    chunks = engine.step() + engine.step()
    engine.cancel(handle)
    reasons = [chunk.finish_reason for chunk in chunks + tiny.drain(engine) if chunk.finish_reason]
    assert sorted(reasons) == ["cancelled"] * 3 + ["error"] and engine.stats().cache_bytes_used == 0


@pytest.mark.parametrize(
    ("fields", "field"),
    [({}, "label"), ({"label": 0, "candidates": 65}, "candidates"), ({"label": 0, "cutoff": 2}, "cutoff")],
)
def test_refusals_name_the_field(fields, field):
    with pytest.raises(RequestError) as excinfo:
        Request("a", controls=[{"type": "lookahead", **fields}])
    assert excinfo.value.field == field


def test_lookahead_is_refused_with_pplm_and_on_unsupported_models():
    with pytest.raises(RequestError, match="at most"):
        Request("a", controls=[CONTROLS[0], PPLM(token_ids=[1])])
    with pytest.raises(RequestError, match="the fast path"):
        tiny.engine("gemma").generate("a", controls=CONTROLS[:1])
