"""PPLM against the one-row autograd version, in float64."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from pplm_autograd import OneRow, Settings
from tiltlm import PPLM, Head, LogitBias, Request, RequestError
from tiltlm.engine import core_of
from tiltlm_engine.controls.pplm import losses

HEAD, OTHER_HEAD = tiny.head(), tiny.head(("a", "b", "c"), seed=1)
(LEXICON, VALENCE), (OTHER_LEXICON, OTHER_VALENCE) = tiny.lexicon(), tiny.lexicon(1)
BAG = [5, 40, 40, 300, 401]
STRONG = {"step_size": 0.2, "iterations": 2}
CONTROLS = [
    PPLM(token_ids=BAG, step_size=0.2),
    PPLM(token_ids=BAG[:2], step_size=0.1, window=3, decay=True, window_side="oldest", kl_scale=1),
    PPLM(head=HEAD, label="negative", **STRONG),  # toward "positive", OLMo's float32 gradient is ill-conditioned
    PPLM(head=OTHER_HEAD, label=2, horizon=3, window=4, decay=True, step_size=0.1, iterations=3),
    PPLM(head=HEAD, label=0, token_ids=BAG, grad_length=2, gamma=0.5, gm_scale=0.7, step_size=0.1, iterations=1),
    PPLM(head=HEAD, label="negative", threshold="fixed", lexicon=LEXICON, **STRONG),
    PPLM(head=HEAD, label="positive", threshold="dynamic", lexicon=OTHER_LEXICON, valence_weight=20, **STRONG),
    PPLM(token_ids=BAG, threshold="dynamic", target="negative", lexicon=LEXICON, min_valence_change=-0.1),
    PPLM(head=HEAD, label=1, iterations=0),
]
MODELS = [
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("llama", {"attention_bias": True}),
    ("llama", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 6}),
    ("qwen3", {"head_dim": 16}),
    ("smollm3", {"no_rope_layer_interval": 2}),
    *tiny.UNLIKE_LLAMA,
]
DEVICES = ["cpu", tiny.CUDA]


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


def request(control, length=5, **fields):
    control = control and dataclasses.replace(control, lexicon=control.lexicon or LEXICON)  # for the trace
    fields = {"max_tokens": 5, "ignore_eos": True, "seed": length, "logprobs": 10, "trace": True} | fields
    return Request(tiny.random_prompt(length), controls=[control] if control else [], **fields)


def reference(model, prompt, control, first_judged=0):
    given = Settings(**{field.name: getattr(control, field.name) for field in dataclasses.fields(Settings)})
    head, valence = control.head, OTHER_VALENCE if control.lexicon is OTHER_LEXICON else VALENCE
    if head:
        label = head.labels.index(control.label) if isinstance(control.label, str) else control.label
        head, given.target = (head.weight, head.bias, label), control.target or head.labels[label]
    return OneRow(copy.deepcopy(model).double(), prompt, given, head, control.token_ids, valence, first_judged)


def assert_follows(row, completion, temperature=1.0, bias=0.0, tolerance=2e-3):
    for token, best, choice in zip(completion.token_ids, completion.logprobs, completion.trace, strict=True):
        clean, steered = (logits + bias for logits in row.logits())
        expected = row.fused(clean, steered, temperature).log_softmax(0)
        ids, values = zip(*best, strict=True)
        assert values == pytest.approx(expected[list(ids)].tolist(), abs=tolerance)
        assert values[0] == pytest.approx(float(expected.max()), abs=tolerance)
        assert token == row.keep(choice.unsteered_id, choice.steered_id)
        row.append(token)


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(("family", "config"), MODELS)
def test_a_mixed_batch_follows_autograd(family, config, device):
    model = tiny.model(family, **config)
    lengths = [20, 1, 14, 70, 3, 2, 31, 8, 16]
    requests = [request(control, length, temperature=0.8) for control, length in zip(CONTROLS, lengths, strict=True)]
    plain = request(None, 9)
    engine = tiny.on(device, model)
    with torch.inference_mode():
        first, *completions = engine.generate([plain, *requests])
    for own, completion in zip(requests, completions, strict=True):
        assert_follows(reference(model, own.prompt, own.controls[0]), completion, 0.8)
    assert first.token_ids == engine.generate(plain)[0].token_ids and first.trace is None
    assert engine.stats().cache_bytes_used == 0 and all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("device", [tiny.REPLAYED], indirect=True)
@pytest.mark.parametrize(
    ("model", "kinds"),
    tiny.slow_but(
        [4], [(0, [0, 4, 8]), (3, [1, 3, 5]), (4, [2, 6, 7]), (6, [3, 0, 8]), (9, [2, 8, 8]), (11, [2, 8, 8])]
    ),
)
def test_replayed_triton_kernels_follow_autograd(model, kinds, device):
    model = tiny.model(MODELS[model][0], **MODELS[model][1])
    requests = [request(CONTROLS[kind], length, max_tokens=3) for kind, length in zip(kinds, [15, 32, 1], strict=True)]
    for own, completion in zip(requests, tiny.on(device, model).generate(requests), strict=True):
        assert_follows(reference(model, own.prompt, own.controls[0]), completion)


@pytest.mark.parametrize(("family", "config"), [*MODELS[:2], MODELS[6]])
def test_it_does_so_too_without_the_c(family, config):
    with tiny.native_loops(False):
        test_a_mixed_batch_follows_autograd(family, config, "cpu")


@pytest.mark.parametrize(
    "change", [{"step_size": 0.19}, {"horizon": 2}, {"window": 2}, {"threshold": "fixed"}, {"label": "negative"}]
)
def test_the_comparison_notices_a_small_change(engine, change):
    own = request(CONTROLS[6], 8)
    row = reference(tiny.model(), own.prompt, dataclasses.replace(CONTROLS[6], **change))
    with pytest.raises(AssertionError):
        assert_follows(row, engine.generate(own)[0])


def test_samples_set_out_from_one_long_prefill(engine):
    own, before = request(CONTROLS[2], 600, n=3, max_tokens=3), engine.stats().prompt_tokens
    for completion in engine.generate(own):
        assert_follows(reference(tiny.model(), own.prompt, CONTROLS[2]), completion)
    assert engine.stats().prompt_tokens - before == 602


def test_in_chat_the_head_judges_the_reply_alone(engine):
    messages = [{"role": "user", "content": "The lake"}]
    for completion in engine.generate(
        Request(**vars(request(CONTROLS[3], n=2)) | {"prompt": None, "messages": messages})
    ):
        prompt = tiny.tokenizer().encode(completion.prompt)
        assert_follows(reference(tiny.model(), prompt, CONTROLS[3], len(prompt)), completion)


def test_a_bias_joins_the_draw_and_not_the_gradient(engine):
    bias = torch.zeros(len(VALENCE))
    bias[[5, 77, 300]] = torch.tensor([4, 6, -torch.inf])
    own = request(CONTROLS[7], temperature=0.5)
    [completion] = engine.generate(
        dataclasses.replace(own, controls=[CONTROLS[7], LogitBias({5: 4, 77: 6, 300: -torch.inf})])
    )
    assert_follows(reference(tiny.model(), own.prompt, CONTROLS[7]), completion, 0.5, bias)


def test_penalties_and_step_controls_reach_both_candidates(engine):
    own = dataclasses.replace(request(CONTROLS[5]), controls=[CONTROLS[5], tiny.Script((9, 8, 7, 6, 5))])
    assert [(x.unsteered_id, x.steered_id) for x in engine.generate(own)[0].trace] == [(t, t) for t in range(9, 4, -1)]
    [completion] = engine.generate(request(PPLM(token_ids=[5], step_size=3), repetition_penalty=1e6, max_tokens=20))
    assert len(set(completion.token_ids)) == 20


def test_both_candidates_are_drawn_independently_and_traced(engine):
    own = request(CONTROLS[5], max_tokens=30, seed=7)
    [completion], row = engine.generate(own), reference(tiny.model(), own.prompt, CONTROLS[5])
    first = np.random.default_rng(np.random.SeedSequence(7, spawn_key=[0]))
    second = first.spawn(1)[0]

    def draw(scores, random):
        ids = scores.topk(10).indices.sort().values
        return int(ids[(scores[ids].softmax(0).cumsum(0) > random.random(dtype=np.float32)).nonzero()[0]])

    for token, choice in zip(completion.token_ids, completion.trace, strict=True):
        clean, steered = row.logits()
        pair = [draw(clean, first), draw(row.fused(clean, steered), second)]
        assert [choice.unsteered_id, choice.steered_id] == pair
        assert [choice.unsteered_valence, choice.steered_valence] == pytest.approx(VALENCE[pair].tolist(), abs=1e-6)
        assert token == getattr(choice, f"{choice.winner}_id")
        row.append(token)
    assert {choice.winner for choice in completion.trace} == {"steered", "unsteered"}
    assert (completion.label, completion.target) == ("negative", "negative")


@pytest.mark.parametrize(
    "change", [{"iterations": 0}, {"gm_scale": 0}, {"threshold": "fixed", "min_valence_change": 1}]
)
def test_switched_off_it_writes_the_unsteered_text(engine, change):
    control, fields = dataclasses.replace(CONTROLS[2], **change), {"seed": 1, "max_tokens": 20}
    [steered], [plain] = (
        engine.generate("The lake", **fields, **own)
        for own in ({"controls": [control]}, {"top_k": 10, "add_bos": True})
    )
    assert (steered.token_ids, steered.prompt_tokens) == (plain.token_ids, plain.prompt_tokens)


@pytest.mark.parametrize(("side", "moved"), [("recent", range(14, 19)), ("oldest", range(5))])
def test_a_window_of_five_moves_five_positions(side, moved):
    engine = tiny.engine()
    engine.submit(request(PPLM(token_ids=BAG, window=5, window_side=side), 20))
    engine.step()
    cache = core_of(engine).runner.kv_cache
    unperturbed, perturbed = cache.values[0, cache.host_tables[:2, 0, 0, :2]].transpose(1, 2).flatten(2, 3)[:, :, :19]
    assert (perturbed != unperturbed).any(2).any(0).nonzero()[:, 0].tolist() == list(moved)


@pytest.mark.slow
@pytest.mark.parametrize("device", [*DEVICES, tiny.REPLAYED], indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_half_precision_steers_as_far(family, dtype, device):
    """With a head so faint that its gradient lies below float16's range."""
    model, faint = tiny.model(family), Head(HEAD.weight * 1e-7, HEAD.bias, HEAD.labels)
    control = PPLM(head=faint, label=1, kl_scale=0, step_size=0.5, iterations=1)
    own = request(control, 10, max_tokens=1, logprobs=20)
    [completion] = tiny.on(device, model, dtype=dtype).generate(own)
    clean, steered = reference(model, own.prompt, control).logits()
    ids, values = map(list, zip(*completion.logprobs[0], strict=True))
    expected = (0.95 * steered + 0.05 * clean).log_softmax(0)[ids]
    assert (torch.tensor(values) - expected).norm() < 0.2 * (clean.log_softmax(0)[ids] - expected).norm()


def test_nothing_is_read_on_the_host_between_iterations(engine, monkeypatch):
    events, gradient = [], losses.Losses.gradient
    monkeypatch.setattr(losses.Losses, "gradient", lambda *given: events.append("iteration") or gradient(*given))
    for name in ("tolist", "numpy", "cpu", "item", "__bool__", "__int__", "__float__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: events.append("read") or read(self))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            if any(name in str(operation) for name in ("nonzero", "_local_scalar", "lift_fresh", "masked_select")):
                events.append("read")
            return operation(*arguments, **keywords or {})

    with Watch():
        engine.generate(request(dataclasses.replace(CONTROLS[6], token_ids=BAG, iterations=4), max_tokens=2))
    assert "".join(event[0] for event in events).count("riiiir") == 2


def test_a_row_that_overflows_fails_alone(engine):
    good = request(CONTROLS[2])
    completions = engine.generate([request(PPLM(head=HEAD, label=1, step_size=1e30, gamma=3)), good])
    assert completions[0].error.code == "no_finite_score"
    assert completions[1].token_ids == engine.generate(good)[0].token_ids


def test_any_traffic_gives_each_row_its_own_text(engine):
    hypothesis, st = pytest.importorskip("hypothesis"), pytest.importorskip("hypothesis.strategies")
    plans = st.lists(st.tuples(st.integers(0, 9), st.integers(1, 40), st.integers(1, 3), st.integers(0, 8)), max_size=5)
    hypothesis.settings(max_examples=12)(hypothesis.given(plan=plans)(check_traffic))(engine)


def check_traffic(engine, plan):
    small = tiny.engine(cache_memory=8192 * 20, max_batch=4)
    requests = [request([*CONTROLS, None][kind], length, n=n, max_tokens=4) for kind, length, n, _ in plan]
    handles = [small.submit(own) for own in requests]
    chunks = []
    for step in range(4):
        chunks += small.step()
        for handle, (*_, cancelled_at) in zip(handles, plan, strict=True):
            if cancelled_at == step:
                small.cancel(handle)
    chunks += tiny.drain(small)
    for handle, own in zip(handles, requests, strict=True):
        for alone in engine.generate(own):
            mine = [chunk for chunk in chunks if (chunk.handle, chunk.index) == (handle, alone.index)]
            tokens = [token for chunk in mine for token in chunk.token_ids]
            assert tokens == alone.token_ids[: len(tokens) if mine[-1].finish_reason == "cancelled" else None]
    assert small.stats().cache_bytes_used == 0


def test_words_count_once_and_those_of_several_tokens_are_reported(engine, caplog):
    ids = [tiny.tokenizer().encode(word)[0] for word in (" lake", " cipher")]
    by_words = PPLM(words=["lake", "cipher", " lake", "zyzzyva", "the lake"], step_size=0.3)
    [one], [other] = (engine.generate(request(own)) for own in (by_words, PPLM(token_ids=ids, step_size=0.3)))
    assert one.logprobs == other.logprobs and "warnings" not in other.to_dict()
    assert "'zyzzyva', 'the lake'" in one.to_dict()["warnings"][0] and "zyzzyva" in caplog.text


def test_the_defaults_follow_the_loss():
    names = ("iterations", "step_size", "gamma", "gm_scale", "kl_scale", "window", "horizon")
    assert [getattr(PPLM(label="positive", words="a"), name) for name in names] == [10, 0.04, 1, 0.95, 0.01, 0, 1]
    assert [getattr(PPLM(words="a"), name) for name in names] == [3, 0.03, 1.5, 0.99, 0.01, 5, 1]


@pytest.mark.parametrize(
    ("fields", "field", "said"),
    [
        ({}, "label", "something to steer toward"),
        ({"head": HEAD}, "label", "negative, positive"),
        ({"head": HEAD, "label": "joy"}, "label", "negative, positive"),
        ({"head": HEAD, "label": 2}, "label", "negative, positive"),
        ({"head": HEAD, "label": True}, "label", "whole number"),
        ({"head": "absent.safetensors", "label": 0}, "head", "does not exist"),
        ({"head": OTHER_HEAD, "label": "a", "threshold": "fixed"}, "target", "'a'"),
        ({"head": tiny.head(("not positive", "b")), "label": 0, "threshold": "fixed"}, "target", "not positive"),
        ({"label": "positive"}, "head", "tiltlm head train --classifier"),
        ({"words": ["zyzzyva"]}, "words", "zyzzyva"),
        ({"token_ids": [420]}, "token_ids", "420"),
        ({"token_ids": [1], "iterations": 101}, "iterations", "100"),
        ({"token_ids": [1], "horizon": 9}, "horizon", "8"),
        ({"token_ids": [1], "step_size": float("nan")}, "step_size", "finite"),
        ({"token_ids": [1], "threshold": "soft"}, "threshold", "dynamic"),
        ({"token_ids": [1], "window_side": []}, "window_side", "oldest"),
        ({"token_ids": [1], "lexicon": 3}, "lexicon", "path"),
        ({"head": HEAD, "label": 0, "horizon": 2}, "horizon", "1,024 positions"),
    ],
)
def test_refusals_name_the_field(engine, fields, field, said):
    with pytest.raises(RequestError, match=said) as caught:
        engine.generate([1] * 1020, max_tokens=4, controls=[{"type": "pplm", **fields}])
    assert caught.value.field == field


def test_it_is_refused_twice_over_and_on_other_models():
    with pytest.raises(RequestError, match="at most"):
        Request("a", controls=CONTROLS[:2])
    with pytest.raises(RequestError, match="the Llama family"):
        tiny.engine("gemma").generate("a", controls=[PPLM(label="positive")])
