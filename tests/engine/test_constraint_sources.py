"""Parsing of a constraint's regex, JSON Schema or grammar, against Python's `re`, jsonschema and pydantic."""

import json
import random
import re
import string
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from tiltlm import Constraint, RequestError, Scope
from tiltlm_engine.controls.base import OutputContext
from tiltlm_engine.controls.constraint import compiler
from tiltlm_engine.controls.constraint.sources import shortest_match
from tiltlm_engine.text.vocabulary import Vocabulary

SCOPE, OUTPUT = Scope(Vocabulary(tiny.tokenizer()), None), OutputContext("", frozenset([0]), frozenset([0]), ())
CHARACTER_CLASSES = [
    r"\d",
    r"\D",
    r"\w",
    r"\W",
    r"\s",
    r"\S",
    r"[\d_]",
    r"[^\d]",
    r"[^\W\d]",
    r"[a\s]",
    r"[^\s/]",
    r"[\s\S]",
]
CHARACTERS = "7٧୦aéя_ \t\n\u00a0\u2003-/\\d"


def accepts(constraint, text):
    matcher = constraint.matcher(SCOPE, OUTPUT).copy().inner
    return matcher.consume_tokens(tiny.tokenizer().encode(text)) and matcher.is_accepting()


def finished_texts(engine, constraint, n=30):
    completions = engine.generate("A", n=n, seed=0, top_k=0, temperature=3, max_tokens=100, controls=[constraint])
    return [completion.text for completion in completions if completion.finish_reason == "stop"]


def test_digits_are_ascii(engine):
    texts = finished_texts(engine, Constraint(regex=r"\d{3}"))
    assert len(texts) == 30 and all(re.fullmatch("[0-9]{3}", text) for text in texts)


@pytest.mark.parametrize("regex", [*CHARACTER_CLASSES, r"\\d?", r"[\\d]", r"(?x) \s"])
def test_character_classes_in_regexes_and_grammars_are_ascii(regex):
    literal = "/" + regex.replace("/", r"\/") + "/"
    grammars = [f"start: {literal}", f'// a "/ comment\nstart: "/"~0..1 "!" | T # another /\nT: {literal}']
    expected = {x for x in CHARACTERS if re.fullmatch(regex, x, re.ASCII)}
    for constraint in [Constraint(regex=regex), *(Constraint(grammar=grammar) for grammar in grammars)]:
        assert {x for x in CHARACTERS if accepts(constraint, x)} == expected


@pytest.mark.parametrize("regex", CHARACTER_CLASSES)
def test_character_classes_in_a_schema_pattern_follow_json_schema(regex):
    """JSON Schema's digits and letters are ASCII, but its white space is Unicode. Outputs must be valid both ways."""
    schema = {"type": "array", "items": {"type": "string", "pattern": f"^{regex}$"}}
    expected = {x for x in CHARACTERS if re.fullmatch(regex, x, re.ASCII)}
    if "s" in regex.lower():
        expected = {x for x in expected if jsonschema.Draft202012Validator(schema).is_valid([x])}
        expected -= set("\u00a0\u2003")
    for constraint in Constraint(json_schema=schema), Constraint(grammar=f"start: %json {json.dumps(schema)}"):
        assert {x for x in CHARACTERS if accepts(constraint, json.dumps([x], ensure_ascii=False))} == expected


def test_a_literal_that_looks_like_a_character_class_is_unchanged():
    assert accepts(Constraint(grammar=r'start: "/\\d/"'), r"/\d/")
    assert accepts(Constraint(json_schema={"const": {"a": {"pattern": r"\s"}}}), r'{"a": {"pattern": "\\s"}}')


BOOLEAN = {"type": "boolean"}


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "x", "schema": BOOLEAN},
        json.dumps({"name": "x", "description": "y", "strict": True, "schema": BOOLEAN}),
        {"type": "json_schema", "json_schema": {"name": "x", "schema": BOOLEAN}},
        {"type": "json_schema", "name": "x", "schema": BOOLEAN},
        {"type": "function", "function": {"name": "x", "parameters": BOOLEAN}},
        {"name": "x", "input_schema": BOOLEAN},
    ],
)
def test_a_schema_is_unwrapped_from_an_api_wrapper(engine, wrapper):
    assert set(finished_texts(engine, Constraint(json_schema=wrapper))) == {"true", "false"}


@pytest.mark.parametrize(
    "schema",
    [{"name": "string", "age": "integer"}, {"Type": "boolean"}, {"$defs": {"a": BOOLEAN}}, {"schema": {"a": BOOLEAN}}],
)
def test_an_object_with_no_schema_keyword_is_refused(schema):
    with pytest.raises(RequestError, match="any JSON"):
        Constraint(json_schema=schema)


def test_only_an_unconstrained_schema_accepts_any_json():
    assert accepts(Constraint(json_schema={}), "3") and accepts(Constraint(json_schema={"title": "Any"}), "3")
    for schema, text in ({"properties": {"schema": BOOLEAN}}, '{"schema": true}'), ({"items": BOOLEAN}, "[true]"):
        assert accepts(Constraint(json_schema=schema), text) and not accepts(Constraint(json_schema=schema), "3")


@pytest.mark.parametrize(
    "grammar",
    [
        '?start: "a" | "b"',
        '!start: "a" | "b"',
        'start[capture]: "a" | "b"',
        '// not ::= GBNF\r\n?letter: "a" -> first\r\n  | "b"\r\n?start: letter\r\n',
        '# start: here\n\nroot ::= [a/"(] | "b"',
    ],
)
def test_lark_and_gbnf_are_detected(grammar):
    assert [accepts(Constraint(grammar=grammar), text) for text in "abc"] == [True, True, False]


@pytest.mark.parametrize(
    ("rule", "accepted", "rejected"),
    [
        (r'"\u00e9ab"', "éab", "\ue9ab"),
        (r'"\u0416\u4e2d\U0001F600"', "Ж中😀", "Ж"),
        (r"[\u00e0-\u00ff] [\U0001F600-\U0001F602]", "é😁", "e😁"),
        (r'"\u0022\u005c" [\u005d\u005e]', '"\\^', '"\\a'),
        (r'"\\u00e9"', r"\u00e9", "é"),
        ('"\\[\t\\]" [\\[\\]]', "[\t]]", "[ ]]"),
        ("[a&&b] [~~] [+--]", "&~,", "&~a"),
        ('"." . .', ".\na", "a\na"),
    ],
)
def test_gbnf_escapes_and_classes_follow_llama_cpp(rule, accepted, rejected):
    constraint = Constraint(grammar=f"root ::= {rule}")
    assert accepts(constraint, accepted) and not accepts(constraint, rejected)


class Black(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class White(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    colour: Literal["white"] = "white"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog", "pup"] = "dog"
    friend: "Pet | None" = None


Cat = Annotated[Black | White, pydantic.Field(discriminator="colour")]
Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Pet


def test_a_discriminated_union_whose_tags_have_defaults_is_supported(engine):
    pets = [Home.model_validate_json(text).pet for text in finished_texts(engine, Constraint(json_schema=Home), 60)]
    assert len(pets) > 50 and set(map(type, pets)) == {Black, White, Dog}
    for pet in pets:
        jsonschema.validate({"pet": pet.model_dump(exclude_unset=True)}, Home.model_json_schema())
    assert not accepts(Constraint(json_schema=Home), '{"pet": {"kind": "cat"}}')


@pytest.mark.parametrize(("count", "length"), [(2001, 5), (1 << 15, 8)])
def test_choices_up_to_the_limit_are_supported(engine, count, length):
    rng = random.Random(0)
    choices = ["".join(rng.choices(string.ascii_letters + '"\\/ ', k=length)) for _ in range(count)]
    texts = finished_texts(engine, Constraint(choices=choices), 8)
    assert len(set(texts)) == 8 and set(texts) <= set(choices)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "use anyOf"),
        ({"json_schema": {"oneOf": [{"type": "object"}] * 2, "discriminator": {"propertyName": "a"}}}, "use anyOf"),
        ({"grammar": "start: " + " | ".join(f'"{number}"' for number in range(2001))}, "UPPERCASE terminal"),
    ],
)
def test_a_refusal_advises_what_a_user_can_do(engine, fields, advice):
    with pytest.raises(RequestError, match=advice):
        finished_texts(engine, Constraint(**fields))


HUGE_REGEX = "((a{1000}){1000}){999}"
DOUBLING_DEFS = {str(n): {"prefixItems": [{"$ref": f"#/$defs/{n + 1}"}] * 2, "minItems": 2} for n in range(30)}


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": HUGE_REGEX},
        {"regex": f"[xy](?:{HUGE_REGEX})?"},
        {"regex": r"(?P<a>]\({1000,}?){ 1000 }"},
        {"json_schema": {"type": "object", "properties": {"a": {"type": "string", "pattern": HUGE_REGEX}}}},
        {"json_schema": {"type": "array", "minItems": 999, "items": {"const": "a" * 999}}},
        {"json_schema": {"type": "string", "pattern": "^a*$", "minLength": 10**9}},
        {"json_schema": {"$ref": "#/$defs/0", "$defs": DOUBLING_DEFS | {"30": {"const": 1}}}},
        {"grammar": f"start: /{HUGE_REGEX}/"},
        {"grammar": 'start: ("x" | "y") b~999\nb: A{1000}\nA: "a"{1000}'},
        {"grammar": "start: R0\n" + "".join(f"R{n}: R{n + 1} R{n + 1}\n" for n in range(30)) + 'R30: "a"'},
        {"grammar": 'start: a{999}\na: %json {"type": "string", "pattern": "a{1000}"}'},
        {"grammar": "root ::= (([a]{1000}){1000}){999}"},
    ],
)
def test_nested_repetitions_are_refused_before_compiling(monkeypatch, fields):
    compiled = []
    monkeypatch.setattr(compiler, "compile_matcher", lambda *args: compiled.append(args))
    with pytest.raises(RequestError, match="limit of 65,536 characters"):
        Constraint(**fields).matcher(SCOPE, OUTPUT)
    assert not compiled


def test_large_repetitions_with_a_short_minimum_are_accepted():
    levels = "".join(f'e{n}: e{n + 1} | e{n + 1} "+" e{n + 1} [e{n + 1}~9]\n' for n in range(30))
    assert accepts(Constraint(grammar=f'start: e0\n{levels}e30: "a" | "(" e0 ")"'), "(a+a)")
    assert accepts(Constraint(regex=r"([a{]{1,1000}\{1000}){0,1000}"), "a{1000}")
    assert accepts(Constraint(json_schema={"type": "array", "maxItems": 999, "items": {"maxLength": 10**6}}), '["a"]')


ATOMS = st.sampled_from(["a", ".", r"\(", r"\d", "[(|]", "[^a{2}]", "]"])
COUNTS = st.sampled_from(["", "?", "*", "+", "+?", "{2}", "{3,}", "{2,5}?"])
REGEXES = st.recursive(
    ATOMS,
    lambda parts: st.builds(
        "({}{}{}{}){}".format, st.sampled_from(["", "?:"]), parts, st.sampled_from(["", "|"]), parts, COUNTS
    ),
    max_leaves=8,
)


@given(REGEXES)
def test_shortest_match_equals_pythons_minimum_width(regex):
    assert shortest_match(regex) == re._parser.parse(regex).getwidth()[0]
