"""Structured output, against the jsonschema package and Python's regular expressions."""

import json
import re

import pytest

import tiny
from tiltlm import PPLM, Ban, Constraint, Guidance, LogitBias, Lookahead, Request, RequestError, Steer, Valence

HEAD_TARGET = {"head": tiny.head(), "label": 1}
CODE = Constraint(regex=r"[a-z]{3}-[0-9]{2,4}")


WORD = {"type": "string", "maxLength": 12}


def record(**properties):
    """Returns the JSON Schema of an object with exactly these properties."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["calm", "très triste", None, 3]}, sure={"type": "boolean"}),
    {"type": "array", "items": WORD, "minItems": 1, "maxItems": 3},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    {"anyOf": [record(kind={"const": "a"}, size={"type": "integer", "maximum": 9, "minimum": -9}), {"type": "null"}]},
    {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}, "$ref": "#/$defs/node"},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False, "minItems": 2},
    record(title=WORD, tag=WORD) | {"required": ["title"]},
    record(shop=record(city=WORD), price={"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 500}),
    {"allOf": [{"type": "string", "minLength": 3}, {"maxLength": 20}]},
]


def test_200_completions_match_their_json_schema_steered_and_unsteered(engine):
    import jsonschema

    valence = Valence("positive", lexicon=tiny.lexicon()[0])
    steering = [[], [valence], [Steer(tiny.vector())], [Lookahead(**HEAD_TARGET)], []]
    requests = [
        Request("A", n=4, seed=seed, max_tokens=150, metadata=schema, controls=[*extra, Constraint(json_schema=schema)])
        for schema in SCHEMAS
        for seed, extra in enumerate(steering)
    ]
    finished = [completion for completion in engine.generate(requests) if completion.finish_reason == "stop"]
    assert len(finished) >= 190 and len({completion.text for completion in finished}) > 100
    for completion in finished:
        jsonschema.validate(json.loads(completion.text), completion.metadata, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Constraint(choices=["yes", "yes, sir", "né 😀", 'a "b"']), 'yes|yes, sir|né 😀|a "b"'),
        (Constraint(grammar='start: "(" start ")" | "x"'), r"\(*x\)*"),
        (Constraint(grammar='root ::= [a-c] [a-c] "!"'), "[a-c]{2}!"),
    ],
)
def test_outputs_match_choices_and_grammars(engine, constraint, pattern):
    texts = {completion.text for completion in engine.generate("A", n=40, seed=0, temperature=3, controls=[constraint])}
    assert len(texts) > 2 and all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize(
    "fields",
    [
        {"controls": [CODE, PPLM(**HEAD_TARGET, iterations=1, threshold="fixed", lexicon=tiny.lexicon()[0])]},
        {"controls": [CODE, Guidance("B")]},
        {"controls": [CODE, LogitBias({0: 50.0, 9: 1e9}), Ban("a")]},
        {"num_beams": 3},
        {"unique_first_token": True},
        {"min_tokens": 16},
        {"ignore_eos": True},
        {"repetition_penalty": 1.5, "top_k": 0, "top_p": 0.8, "min_p": 0.1, "logprobs": 2, "lift": True},
    ],
)
def test_a_constraint_holds_with_every_other_setting(engine, fields):
    completions = engine.generate("A", **{"controls": [CODE], "n": 3, "max_tokens": 16, "seed": 0} | fields)
    assert len(completions) == 3 and all(re.fullmatch(CODE.regex, completion.text) for completion in completions)


@pytest.mark.slow
@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_the_triton_backend_samples_the_same_masked_tokens(device):
    pytest.importorskip("llguidance")
    requests = [Request("A", seed=1, max_tokens=5, controls=x, min_p=0.2) for x in ([CODE], [Ban("a")], [])]
    assert tiny.engine_on(device, tiny.model()).generate(requests) == tiny.engine().generate(requests)


def test_constraints_on_the_transformers_runner_and_with_forced_tokens():
    [bos] = tiny.tokenizer().encode("#")
    bart = tiny.engine_for(tiny.seq2seq("bart", forced_bos_token_id=bos, forced_eos_token_id=0))
    [completion] = tiny.engine("opt").generate("A", controls=[CODE], seed=0)
    assert re.fullmatch(CODE.regex, completion.text)
    [without_eos] = bart.generate("A", controls=[Constraint(regex="[0-9]{9}")], max_tokens=4, ignore_eos=True)
    [with_eos] = bart.generate("A", controls=[Constraint(regex="[0-9]{9}")], max_tokens=4)
    assert re.fullmatch("#[0-9]{3}", without_eos.text) and re.fullmatch("#[0-9]{2}", with_eos.text)


def test_a_preempted_sequence_keeps_its_constrained_text(engine):
    digits = Constraint(regex="[0-9]{60}")
    control_lists = [[digits], [digits, PPLM(**HEAD_TARGET, iterations=1)], [Ban("e")]]
    requests = [Request("A", seed=seed, max_tokens=61, controls=x) for seed in range(2) for x in control_lists]
    small = tiny.engine(cache_memory=16 * tiny.BLOCK_BYTES)
    assert small.generate(requests) == engine.generate(requests) and small.stats().preemptions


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
def test_an_unsupported_constraint_is_refused_with_the_reason(engine, fields, reason):
    with pytest.raises(RequestError, match=reason):
        engine.generate("A", controls=[{"type": "constraint", **fields}])


def test_an_empty_token_mask_fails_only_its_request(engine):
    failed, other = engine.generate([Request("A", controls=[Constraint(choices=["key"]), Ban("key")]), Request("A")])
    assert failed.error.code == "no_finite_score" and other.text


FAVOUR_EOS = LogitBias({0: 50})


@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.parametrize("fields", [{}, {"stop": "zzz"}, {"num_beams": 2}, {"min_tokens": 9}])
@pytest.mark.parametrize(
    "source", [{"choices": ["yes", "no"]}, {"regex": "yes|no"}, {"grammar": 'start: "yes" | "no"'}]
)
def test_a_completed_constraint_stops_despite_ignore_eos(source, fields, family):
    engine, fields = tiny.engine(family), fields | {"controls": [Constraint(**source)], "seed": 0, "n": 2}
    completions = engine.generate("Is it?", ignore_eos=True, **fields)
    assert all(x.finish_reason == "stop" and x.text in ("yes", "no") for x in completions)
    assert completions == engine.generate("Is it?", **fields)


def test_a_response_format_stops_a_stream_despite_ignore_eos():
    response_format = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    *_, last = tiny.engine().stream("Is it?", ignore_eos=True, response_format=response_format, seed=0)
    assert last.finish_reason == "stop" and isinstance(json.loads(last.completion.text), bool)


@pytest.mark.parametrize(
    ("fields", "digits", "reason"),
    [({}, 6, "stop"), ({"max_tokens": 4}, 4, "length"), ({"stop_token_ids": [0]}, 1, "stop")],
)
def test_ignore_eos_continues_while_the_constraint_allows_more(fields, digits, reason):
    controls = [Constraint(regex="[0-9]{1,6}"), FAVOUR_EOS]
    [completion] = tiny.engine().generate("The key", ignore_eos=True, controls=controls, seed=0, **fields)
    assert re.fullmatch("[0-9]" * digits, completion.text) and completion.finish_reason == reason


def test_ignore_eos_with_only_a_ban_continues_past_eos():
    [completion] = tiny.engine().generate("The", ignore_eos=True, max_tokens=3, controls=[Ban("lake"), FAVOUR_EOS])
    assert (completion.token_ids, completion.finish_reason) == ([0, 0, 0], "length")
