"""Vectors against transformers with forward hooks."""

import dataclasses
import random

import pytest
import torch

import tiny
from tiltlm import PPLM, Engine, Lookahead, Request, RequestError, Steer, Vector, register_control
from tiltlm.engine import core_of
from vector_hooks import blocks, hooked

FIELDS = {"max_tokens": 5, "ignore_eos": True, "seed": 0, "logprobs": 3}
MIXES = [
    [Steer(tiny.vector(0))],
    [],
    [Steer(tiny.vector(1, [0]), -2, positions="all")],
    [Steer(tiny.vector(2), 0.7, mode="ablate"), Steer(tiny.vector(0), 0.5, layers=[1]), Steer(tiny.vector(3))],
    [Steer(tiny.vector(4, [0]), layers=[0, 1], mode="ablate", positions="all")],
]


@torch.no_grad()
def hooked_logprobs(model, request, output):
    prompt, steers = list(request.prompt), [x for x in request.controls if isinstance(x, Steer)]
    source = {"input_ids": torch.tensor([prompt])}
    prompt = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else prompt
    ids = torch.tensor([prompt + output])
    with hooked(blocks(model), steers, len(prompt)):
        logits = (model(**source, decoder_input_ids=ids) if model.config.is_encoder_decoder else model(ids)).logits
    return logits[0, len(prompt) - 1 :].log_softmax(1)


def assert_follows_the_hooks(model, requests, completions, slack=2e-3):
    for request, completion in zip(requests, completions, strict=True):
        logprobs = hooked_logprobs(model, request, completion.token_ids)
        for right, best in zip(logprobs, completion.logprobs, strict=False):
            ids, values = map(list, zip(*best, strict=True))
            assert values == pytest.approx(right[ids].tolist(), abs=slack)


def mixed(lengths=(1, 17, 20, 16, 5), **fields):
    return [Request(tiny.random_prompt(x), controls=y, **FIELDS | fields) for x, y in zip(lengths, MIXES, strict=True)]


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "olmo2", "gemma2", "opt", "t5", "bart"])
def test_rows_follow_forward_hooks_together_and_alone(family, native):
    model, requests = (tiny.seq2seq if family in ("t5", "bart") else tiny.model)(family), mixed()
    with tiny.native_loops(native):
        engine = Engine.from_model(model, tiny.tokenizer())
        together = engine.generate(requests)
        assert [x.token_ids for x in together] == [engine.generate(own)[0].token_ids for own in requests]
    assert_follows_the_hooks(model, requests, together)
    assert together[0].logprobs != engine.generate(dataclasses.replace(requests[0], controls=[]))[0].logprobs
    if not engine.fast_path:
        assert not any(block._forward_hooks for block in blocks(core_of(engine).runner._model))


@pytest.mark.slow
@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_graphs_follow_them_as_rows_with_vectors_come_and_go(device):
    model, quiet = tiny.model("llama"), mixed(logprobs=None)
    engine, on_cpu = tiny.on(device, model), tiny.on("cpu", model)
    for requests in (quiet[1:2], quiet[:1], quiet[3:4], quiet[1:2]):
        assert engine.generate(requests)[0].token_ids == on_cpu.generate(requests)[0].token_ids
    assert_follows_the_hooks(model, mixed(max_tokens=3), engine.generate(mixed(max_tokens=3)))
    assert not any(event.failure for event in core_of(engine).runner.graphs.events)


@pytest.mark.parametrize(("options", "slack"), [({"dtype": "bfloat16"}, 0.4), ({"weights": "int8"}, 0.15)], ids=str)
def test_in_fewer_bits(options, slack):
    assert_follows_the_hooks(tiny.model("llama"), mixed(), tiny.engine("llama", **options).generate(mixed()), slack)


def test_a_table_grows_for_many_vectors_and_equal_ones_share_a_row():
    engine, table = tiny.engine(), lambda: core_of(engine).runner.steering.vectors
    requests = [Request([5, 6], controls=[Steer(tiny.vector(row % 40), 1 + row / 9)], **FIELDS) for row in range(60)]
    engine.generate(requests[:2])  # so that there is a tape of the small table
    for request in requests:
        engine.submit(request)
    engine.step()
    assert len(table().ref_counts) == 40
    assert_follows_the_hooks(tiny.model(), requests, [x.completion for x in tiny.drain(engine) if x.completion])
    assert_follows_the_hooks(tiny.model(), requests[38:40], engine.generate(requests[38:40]))
    assert not table().ref_counts


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_beams_are_transformers(family):
    model, prompt = tiny.model(family), tiny.random_prompt(6)
    controls, engine = [Steer(tiny.vector(0), positions="all")], Engine.from_model(model, tiny.tokenizer())
    other = Request(prompt, controls=MIXES[3], num_beams=4, max_tokens=3)
    found = engine.generate([other, Request(prompt, controls=controls, num_beams=4, n=4, max_tokens=8)])[1:]
    with hooked(blocks(model), controls, None):
        right = model.generate(torch.tensor([prompt]), num_beams=4, num_return_sequences=4, max_new_tokens=8)
    assert [x.token_ids for x in found] == right[:, len(prompt) :].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_model_controls_see_the_steered_model(device):
    """A vector at every position of a GPT-2 is the same as a change to its blocks' last biases."""
    model, changed, vector, aim = tiny.model(), tiny.model(), tiny.vector(0), {"head": tiny.head(), "label": 1}
    for block, direction in vector.directions.items():
        changed.transformer.h[block].mlp.c_proj.bias.data += direction
    fields, steer = FIELDS | {"max_tokens": 3}, Steer(vector, positions="all")
    plain = [
        Request([4, 5, 6], controls=[x], **fields) for x in (Lookahead(**aim, candidates=3), PPLM(**aim, iterations=1))
    ]
    steered = [dataclasses.replace(x, controls=[*x.controls, steer]) for x in plain]
    got = tiny.on(device, model).generate(steered + plain)
    right = tiny.on("cpu", changed).generate(plain) + tiny.on("cpu", model).generate(plain)
    for one, other in zip(got, right, strict=True):
        assert one.token_ids == other.token_ids
        assert one.token_logprobs == pytest.approx(other.token_logprobs, abs=2e-3)


def test_a_page_cached_under_one_vector_serves_no_other():
    draw, cached, fresh = random.Random(0), tiny.engine(), tiny.engine(prefix_cache=False)
    text, hits = tiny.random_prompt(16), 0
    choices = [
        [],
        *([Steer(tiny.vector(x), y, positions=z)] for x in (0, 1) for y in (1, 2) for z in ("output", "all")),
    ]
    choices += [[Steer(tiny.vector(0), **more)] for more in ({"mode": "ablate"}, {"layers": [1]})]
    for _ in range(40):  # each prompt goes on from an earlier output, as a chat does
        prompt = text[: draw.choice([16, 17, 32, 33, len(text)])]
        requests = [Request(prompt, controls=x, **FIELDS | {"max_tokens": 18}) for x in draw.sample(choices, 3)]
        for one, other in zip(cached.generate(requests), fresh.generate(requests), strict=True):
            assert one.token_ids == other.token_ids
            assert one.token_logprobs == pytest.approx(other.token_logprobs, abs=1e-3)
            hits += one.cached_tokens
        text = (prompt + one.token_ids)[:60]
    assert hits


def test_a_steered_request_shares_the_pages_that_its_vector_does_not_touch():
    engine, prompt, everywhere = tiny.engine(), tiny.random_prompt(40), [Steer(tiny.vector(0), positions="all")]
    kinds = [[], MIXES[0], everywhere, everywhere]
    assert [engine.generate(prompt, controls=x)[0].cached_tokens for x in kinds] == [0, 32, 0, 32]


@pytest.mark.parametrize(
    ("fields", "field", "said"),
    [
        ({"vector": 3}, "vector", "a path, a registered name or a Vector"),
        ({"vector": "sentiment"}, "vector", "tiltlm vector train"),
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
def test_bad_fields_are_refused_with_the_cause(fields, field, said):
    with pytest.raises(RequestError, match=said) as raised:
        tiny.engine().generate("The", controls=[{"type": "steer", "vector": tiny.vector(0), **fields}])
    assert raised.value.field == field


def test_a_block_that_the_vector_lacks_is_refused():
    engine = Engine.from_model(tiny.model(num_hidden_layers=3), tiny.tokenizer())
    with pytest.raises(RequestError, match=r"block 2, only for \[0, 1\]"):
        engine.generate("The", controls=[Steer(tiny.vector(0), layers=[1, 2])])


@pytest.mark.parametrize("name", ["steer", "guidance", "ban", "constraint", "niwf"])
def test_a_plug_in_cannot_take_a_built_in_types_name(name):
    with pytest.raises(ValueError, match="is taken"):
        register_control(name)(tiny.Script)
