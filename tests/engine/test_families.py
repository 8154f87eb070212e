"""Hybrids, mixtures of experts and the other recent families against transformers, under every kind of traffic."""

import functools
import random

import pytest
import torch

import tiny
from faults import check_blocks, fill_free_blocks_with_nan
from tiltlm import PPLM, Guidance, Lookahead, Request, RequestError, Steer
from tiltlm.engine import core_of
from tiltlm_engine.models.forward_batch import ForwardBatch
from vector_hooks import steering_hooks

TOLERANCE, HEAD_TARGET = 1e-4, {"head": tiny.head(), "label": "positive"}
each_family = pytest.mark.parametrize("name", tiny.RECENT_FAMILIES)
SLOW_REPLAYED = pytest.param("replayed", marks=[*tiny.NEEDS_INTERPRETER, pytest.mark.slow])
each_device = pytest.mark.parametrize("device", ["cpu", SLOW_REPLAYED, tiny.CUDA], indirect=True)


@functools.cache
def model_of(name):
    family, settings = tiny.RECENT_FAMILIES[name]
    return tiny.model(family, **settings)


@torch.no_grad()
def reference_logprobs(model, prompt, output):
    """Each output token's distribution. With LongRoPE, that depends on how long the sequence then was."""
    logits = tiny.output_logits(model, prompt, output)
    if (short := getattr(model.config, "original_max_position_embeddings", 0) + 1 - len(prompt)) > 0:
        logits[:short] = model(torch.tensor([(prompt + output[:-1])[: len(prompt) + short - 1]])).logits[
            0, len(prompt) - 1 :
        ]
    return logits.log_softmax(1)


def assert_matches(model, prompt, completion, tolerance=TOLERANCE):
    expected = reference_logprobs(model, list(prompt), completion.token_ids)
    tokens, values = torch.tensor(completion.logprobs).unbind(2)
    torch.testing.assert_close(values, expected.gather(1, tokens.long()), rtol=0, atol=tolerance)


def run_traffic(model, native, async_scheduling, monkeypatch, seed=0):
    """Runs prompts with common prefixes, in small chunks and with room for only the longest and a little more."""
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 24)
    rng, text, requests, finished = random.Random(seed), tiny.random_prompt(130), {}, []
    with tiny.c_kernels(native):
        core = core_of(tiny.engine_on("cpu", model))
        memory = int(1.2 * core.scheduler.bytes_needed(core.prepare(Request(text)), 50))
        engine = tiny.engine_on("cpu", model, cache_memory=memory)
        core_of(engine).async_scheduling = async_scheduling
        while len(requests) < 8 or engine.has_work:
            if len(requests) < 3 or (len(requests) < 8 and rng.random() < 0.3):
                prompt, max_tokens = text[: rng.choice([1, 5, 33, 48, 49, 97, 130])], rng.choice([2, 12, 30])
                if len(requests) < 3:  # these all fit at first, and then outgrow the cache
                    prompt, max_tokens = text[:5], 50
                request = Request(prompt, n=2, max_tokens=max_tokens, seed=len(requests), logprobs=5, ignore_eos=True)
                requests[engine.submit(request)] = request
            finished += [chunk for chunk in engine.step() if chunk.completion]
            check_blocks(engine)
            fill_free_blocks_with_nan(engine)
    assert engine.fast_path and len(finished) == 16 and not engine.stats().cache_bytes_used
    for chunk in finished:
        assert_matches(model, requests[chunk.handle].prompt, chunk.completion)
    return engine.stats()


@each_family
@pytest.mark.parametrize("native", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_logprobs_match_through_chunks_forks_hits_and_preemption(name, native, monkeypatch):
    stats = run_traffic(model_of(name), native, False, monkeypatch)
    assert stats.preemptions and stats.cached_tokens


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 13))
@pytest.mark.parametrize("name", ["qwen3.5", "longrope"])
def test_more_traffic(name, seed, monkeypatch):
    run_traffic(model_of(name), True, bool(seed % 2), monkeypatch, seed)


@each_family
@pytest.mark.parametrize("device", [SLOW_REPLAYED, tiny.CUDA], indirect=True)
def test_logprobs_match_on_the_triton_backend(name, device):
    model, prompts = model_of(name), [tiny.random_prompt(length) for length in (1, 15, 47)]
    engine = tiny.engine_on(device, model, max_batch=8)
    for completion in engine.generate(prompts, n=2, max_tokens=4, logprobs=5, ignore_eos=True, seed=0):
        assert_matches(model, prompts[completion.id], completion)
    [greedy] = engine.generate(prompts[2], max_tokens=5, temperature=0, ignore_eos=True)  # sampled inside the graph
    assert reference_logprobs(model, prompts[2], greedy.token_ids).argmax(1).tolist() == greedy.token_ids


@each_family
@pytest.mark.parametrize(("options", "tolerance"), [({"dtype": "bfloat16"}, 0.1), ({"weights": "int8"}, 0.1)], ids=str)
def test_lower_precision_stays_close(name, options, tolerance):
    model, prompt = model_of(name), tiny.random_prompt(30)
    [completion] = tiny.engine_on("cpu", model, **options).generate(
        prompt, max_tokens=9, logprobs=0, seed=0, ignore_eos=True
    )
    expected = reference_logprobs(model, prompt, completion.token_ids)[range(9), completion.token_ids]
    assert (torch.tensor(completion.token_logprobs) - expected).abs().median() < tolerance  # a router may flip


@each_family
@each_device
def test_vectors_equal_forward_hooks(name, device):
    model, prompt = model_of(name), tiny.random_prompt(20)
    controls = [Steer(tiny.vector(), strength=0.7), Steer(tiny.vector(1), mode="ablate", positions="all")]
    fields = {"max_tokens": 4, "logprobs": 5, "ignore_eos": True, "seed": 0}
    [completion] = tiny.engine_on(device, model, max_batch=4).generate(prompt, controls=controls, **fields)
    with steering_hooks(model.model.layers, controls, len(prompt)):
        assert_matches(model, prompt, completion)


@each_family
@pytest.mark.parametrize("length", [14, pytest.param(60, marks=pytest.mark.slow)])
@torch.no_grad()
def test_beams_equal_generate(name, length):
    model, prompt = model_of(name), tiny.random_prompt(length)
    expected = model.generate(torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=6)
    engine = tiny.engine_on("cpu", model)
    completions = engine.generate(prompt, num_beams=3, n=3, max_tokens=6)
    assert [x.token_ids for x in completions] == expected[:, length:].tolist()
    check_blocks(engine)


@each_family
@each_device
@torch.no_grad()
def test_guidance_equals_two_passes_of_transformers(name, device):
    model, prompt, against = model_of(name), tiny.random_prompt(20), "The lake is calm."
    engine, control = tiny.engine_on(device, model, max_batch=4), Guidance(against, 0.8, plausibility=0)
    for completion in engine.generate(prompt, controls=[control], n=2, max_tokens=3, logprobs=0, top_k=0, seed=0):
        output = completion.token_ids
        p, q = (reference_logprobs(model, x, output) for x in (prompt, tiny.tokenizer().encode(against)))
        expected = (p + 0.8 * (p - q)).log_softmax(1)[range(len(output)), output]
        assert completion.token_logprobs == pytest.approx(expected.tolist(), abs=3 * TOLERANCE)


@each_family
@each_device
@torch.no_grad()
def test_lookahead_equals_running_each_candidate_in_transformers(name, device):
    model, prompt, head = model_of(name), tiny.random_prompt(14), tiny.head()
    control = Lookahead(**HEAD_TARGET, candidates=3, cutoff=1e-9, pair_penalty=0, strength=0.5, softness=1)
    fields = {"max_tokens": 4, "logprobs": 3, "ignore_eos": True, "seed": 0, "add_bos": False}
    [completion] = tiny.engine_on(device, model, max_batch=4).generate(prompt, controls=[control], **fields)
    for step, top in enumerate(completion.logprobs):
        text, (tokens, values) = prompt + completion.token_ids[:step], zip(*top, strict=True)
        means = model.model(torch.tensor([[*text, token] for token in tokens])).last_hidden_state.mean(1)
        bonus = 0.5 * (len(text) + 1) * (means @ head.weight.T + head.bias).log_softmax(1)[:, 1]
        expected = (model(torch.tensor([text])).logits[0, -1, list(tokens)] + bonus).log_softmax(0)
        assert values == pytest.approx(expected.tolist(), abs=5 * TOLERANCE)


@each_family
def test_the_gradient_of_each_layers_output_equals_autograd(name):
    model, texts, outputs, grads = model_of(name), [tiny.random_prompt(length) for length in (60, 9)], [], {}
    weights = [torch.randn(len(text), 32, generator=torch.Generator().manual_seed(0)) for text in texts]
    hooks = [x.register_forward_hook(lambda _, __, output: outputs.append(output)) for x in model.model.layers]
    loss = sum(
        (model.model(torch.tensor([x])).last_hidden_state[0] * w).sum() for x, w in zip(texts, weights, strict=True)
    )
    expected, num_layers = torch.autograd.grad(loss, outputs), len(hooks)
    for hook in hooks:
        hook.remove()
    native, batch = (
        core_of(tiny.engine_on("cpu", model)).runner.model,
        ForwardBatch.without_cache(texts, torch.device("cpu")),
    )
    with torch.no_grad():
        _, backward = native.vjp(
            batch, native.embed(batch.input_ids), hook=lambda i, _, grad: grads.update({i: grad.clone()})
        )
        backward(torch.cat(weights))
    for layer in range(num_layers):
        wanted = torch.cat([x[0] for x in expected[layer::num_layers]])
        torch.testing.assert_close(grads[layer], wanted, rtol=0, atol=TOLERANCE * float(wanted.abs().max()))


@pytest.mark.parametrize(("name", "layer"), [("qwen3.5", "Gated DeltaNet"), ("gemma 4 small", "per-layer embeddings")])
def test_pplm_is_refused_by_the_name_of_the_layer(name, layer):
    with pytest.raises(RequestError, match=f"PPLM cannot run on this model.*{layer}"):
        tiny.engine_on("cpu", model_of(name)).generate("A", controls=[PPLM(**HEAD_TARGET)])
