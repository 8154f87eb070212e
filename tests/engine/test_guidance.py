"""Guidance, against transformers in float64 running both contexts."""

import copy
import math
import random

import pytest
import torch

import tiny
from faults import check_blocks
from tiltlm import PPLM, Guidance, LogitBias, Probe, Request, RequestError, Steer
from tiltlm.engine import core_of
from vector_hooks import decoder_layers, steering_hooks

MESSAGES = [{"role": "user", "content": "Write about a key."}]
CONTROLS = [Guidance(), Guidance(tiny.TEXT[:150], 1.5, plausibility=0), Guidance(MESSAGES, -0.5), Guidance("a", 2)]


def make_request(controls, length, **fields):
    fields = {"max_tokens": 20, "ignore_eos": True, "seed": length, "logprobs": 20} | fields
    return Request(tiny.random_prompt(length), controls=controls, **fields)


def mixed_requests(**fields):
    return [make_request([control], length, **fields) for control, length in zip(CONTROLS, [30, 2, 16, 1], strict=True)]


@torch.no_grad()
def assert_matches_formula(model, request, completion, tolerance=2e-3):
    """Asserts that the completion's logprobs at each step match the guidance formula on the transformers model."""
    model, tokenizer, (control, *steers) = copy.deepcopy(model).double(), tiny.tokenizer(), request.controls
    against = control.against
    if not isinstance(against, str):
        against = tokenizer.apply_chat_template(list(against), add_generation_prompt=True, tokenize=False)

    def logprobs(prompt):
        return model(torch.tensor([[*prompt, *completion.token_ids]])).logits[0, len(prompt) - 1 : -1].log_softmax(1)

    with steering_hooks(decoder_layers(model), steers, len(request.prompt)):
        conditional = logprobs(request.prompt)
    scores = conditional + control.strength * (conditional - logprobs(tokenizer.encode(against) or [0]))
    scores[conditional.exp() < control.plausibility * conditional.exp().amax(1, keepdim=True)] = -math.inf
    for expected, reported in zip(scores.log_softmax(1), completion.logprobs, strict=True):
        ids, values = map(list, zip(*reported, strict=True))
        assert values == pytest.approx(expected[ids].tolist(), abs=tolerance)
        assert len(ids) == min(20, expected.isfinite().sum())


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("family", "config"), [("gpt2", {}), ("mistral", {"sliding_window": 6})])
def test_a_mixed_batch_matches_the_formula(family, config, native, monkeypatch):
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 23)
    model = tiny.model(family, **config)
    others = [make_request([], 9), make_request([PPLM(token_ids=[5], iterations=1)], 4)]
    requests = [*mixed_requests(n=2), make_request([CONTROLS[1], Steer(tiny.vector())], 7, n=2)]
    with tiny.c_kernels(native):
        engine = tiny.engine_on("cpu", model, cache_memory=200 * tiny.BLOCK_BYTES)
        core_of(engine).runner.kv_cache.memory.numpy()[:] = math.nan  # as an earlier sequence may leave a block
        completions = engine.generate(requests + others)
        assert [x.token_ids for x in completions[10:]] == [engine.generate(request)[0].token_ids for request in others]
    for completion in completions[:10]:
        assert_matches_formula(model, requests[completion.id], completion)
    assert engine.stats().cache_bytes_used == 0


@pytest.mark.slow
@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_the_formula_holds_in_graphs(device):
    model = tiny.model("llama")
    requests = [*mixed_requests(max_tokens=4)[:2], make_request([Guidance(), Steer(tiny.vector())], 15, max_tokens=4)]
    engine = tiny.engine_on(device, model)
    for request, completion in zip(requests, engine.generate(requests), strict=True):
        assert_matches_formula(model, request, completion)
    assert [x.failure for x in core_of(engine).runner.graphs.events if "auxiliary" in x.name] == [None]


@pytest.mark.parametrize("seed", range(6))
def test_prompts_and_auxiliary_contexts_may_share_kv_blocks(seed, monkeypatch):
    """Both are prefixes of one text, so each gets prefix hits on blocks that the other has yet to fill."""
    rng, model, text = random.Random(seed), tiny.model("llama"), tiny.tokenizer().encode(tiny.TEXT)
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", rng.choice([2, 16, 17, 40]))
    engine = tiny.engine_on("cpu", model, cache_memory=rng.choice([12, 40]) * tiny.BLOCK_BYTES, prefix_cache=seed != 0)
    core_of(engine).runner.kv_cache.memory.numpy()[:] = math.nan
    requests, finished = {}, []
    while len(requests) < 6 or engine.has_work:
        if len(requests) < 6 and rng.random() < 0.6:
            prompt, against = (text[: rng.choice([1, 2, 15, 16, 17, 32, 33, 34, 65])] for _ in range(2))
            controls = [Guidance(tiny.tokenizer().decode(against)), *[Steer(tiny.vector())] * rng.randrange(2)]
            request = Request(prompt, controls=controls, n=3, max_tokens=rng.choice([1, 18]), seed=0, logprobs=20)
            requests[engine.submit(request)] = request
        finished += [chunk for chunk in engine.step() if chunk.completion]
        check_blocks(engine)
    assert len(finished) == 18 and engine.stats().cache_bytes_used == 0
    for chunk in finished:
        assert_matches_formula(model, requests[chunk.handle], chunk.completion)


def test_a_preempted_sequence_keeps_its_tokens():
    engine, requests = tiny.engine(cache_memory=20 * tiny.BLOCK_BYTES), mixed_requests(max_tokens=50)
    assert [x.token_ids for x in engine.generate(requests)] == [x.token_ids for x in tiny.engine().generate(requests)]
    assert engine.stats().preemptions


def test_zero_strength_and_zero_plausibility_give_unsteered_text():
    engine = tiny.engine(dtype="bfloat16")
    texts = [engine.generate("The", seed=1, controls=x)[0].text for x in ([], [Guidance("A", 0, plausibility=0)])]
    assert texts[0] == texts[1]


def test_masking_every_plausible_token_leaves_the_next_best():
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
    with pytest.raises(RequestError) as excinfo:
        tiny.engine().generate("a", controls=[{"type": "guidance", **fields}])
    assert excinfo.value.field == field


def test_two_guidance_controls_or_too_small_a_cache_are_refused():
    with pytest.raises(RequestError, match="at most"):
        Request("a", controls=CONTROLS[:2])
    with pytest.raises(RequestError, match="cache"):
        tiny.engine(cache_memory=2 * tiny.BLOCK_BYTES).generate("a", max_tokens=2, controls=CONTROLS[1:2])


@pytest.mark.parametrize(
    ("family", "others"),
    [("longrope", []), ("mixtral", [Steer(tiny.vector(), when=Probe(tiny.vector(3), layer=1, above=0.0))])],
    ids=["a negative prompt that outgrows LongRoPE first", "a probe that redoes the output"],
)
def test_a_restart_changes_no_logprob(family, others):
    name, settings = tiny.RECENT_FAMILIES[family]
    engine, guidance = tiny.engine_for(tiny.model(name, **settings)), Guidance(" lake" * 40)
    request = Request([5, 6], controls=[guidance, *others], max_tokens=24, ignore_eos=True, seed=0, logprobs=0)
    [expected] = engine.generate(request)
    engine.submit(request)
    for _ in range(20):
        engine.step()
    core_of(engine).restart()
    assert tiny.drain(engine)[-1].completion.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-3)
