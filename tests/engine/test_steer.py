"""Steering vectors, against transformers with forward hooks, and `lift` beside them."""

import dataclasses
import itertools
import random

import pytest
import torch

import tiny
from tiltlm import PPLM, LogitBias, Lookahead, Request, RequestError, Steer, Vector, register_control
from tiltlm.engine import core_of
from vector_hooks import decoder_layers, steering_hooks

FIELDS = {"max_tokens": 5, "ignore_eos": True, "seed": 0, "logprobs": 3}
CONTROL_MIXES = [
    [Steer(tiny.vector(0))],
    [],
    [Steer(tiny.vector(1, [0]), -2, positions="all")],
    [Steer(tiny.vector(2), 0.7, mode="ablate"), Steer(tiny.vector(0), 0.5, layers=[1]), Steer(tiny.vector(3))],
    [Steer(tiny.vector(4, [0]), layers=[0, 1], mode="ablate", positions="all")],
]


@torch.no_grad()
def hooked_logprobs(model, request, output):
    """Returns the transformers model's logprobs at each output position, under the request's steering vectors."""
    prompt, steers = list(request.prompt), [x for x in request.controls if isinstance(x, Steer)]
    source = {"input_ids": torch.tensor([prompt])}
    prompt = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else prompt
    ids = torch.tensor([prompt + output])
    with steering_hooks(decoder_layers(model), steers, len(prompt)):
        logits = (model(**source, decoder_input_ids=ids) if model.config.is_encoder_decoder else model(ids)).logits
    return logits[0, len(prompt) - 1 :].log_softmax(1)


def assert_matches_hooks(model, requests, completions, tolerance=2e-3):
    for request, completion in zip(requests, completions, strict=True):
        logprobs = hooked_logprobs(model, request, completion.token_ids)
        for expected, top_logprobs in zip(logprobs, completion.logprobs, strict=False):
            ids, values = map(list, zip(*top_logprobs, strict=True))
            assert values == pytest.approx(expected[ids].tolist(), abs=tolerance)


def mixed_requests(lengths=(1, 17, 20, 16, 5), **fields):
    cases = zip(lengths, CONTROL_MIXES, strict=True)
    return [Request(tiny.random_prompt(length), controls=controls, **FIELDS | fields) for length, controls in cases]


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "olmo2", "gemma2", "opt", "t5", "bart"])
def test_logprobs_match_forward_hooks_batched_and_unbatched(family, native):
    model, requests = (tiny.seq2seq if family in ("t5", "bart") else tiny.model)(family), mixed_requests()
    with tiny.c_kernels(native):
        engine = tiny.engine_for(model)
        together = engine.generate(requests)
        assert [x.token_ids for x in together] == [engine.generate(request)[0].token_ids for request in requests]
    assert_matches_hooks(model, requests, together)
    assert together[0].logprobs != engine.generate(dataclasses.replace(requests[0], controls=[]))[0].logprobs
    if not engine.fast_path:
        assert not any(layer._forward_hooks for layer in decoder_layers(core_of(engine).runner._model))


@pytest.mark.slow
@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_graphs_match_forward_hooks_as_steered_sequences_join_and_finish(device):
    model, no_logprobs = tiny.model("llama"), mixed_requests(logprobs=None)
    engine, on_cpu = tiny.engine_on(device, model), tiny.engine_on("cpu", model)
    for requests in (no_logprobs[1:2], no_logprobs[:1], no_logprobs[3:4], no_logprobs[1:2]):
        assert engine.generate(requests)[0].token_ids == on_cpu.generate(requests)[0].token_ids
    assert_matches_hooks(model, mixed_requests(max_tokens=3), engine.generate(mixed_requests(max_tokens=3)))
    assert not any(event.failure for event in core_of(engine).runner.graphs.events)


@pytest.mark.parametrize(("options", "tolerance"), [({"dtype": "bfloat16"}, 0.4), ({"weights": "int8"}, 0.25)], ids=str)
def test_bfloat16_and_int8_match_forward_hooks(options, tolerance):
    completions = tiny.engine("llama", **options).generate(mixed_requests())
    assert_matches_hooks(tiny.model("llama"), mixed_requests(), completions, tolerance)


def test_the_steering_table_grows_and_equal_vectors_share_a_row():
    engine, table = tiny.engine(), lambda: core_of(engine).runner.steering.vectors
    requests = [Request([5, 6], controls=[Steer(tiny.vector(row % 40), 1 + row / 9)], **FIELDS) for row in range(60)]
    engine.generate(requests[:2])  # so that there is a tape of the small table
    for request in requests:
        engine.submit(request)
    engine.step()
    assert len(table().ref_counts) == 40
    assert_matches_hooks(tiny.model(), requests, [x.completion for x in tiny.drain(engine) if x.completion])
    assert_matches_hooks(tiny.model(), requests[38:40], engine.generate(requests[38:40]))
    assert not table().ref_counts


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_steered_beams_match_transformers(family):
    model, prompt = tiny.model(family), tiny.random_prompt(6)
    controls, engine = [Steer(tiny.vector(0), positions="all")], tiny.engine_for(model)
    other = Request(prompt, controls=CONTROL_MIXES[3], num_beams=4, max_tokens=3)
    actual = engine.generate([other, Request(prompt, controls=controls, num_beams=4, n=4, max_tokens=8)])[1:]
    with steering_hooks(decoder_layers(model), controls, None):
        expected = model.generate(torch.tensor([prompt]), num_beams=4, num_return_sequences=4, max_new_tokens=8)
    assert [x.token_ids for x in actual] == expected[:, len(prompt) :].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_model_controls_see_the_steered_model(device):
    """A vector at every position of GPT-2 is the same as a change to each layer's MLP output bias."""
    model = tiny.model()
    biased_model = tiny.model()
    vector = tiny.vector(0)
    head_target = {"head": tiny.head(), "label": 1}
    for layer, direction in vector.directions.items():
        biased_model.transformer.h[layer].mlp.c_proj.bias.data += direction
    fields, steer = FIELDS | {"max_tokens": 3}, Steer(vector, positions="all")
    controls = [Lookahead(**head_target, candidates=3), PPLM(**head_target, iterations=1)]
    plain = [Request([4, 5, 6], controls=[control], **fields) for control in controls]
    steered = [dataclasses.replace(x, controls=[*x.controls, steer]) for x in plain]
    completions = tiny.engine_on(device, model).generate(steered + plain)
    references = tiny.engine_on("cpu", biased_model).generate(plain) + tiny.engine_on("cpu", model).generate(plain)
    for actual, expected in zip(completions, references, strict=True):
        assert actual.token_ids == expected.token_ids
        assert actual.token_logprobs == pytest.approx(expected.token_logprobs, abs=2e-3)


def test_a_kv_block_cached_under_one_vector_is_not_reused_for_another():
    rng, cached, uncached = random.Random(0), tiny.engine(), tiny.engine(prefix_cache=False)
    text, hits = tiny.random_prompt(16), 0
    settings = itertools.product((0, 1), (1, 2), ("output", "all"))
    choices = [[]] + [[Steer(tiny.vector(seed), strength, positions=where)] for seed, strength, where in settings]
    choices += [[Steer(tiny.vector(0), **options)] for options in ({"mode": "ablate"}, {"layers": [1]})]
    for _ in range(40):  # each prompt goes on from an earlier output, as a chat does
        prompt = text[: rng.choice([16, 17, 32, 33, len(text)])]
        requests = [Request(prompt, controls=x, **FIELDS | {"max_tokens": 18}) for x in rng.sample(choices, 3)]
        for actual, expected in zip(cached.generate(requests), uncached.generate(requests), strict=True):
            assert actual.token_ids == expected.token_ids
            assert actual.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-3)
            hits += actual.cached_tokens
        text = (prompt + actual.token_ids)[:60]
    assert hits


def test_a_steered_request_shares_the_kv_blocks_that_its_vector_does_not_change():
    engine, prompt, everywhere = tiny.engine(), tiny.random_prompt(40), [Steer(tiny.vector(0), positions="all")]
    kinds = [[], CONTROL_MIXES[0], everywhere, everywhere]
    assert [engine.generate(prompt, controls=x)[0].cached_tokens for x in kinds] == [0, 32, 0, 32]


@pytest.mark.parametrize(
    ("fields", "field", "message"),
    [
        ({"vector": 3}, "vector", "a path, a registered name or a Vector"),
        ({"vector": Vector({0: torch.ones(31)})}, "vector", "width 31"),
        ({"vector": Vector({2: torch.ones(32)})}, "vector", "end at 1"),
        ({"layers": [2]}, "layers", "end at 1"),
        ({"layers": []}, "layers", "not empty"),
        ({"layers": range(10**12)}, "layers", "the limit"),
        ({"strength": float("nan")}, "strength", "finite"),
        ({"positions": "prompt"}, "positions", "'output' or 'all'"),
        ({"mode": "replace"}, "mode", "'add' or 'ablate'"),
    ],
)
def test_bad_fields_are_refused_with_the_cause(fields, field, message):
    with pytest.raises(RequestError, match=message) as excinfo:
        tiny.engine().generate("The", controls=[{"type": "steer", "vector": tiny.vector(0), **fields}])
    assert excinfo.value.field == field


def test_a_layer_that_the_vector_lacks_is_refused():
    engine = tiny.engine_for(tiny.model(num_hidden_layers=3))
    with pytest.raises(RequestError, match=r"block 2, only for \[0, 1\]"):
        engine.generate("The", controls=[Steer(tiny.vector(0), layers=[1, 2])])


@pytest.mark.parametrize("name", ["steer", "guidance", "ban", "constraint", "niwf"])
def test_a_plug_in_cannot_take_a_built_in_types_name(name):
    with pytest.raises(ValueError, match="is taken"):
        register_control(name)(tiny.ForceTokens)


STEER = Steer(tiny.vector())


@pytest.mark.parametrize(("family", "fields"), [("gpt2", {"num_beams": 2}), ("opt", {})])
def test_lift_with_only_vectors_is_refused_where_it_cannot_be_measured(family, fields):
    with pytest.raises(RequestError, match="Steer") as excinfo:
        tiny.engine(family).generate("The lake", controls=[STEER], lift=True, **fields)
    assert excinfo.value.field == "lift"


def test_a_vector_of_zero_strength_has_zero_lift(engine):
    [completion] = engine.generate("The lake", controls=[Steer(tiny.vector(), 0)], lift=True, max_tokens=3, seed=0)
    assert completion.token_lifts == pytest.approx([0, 0, 0], abs=1e-5) and not completion.warnings


@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.parametrize("steer", [STEER, Steer(tiny.vector(1), mode="ablate", positions="all")])
def test_lift_counts_vectors_on_the_fast_path_and_changes_no_token(family, steer):
    model, prompt, bias = tiny.model(family), tiny.random_prompt(20), torch.zeros(len(tiny.tokenizer()))
    bias[7], engine = 5, tiny.engine_on("cpu", model)
    fields = {"controls": [steer, LogitBias({7: 5})], "seed": 0, "temperature": 0.7, "n": 2}
    completions = engine.generate(prompt, lift=True, **fields)
    assert [x.token_ids for x in completions] == [x.token_ids for x in engine.generate(prompt, **fields)]
    for completion in completions:
        with steering_hooks(decoder_layers(model), [steer], len(prompt)):
            logits = tiny.output_logits(model, prompt, completion.token_ids)
        baseline = tiny.output_logits(model, prompt, completion.token_ids) if engine.fast_path else logits
        lifts = ((logits + bias) / 0.7).log_softmax(1) - (baseline / 0.7).log_softmax(1)
        expected = lifts[range(len(lifts)), completion.token_ids].tolist()
        assert completion.token_lifts == pytest.approx(expected, abs=2e-3)
        assert ("lift leaves out Steer" in str(completion.warnings)) != engine.fast_path
