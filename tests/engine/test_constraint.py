"""Structured output, against the jsonschema package and Python's regular expressions."""

import json
import re

import pytest

import tiny
from schemas import SCHEMAS
from tiltlm import PPLM, Ban, Constraint, Engine, Guidance, LogitBias, Lookahead, Request, RequestError, Steer, Valence

AIM = {"head": tiny.head(), "label": 1}
CODE = Constraint(regex=r"[a-z]{3}-[0-9]{2,4}")


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


def test_200_samples_validate_steered_and_unsteered(engine):
    import jsonschema

    steering = [[], [Valence("positive", lexicon=tiny.lexicon()[0])], [Steer(tiny.vector())], [Lookahead(**AIM)], []]
    requests = [
        Request("A", n=4, seed=seed, max_tokens=150, metadata=own, controls=[*more, Constraint(json_schema=own)])
        for own in SCHEMAS
        for seed, more in enumerate(steering)
    ]
    ended = [sample for sample in engine.generate(requests) if sample.finish_reason == "stop"]
    assert len(ended) >= 190 and len({sample.text for sample in ended}) > 100
    for sample in ended:
        jsonschema.validate(json.loads(sample.text), sample.metadata, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Constraint(choices=["yes", "yes, sir", "né 😀", 'a "b"']), 'yes|yes, sir|né 😀|a "b"'),
        (Constraint(grammar='start: "(" start ")" | "x"'), r"\(*x\)*"),
        (Constraint(grammar='root ::= [a-c] [a-c] "!"'), "[a-c]{2}!"),
    ],
)
def test_choices_and_grammars(engine, constraint, pattern):
    texts = {sample.text for sample in engine.generate("A", n=40, seed=0, temperature=3, controls=[constraint])}
    assert len(texts) > 2 and all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize(
    "fields",
    [
        {"controls": [CODE, PPLM(**AIM, iterations=1, threshold="fixed", lexicon=tiny.lexicon()[0])]},
        {"controls": [CODE, Guidance("B")]},
        {"controls": [CODE, LogitBias({0: 50.0, 9: 1e9}), Ban("a")]},
        {"num_beams": 3},
        {"unique_first_token": True},
        {"min_tokens": 16},
        {"ignore_eos": True},
        {"repetition_penalty": 1.5, "top_k": 0, "top_p": 0.8, "min_p": 0.1, "logprobs": 2, "lift": True},
    ],
)
def test_it_holds_beside_every_other_setting(engine, fields):
    done = engine.generate("A", **{"controls": [CODE], "n": 3, "max_tokens": 16, "seed": 0} | fields)
    assert len(done) == 3 and all(re.fullmatch(CODE.regex, sample.text) for sample in done)


@pytest.mark.slow
@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_the_triton_kernels_draw_the_same(device):
    pytest.importorskip("llguidance")
    requests = [Request("A", seed=1, max_tokens=5, controls=own, min_p=0.2) for own in ([CODE], [Ban("a")], [])]
    assert tiny.on(device, tiny.model()).generate(requests) == tiny.engine().generate(requests)


def test_the_general_path_and_a_checkpoints_forced_tokens():
    [bos] = tiny.tokenizer().encode("#")
    bart = Engine.from_model(tiny.seq2seq("bart", forced_bos_token_id=bos, forced_eos_token_id=0), tiny.tokenizer())
    [sample] = tiny.engine("opt").generate("A", controls=[CODE], seed=0)
    assert re.fullmatch(CODE.regex, sample.text)
    [cut] = bart.generate("A", controls=[Constraint(regex="[0-9]{9}")], max_tokens=4, ignore_eos=True)
    [ended] = bart.generate("A", controls=[Constraint(regex="[0-9]{9}")], max_tokens=4)
    assert re.fullmatch("#[0-9]{3}", cut.text) and re.fullmatch("#[0-9]{2}", ended.text)


def test_a_preempted_row_keeps_its_text(engine):
    controls = [[Constraint(regex="[0-9]{60}")], [Constraint(regex="[0-9]{60}"), PPLM(**AIM, iterations=1)], [Ban("e")]]
    requests = [Request("A", seed=seed, max_tokens=61, controls=own) for seed in range(2) for own in controls]
    crowded = tiny.engine(cache_memory=16 * tiny.BLOCK_BYTES)
    assert crowded.generate(requests) == engine.generate(requests) and crowded.stats().preemptions


CHAIN = {str(link): {"items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(5000)} | {"5000": {}}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "greater than maximum"),
        ({"json_schema": {"$ref": "#"}}, "no text can meet it"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "nested too deeply"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"title": "a" * (256 << 10)}}, "256 KiB"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"grammar": "root ::= ("}, "grammar cannot be honoured"),
        ({"choices": ["é" * 1024] * 129}, "256 KiB"),
        ({"regex": "\ud800"}, "lone surrogate"),
        ({"json_schema": {"const": "\ud800"}}, "not JSON"),
        ({"json_schema": '{"type": "string", "const": "\\ud800"}'}, "json_schema"),
        ({"choices": []}, "empty"),
        ({"choices": "yes"}, "a list"),
        ({"regex": "a", "choices": ["a"]}, "exactly one"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(engine, fields, reason):
    with pytest.raises(RequestError, match=reason):
        engine.generate("A", controls=[{"type": "constraint", **fields}])


def test_a_dead_end_fails_its_own_request_alone(engine):
    failed, fine = engine.generate([Request("A", controls=[Constraint(choices=["key"]), Ban("key")]), Request("A")])
    assert failed.error.code == "no_finite_score" and fine.text
