"""PPLM, against the autograd reference in float64."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from pplm_autograd import PPLMSettings, ReferencePPLM
from tiltlm import PPLM, Head, LogitBias, Request, RequestError
from tiltlm.engine import core_of
from tiltlm_engine.controls.pplm import losses
from tiltlm_engine.text.vocabulary import Vocabulary

HEAD, OTHER_HEAD = tiny.head(), tiny.head(("a", "b", "c"), seed=1)
(LEXICON, VALENCE), (OTHER_LEXICON, OTHER_VALENCE) = tiny.lexicon(), tiny.lexicon(1)
BAG = [5, 40, 40, 300, 401]
STRONG_STEPS = {"step_size": 0.2, "iterations": 2}
CONTROLS = [
    PPLM(token_ids=BAG, step_size=0.2),
    PPLM(token_ids=BAG[:2], step_size=0.1, window=3, decay=True, window_side="oldest", kl_scale=1),
    PPLM(head=HEAD, label="negative", **STRONG_STEPS),  # toward "positive", OLMo's float32 gradient is ill-conditioned
    PPLM(head=OTHER_HEAD, label=2, horizon=3, window=4, decay=True, step_size=0.1, iterations=3),
    PPLM(head=HEAD, label=0, token_ids=BAG, grad_length=2, gamma=0.5, gm_scale=0.7, step_size=0.1, iterations=1),
    PPLM(head=HEAD, label="negative", threshold="fixed", lexicon=LEXICON, **STRONG_STEPS),
    PPLM(head=HEAD, label="positive", threshold="dynamic", lexicon=OTHER_LEXICON, valence_weight=20, **STRONG_STEPS),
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
    *tiny.NON_LLAMA_FAMILIES,
]
DEVICES = ["cpu", tiny.CUDA]


def make_request(control, length=5, **fields):
    control = control and dataclasses.replace(control, lexicon=control.lexicon or LEXICON)  # for the trace
    fields = {"max_tokens": 5, "ignore_eos": True, "seed": length, "logprobs": 10, "trace": True} | fields
    return Request(tiny.random_prompt(length), controls=[control] if control else [], **fields)


def make_reference(model, prompt, control, pooling_start=0):
    """Returns the float64 autograd reference, with the control's settings, for this prompt."""
    settings = PPLMSettings(**{field.name: getattr(control, field.name) for field in dataclasses.fields(PPLMSettings)})
    head, valence = control.head, OTHER_VALENCE if control.lexicon is OTHER_LEXICON else VALENCE
    if head:
        label = head.labels.index(control.label) if isinstance(control.label, str) else control.label
        head, settings.target = (head.weight, head.bias, label), control.target or head.labels[label]
    return ReferencePPLM(
        copy.deepcopy(model).double(), prompt, settings, head, control.token_ids, valence, pooling_start
    )


def assert_matches_reference(reference, completion, temperature=1.0, bias=0.0, tolerance=2e-3):
    """Asserts that the completion's logprobs and chosen token at each step match the autograd reference."""
    for token, top_logprobs, choice in zip(completion.token_ids, completion.logprobs, completion.trace, strict=True):
        unperturbed, steered = (logits + bias for logits in reference.next_logits())
        expected = reference.fuse_logits(unperturbed, steered, temperature).log_softmax(0)
        ids, values = zip(*top_logprobs, strict=True)
        assert values == pytest.approx(expected[list(ids)].tolist(), abs=tolerance)
        assert values[0] == pytest.approx(float(expected.max()), abs=tolerance)
        assert token == reference.choose_token(choice.unsteered_id, choice.steered_id)
        reference.append(token)


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(("family", "config"), tiny.slow_except([0, 1, 4, 7, 11], MODELS))
def test_a_mixed_batch_matches_autograd(family, config, device):
    model = tiny.model(family, **config)
    lengths = [20, 1, 14, 70, 3, 2, 31, 8, 16]
    requests = [make_request(*case, temperature=0.8) for case in zip(CONTROLS, lengths, strict=True)]
    plain = make_request(None, 9)
    engine = tiny.engine_on(device, model)
    with torch.inference_mode():
        first, *completions = engine.generate([plain, *requests])
    for request, completion in zip(requests, completions, strict=True):
        assert_matches_reference(make_reference(model, request.prompt, request.controls[0]), completion, 0.8)
    assert first.token_ids == engine.generate(plain)[0].token_ids and first.trace is None
    assert engine.stats().cache_bytes_used == 0 and all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    "device", [*DEVICES, pytest.param("replayed", marks=[*tiny.NEEDS_INTERPRETER, pytest.mark.slow])], indirect=True
)
@pytest.mark.parametrize("name", [x for x in tiny.RECENT_FAMILIES if "qwen3.5" not in x and x != "gemma 4 small"])
def test_recent_families_match_autograd(name, device):
    family, settings = tiny.RECENT_FAMILIES[name]
    model = tiny.model(family, **settings, experts_implementation="eager")  # the others take no float64
    requests = [make_request(CONTROLS[i], length, max_tokens=2) for i, length in ((1, 20), (2, 17))]
    engine = tiny.engine_on(device, model, max_batch=4)
    for request, completion in zip(requests, engine.generate(requests), strict=True):
        assert_matches_reference(make_reference(model, request.prompt, request.controls[0]), completion)
    assert not any(event.failure for event in core_of(engine).runner.graphs.events)


@pytest.mark.parametrize("device", [tiny.REPLAYED], indirect=True)
@pytest.mark.parametrize(
    ("model", "kinds"),
    tiny.slow_except(
        [4], [(0, [0, 4, 8]), (3, [1, 3, 5]), (4, [2, 6, 7]), (6, [3, 0, 8]), (9, [2, 8, 8]), (11, [2, 8, 8])]
    ),
)
@pytest.mark.slow
def test_replayed_triton_kernels_match_autograd(model, kinds, device):
    model = tiny.model(MODELS[model][0], **MODELS[model][1])
    requests = [make_request(CONTROLS[i], length, max_tokens=3) for i, length in zip(kinds, [15, 32, 1], strict=True)]
    for request, completion in zip(requests, tiny.engine_on(device, model).generate(requests), strict=True):
        assert_matches_reference(make_reference(model, request.prompt, request.controls[0]), completion)


@pytest.mark.parametrize(("family", "config"), [*MODELS[:2], MODELS[6]])
def test_a_mixed_batch_matches_autograd_without_the_c_kernels(family, config):
    with tiny.c_kernels(False):
        test_a_mixed_batch_matches_autograd(family, config, "cpu")


@pytest.mark.parametrize(
    "change", [{"step_size": 0.19}, {"horizon": 2}, {"window": 2}, {"threshold": "fixed"}, {"label": "negative"}]
)
def test_the_reference_comparison_detects_a_small_change_of_settings(engine, change):
    request = make_request(CONTROLS[6], 8)
    reference = make_reference(tiny.model(), request.prompt, dataclasses.replace(CONTROLS[6], **change))
    with pytest.raises(AssertionError):
        assert_matches_reference(reference, engine.generate(request)[0])


def test_a_requests_sequences_share_one_long_prefill(engine):
    request, before = make_request(CONTROLS[2], 600, n=3, max_tokens=3), engine.stats().prompt_tokens
    for completion in engine.generate(request):
        assert_matches_reference(make_reference(tiny.model(), request.prompt, CONTROLS[2]), completion)
    assert engine.stats().prompt_tokens - before == 602


def test_in_a_chat_the_head_pools_only_the_reply(engine):
    messages = [{"role": "user", "content": "The lake"}]
    chat = Request(**vars(make_request(CONTROLS[3], n=2)) | {"prompt": None, "messages": messages})
    for completion in engine.generate(chat):
        prompt = tiny.tokenizer().encode(completion.prompt)
        assert_matches_reference(make_reference(tiny.model(), prompt, CONTROLS[3], len(prompt)), completion)


def test_a_bias_affects_sampling_but_not_the_gradient(engine):
    bias = torch.zeros(len(VALENCE))
    bias[[5, 77, 300]] = torch.tensor([4, 6, -torch.inf])
    request = make_request(CONTROLS[7], temperature=0.5)
    controls = [CONTROLS[7], LogitBias({5: 4, 77: 6, 300: -torch.inf})]
    [completion] = engine.generate(dataclasses.replace(request, controls=controls))
    assert_matches_reference(make_reference(tiny.model(), request.prompt, CONTROLS[7]), completion, 0.5, bias)


def test_penalties_and_step_controls_reach_both_candidates(engine):
    request = dataclasses.replace(make_request(CONTROLS[5]), controls=[CONTROLS[5], tiny.ForceTokens((9, 8, 7, 6, 5))])
    trace = engine.generate(request)[0].trace
    assert [(x.unsteered_id, x.steered_id) for x in trace] == [(t, t) for t in range(9, 4, -1)]
    penalised = make_request(PPLM(token_ids=[5], step_size=3), repetition_penalty=1e6, max_tokens=20)
    [completion] = engine.generate(penalised)
    assert len(set(completion.token_ids)) == 20


def test_both_candidates_are_sampled_independently_and_traced(engine):
    request = make_request(CONTROLS[5], max_tokens=30, seed=7)
    [completion], reference = engine.generate(request), make_reference(tiny.model(), request.prompt, CONTROLS[5])
    unsteered_rng = np.random.default_rng(np.random.SeedSequence(7, spawn_key=[0]))
    steered_rng = unsteered_rng.spawn(1)[0]

    def sample_top_10(scores, rng):
        ids = scores.topk(10).indices.sort().values
        return int(ids[(scores[ids].softmax(0).cumsum(0) > rng.random(dtype=np.float32)).nonzero()[0]])

    for token, choice in zip(completion.token_ids, completion.trace, strict=True):
        unperturbed, steered = reference.next_logits()
        fused = reference.fuse_logits(unperturbed, steered)
        pair = [sample_top_10(unperturbed, unsteered_rng), sample_top_10(fused, steered_rng)]
        assert [choice.unsteered_id, choice.steered_id] == pair
        assert [choice.unsteered_valence, choice.steered_valence] == pytest.approx(VALENCE[pair].tolist(), abs=1e-6)
        assert token == getattr(choice, f"{choice.winner}_id")
        reference.append(token)
    assert {choice.winner for choice in completion.trace} == {"steered", "unsteered"}
    assert (completion.label, completion.target) == ("negative", "negative")


@pytest.mark.parametrize(
    "change", [{"iterations": 0}, {"gm_scale": 0}, {"threshold": "fixed", "min_valence_change": 1}]
)
def test_neutral_settings_give_the_unsteered_text(engine, change):
    control, fields = dataclasses.replace(CONTROLS[2], **change), {"seed": 1, "max_tokens": 20}
    [steered] = engine.generate("The lake", controls=[control], **fields)
    [plain] = engine.generate("The lake", top_k=10, add_bos=True, **fields)
    assert (steered.token_ids, steered.prompt_tokens) == (plain.token_ids, plain.prompt_tokens)


@pytest.mark.parametrize(("side", "positions"), [("recent", range(14, 19)), ("oldest", range(5))])
def test_a_window_of_five_perturbs_five_positions(side, positions):
    engine = tiny.engine()
    engine.submit(make_request(PPLM(token_ids=BAG, window=5, window_side=side), 20))
    engine.step()
    cache = core_of(engine).runner.kv_cache
    unperturbed, perturbed = (
        cache.layers[0].values[cache.host_tables[:2, 0, 0, :2]].transpose(1, 2).flatten(2, 3)[:, :, :19]
    )
    assert (perturbed != unperturbed).any(2).any(0).nonzero()[:, 0].tolist() == list(positions)


@pytest.mark.slow
@pytest.mark.parametrize("device", [*DEVICES, tiny.REPLAYED], indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_half_precision_steers_as_far_as_float64(family, dtype, device):
    """The head's weights are so small that its gradient is below float16's range."""
    model, small_head = tiny.model(family), Head(HEAD.weight * 1e-7, HEAD.bias, HEAD.labels)
    control = PPLM(head=small_head, label=1, kl_scale=0, step_size=0.5, iterations=1)
    request = make_request(control, 10, max_tokens=1, logprobs=20)
    [completion] = tiny.engine_on(device, model, dtype=dtype).generate(request)
    unperturbed, steered = make_reference(model, request.prompt, control).next_logits()
    ids, values = map(list, zip(*completion.logprobs[0], strict=True))
    expected = (0.95 * steered + 0.05 * unperturbed).log_softmax(0)[ids]
    assert (torch.tensor(values) - expected).norm() < 0.2 * (unperturbed.log_softmax(0)[ids] - expected).norm()


def test_there_is_no_host_sync_between_iterations(engine, monkeypatch):
    events, gradient = [], losses.Losses.gradient
    monkeypatch.setattr(losses.Losses, "gradient", lambda *args: events.append("iteration") or gradient(*args))
    for name in ("tolist", "numpy", "cpu", "item", "__bool__", "__int__", "__float__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: events.append("read") or read(self))

    class SyncDetector(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if any(name in str(operation) for name in ("nonzero", "_local_scalar", "lift_fresh", "masked_select")):
                events.append("read")
            return operation(*args, **kwargs or {})

    with SyncDetector():
        engine.generate(make_request(dataclasses.replace(CONTROLS[6], token_ids=BAG, iterations=4), max_tokens=2))
    assert "".join(event[0] for event in events).count("riiiir") == 2


def test_an_overflow_fails_only_its_request(engine):
    good = make_request(CONTROLS[2])
    completions = engine.generate([make_request(PPLM(head=HEAD, label=1, step_size=1e30, gamma=3)), good])
    assert completions[0].error.code == "no_finite_score"
    assert completions[1].token_ids == engine.generate(good)[0].token_ids


def test_random_traffic_gives_each_sequence_its_unbatched_tokens(engine):
    hypothesis, st = pytest.importorskip("hypothesis"), pytest.importorskip("hypothesis.strategies")
    plans = st.lists(st.tuples(st.integers(0, 9), st.integers(1, 40), st.integers(1, 3), st.integers(0, 8)), max_size=5)
    hypothesis.settings(max_examples=12)(hypothesis.given(plan=plans)(check_traffic))(engine)


def check_traffic(engine, plan):
    """Runs requests with cancellations in a small cache, and asserts that each matches its unbatched output."""
    small = tiny.engine(cache_memory=8192 * 20, max_batch=4)
    requests = [make_request([*CONTROLS, None][kind], length, n=n, max_tokens=4) for kind, length, n, _ in plan]
    handles = [small.submit(request) for request in requests]
    chunks = []
    for step in range(4):
        chunks += small.step()
        for handle, (*_, cancelled_at) in zip(handles, plan, strict=True):
            if cancelled_at == step:
                small.cancel(handle)
    chunks += tiny.drain(small)
    for handle, request in zip(handles, requests, strict=True):
        for expected in engine.generate(request):
            sequence_chunks = [chunk for chunk in chunks if (chunk.handle, chunk.index) == (handle, expected.index)]
            tokens = [token for chunk in sequence_chunks for token in chunk.token_ids]
            cancelled = sequence_chunks[-1].finish_reason == "cancelled"
            assert tokens == expected.token_ids[: len(tokens) if cancelled else None]
    assert small.stats().cache_bytes_used == 0


def test_bag_words_are_deduplicated_and_multi_token_words_are_reported(engine, caplog):
    ids = [tiny.tokenizer().encode(word)[0] for word in (" lake", " cipher")]
    by_words = PPLM(words=["lake", "cipher", " lake", "zyzzyva", "the lake"], step_size=0.3)
    [from_words] = engine.generate(make_request(by_words))
    [from_ids] = engine.generate(make_request(PPLM(token_ids=ids, step_size=0.3)))
    assert from_words.logprobs == from_ids.logprobs and "warnings" not in from_ids.to_dict()
    assert "'zyzzyva', 'the lake'" in from_words.to_dict()["warnings"][0] and "zyzzyva" in caplog.text


def test_the_defaults_differ_for_a_head_and_a_bag():
    names = ("iterations", "step_size", "gamma", "gm_scale", "kl_scale", "window", "horizon")
    assert [getattr(PPLM(label="positive", words="a"), name) for name in names] == [10, 0.04, 1, 0.95, 0.01, 0, 1]
    assert [getattr(PPLM(words="a"), name) for name in names] == [3, 0.03, 1.5, 0.99, 0.01, 5, 1]


@pytest.mark.parametrize(
    ("fields", "field", "message"),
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
def test_refusals_name_the_field(engine, fields, field, message):
    with pytest.raises(RequestError, match=message) as excinfo:
        engine.generate([1] * 1020, max_tokens=4, controls=[{"type": "pplm", **fields}])
    assert excinfo.value.field == field


def test_two_pplm_controls_and_unsupported_models_are_refused():
    with pytest.raises(RequestError, match="at most"):
        Request("a", controls=CONTROLS[:2])
    with pytest.raises(RequestError, match="the fast path"):
        tiny.engine("gemma").generate("a", controls=[PPLM(label="positive")])


def test_a_large_bag_is_encoded_once_and_its_warning_is_short(engine, monkeypatch):
    encode, counts = Vocabulary.encode, []
    monkeypatch.setattr(Vocabulary, "encode", lambda self, texts: counts.append(len(texts)) or encode(self, texts))
    bag = PPLM(words=["lake", *(f"word{k}" for k in range(16_000))], iterations=1)
    completions = engine.generate(["A"] * 16, controls=[bag], max_tokens=1)
    assert sum(counts) == 16_001
    assert all(len(x.warnings[0]) < 200 and "15,992 more" in x.warnings[0] for x in completions)
