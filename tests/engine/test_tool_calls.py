"""Parsing and constraining reasoning and tool calls, in each family's syntax."""

import json
import random

import jsonschema
import pytest

import tiny
from scripted import SYNTAXES, chat_engine, chat_tokenizer, follow_script, scripted_engine
from tiltlm import Engine, Request, RequestError

ITEM = {"type": "object", "properties": {"size": {"enum": [1, 2]}}, "required": ["size"], "additionalProperties": False}
PARAMETERS = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "id": {"type": "string", "pattern": "^[A-C][0-9]{2}$"},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "kind": {"type": "string", "enum": ["road", "7"]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}, "maxItems": 2},
        "gift": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["id", "kind"],
    "additionalProperties": False,
    "$defs": {"Item": ITEM},
}
ORDER = {"type": "function", "function": {"name": "get-order", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ASKED = {
    "messages": [{"role": "user", "content": "Where is it?"}],
    "tools": [ORDER, CLOCK],
    "max_tokens": 400,
    "seed": 0,
}
ARGUMENTS = {"note": ' 12, "é字"\n', "id": "A12", "count": 3, "kind": "7", "items": [{"size": 1}], "gift": None}
CALLS, JSON = [("get-order", ARGUMENTS), ("clock", {})], json.dumps(ARGUMENTS, ensure_ascii=False)
HERMES = f'<tool_call>\n{{"name": "get-order", "arguments": {JSON}}}\n</tool_call>'
HERMES_CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
JSON_LIST = f'[{{"name": "get-order", "arguments": {JSON}}}, {{"name": "clock", "arguments": {{}}}}]'
XML = {"note": ARGUMENTS["note"], "id": "A12", "count": 3, "kind": 7, "items": '[{"size": 1}]', "gift": "None"}
GEMMA = f'note:<|"|>{ARGUMENTS["note"]}<|"|>,id:<|"|>A12<|"|>,count:3,kind:<|"|>7<|"|>,items:[{{size:1}}],gift:null'
PYTHON = ", ".join(f"{key}={json.dumps(value)}" for key, value in ARGUMENTS.items())
THOUGHT, SAID = "They want <b>it</b>.\n\nLook é up.", "One <moment>."
HARMONY_START = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
REPLIES = {  # a reply as the family writes it, whether it reasons, whether it says something, and its number of calls
    "hermes": (f"<think>\n{THOUGHT}\n</think>\n\n{SAID}\n\n{HERMES}\n{HERMES_CLOCK}", True, True, 2),
    "hermes in pieces": (f"<think>{THOUGHT}</think>{SAID}{HERMES}{HERMES_CLOCK}", True, True, 2),
    "qwen3.5": (
        f"{THOUGHT}\n</think>\n\n{SAID}\n\n<tool_call>\n<function=get-order>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in XML.items())
        + "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        *(True, True, 2),
    ),
    "gemma 4": (
        f"<|channel>thought\n{THOUGHT}\n<channel|>{SAID}<|tool_call>call:get-order{{{GEMMA}}}<tool_call|>"
        "<|tool_call>call:clock{}<tool_call|><|tool_response>never written",
        *(True, True, 2),
    ),
    "harmony": (
        f"{HARMONY_START}<|channel|>commentary<|message|>{SAID}<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.get-order <|constrain|>json<|message|>{JSON}<|call|>never written",
        *(True, True, 1),
    ),
    "llama 3": (f'{{"name": "get-order", "parameters": {JSON}}}<|eom_id|>never written', False, False, 1),
    "mistral": (
        f"[THINK]{THOUGHT}[/THINK]{SAID}[TOOL_CALLS]get-order[ARGS]{JSON}[TOOL_CALLS]clock[ARGS]{{}}",
        True,
        True,
        2,
    ),
    "mistral with ids": (f"[TOOL_CALLS]get-order[CALL_ID]a1b2c3d4e[ARGS]{JSON}", False, False, 1),
    "mistral nemo": (f"[TOOL_CALLS]{JSON_LIST}", False, False, 2),
    "granite 3": (f"<|tool_call|>{JSON_LIST}", False, False, 2),
    "olmo 3": (f"{SAID}<function_calls>get-order({PYTHON})\nclock()</function_calls>", False, True, 2),
}
each_syntax = pytest.mark.parametrize("name", SYNTAXES)
each_syntax_slowly = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "qwen3.5")) for x in SYNTAXES]
)


def calls_of(completion):
    return [(x["function"]["name"], json.loads(x["function"]["arguments"])) for x in completion.tool_calls or ()]


def generate_both_ways(engine, **fields):
    """Returns a request's completion, after asserting that it is the same when streamed, as are its joined chunks."""
    [whole], chunks = engine.generate(**ASKED | fields), list(engine.stream(**ASKED | fields))
    assert chunks[-1].completion == whole and chunks[-1].tool_calls == whole.tool_calls
    assert "".join(x.text for x in chunks) == whole.text and "".join(x.reasoning for x in chunks) == (
        whole.reasoning or ""
    )
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    return whole


@each_syntax
def test_a_reply_comes_apart_into_reasoning_text_and_calls(name):
    reply, reasons, speaks, num_calls = REPLIES[name]
    engine = scripted_engine(name, lambda prompt: reply)
    completion = generate_both_ways(engine)
    assert (completion.reasoning, completion.text) == (THOUGHT if reasons else None, SAID * speaks)
    assert calls_of(completion) == CALLS[:num_calls] and completion.finish_reason == "tool_calls"
    assert len({call["id"] for call in completion.tool_calls}) == num_calls
    single = generate_both_ways(engine, parallel_tool_calls=False)
    assert calls_of(single) == CALLS[:1] and single.text == completion.text

    turn = {"role": "assistant", "content": None, "reasoning": "why", "tool_calls": completion.tool_calls}
    result = {"role": "tool", "tool_call_id": completion.tool_calls[0]["id"], "content": "On the road"}
    [later] = engine.generate(**ASKED | {"messages": [*ASKED["messages"], turn, result], "max_tokens": 1})
    history = later.prompt.partition("Where is it?")[2]
    assert all(text in history for text in ("get-order", "A12", "On the road", "why" * (name != "granite 3")))


@each_syntax_slowly
def test_a_reply_that_is_cut_off_or_damaged_anywhere_gives_whole_calls_or_text(name):
    reply, replies, rng = REPLIES[name][0], {}, random.Random(0)
    engine, tokenizer = scripted_engine(name, lambda prompt: replies[prompt.split("~")[1]]), chat_tokenizer(name)
    tokens = tokenizer.encode(reply)
    replies["cut"], requests = reply, []
    for length in rng.sample(range(1, len(tokens) - 12), 12):
        replies[str(length)] = tokenizer.decode(tokens[:length] + tokens[length + rng.randrange(1, 4) :])
        for key, max_tokens in (("cut", length), (str(length), 400)):
            requests.append(
                Request(**ASKED | {"messages": [{"role": "user", "content": f"~{key}~"}], "max_tokens": max_tokens})
            )
    for request, completion in zip(requests, engine.generate(requests), strict=True):
        calls, written = calls_of(completion), tokenizer.decode(completion.token_ids)
        assert not completion.error and all(isinstance(arguments, dict) for _, arguments in calls)
        if request.max_tokens < 400:
            assert calls == CALLS[: len(calls)] and completion.finish_reason == "length"
        if "A12" in written:
            assert "A12" in f"{completion.text}{completion.reasoning}{calls}" or name in ("qwen3.5", "harmony"), written


@pytest.mark.parametrize("name", ["hermes in pieces", "qwen3.5", "olmo 3"])
def test_an_argument_may_spell_the_closing_tag(name):
    tags = "</tool_call></function_calls>"
    engine = scripted_engine(name, lambda prompt: REPLIES[name][0].replace(" 12, ", tags))
    completion = generate_both_ways(engine, parallel_tool_calls=False)
    assert calls_of(completion) == [("get-order", ARGUMENTS | {"note": ARGUMENTS["note"].replace(" 12, ", tags)})]


def test_a_malformed_call_is_text_beside_a_good_one():
    bad = '<tool_call>\n{"name": "clock", "arguments": NaN\n</tool_call>'
    completion = generate_both_ways(scripted_engine("hermes", lambda prompt: f"Well.\n{bad}\n{HERMES}"))
    assert (completion.text, calls_of(completion)) == (f"Well.\n{bad}", CALLS[:1])
    completion = generate_both_ways(scripted_engine("llama 3", lambda prompt: '{"name": "Ada", "age": 3}'))
    assert (completion.text, completion.tool_calls, completion.finish_reason) == (
        '{"name": "Ada", "age": 3}',
        None,
        "stop",
    )


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("hermes", "<think>\n{}\n</think>\n\n{}"),
        ("hermes in pieces", " <think>{}</think>{}"),
        ("qwen3.5", "{}\n</think>\n\n{}"),
        ("gemma 4", "<|channel>thought\n{}<channel|>{}"),
        ("harmony", "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"),
        ("mistral", "[THINK]{}[/THINK]{}"),
    ],
)
def test_reasoning_comes_apart_with_no_tools_and_no_stop_string_ends_it(name, reply):
    thought, answer = f"{THOUGHT} {tiny.TEXT}".strip(), f"{tiny.TEXT}<think>é字 STOP here"
    engine = scripted_engine(name, lambda prompt: reply.format(thought, answer))
    completion = generate_both_ways(engine, tools=[], max_tokens=900)
    assert (completion.reasoning, completion.text) == (thought, answer)
    assert 0 <= completion.reasoning_tokens - len(engine.tokenizer.encode(thought)) <= 9
    completion = generate_both_ways(engine, tools=[], max_tokens=900, stop=["Look", " STOP"])
    assert (completion.reasoning, completion.text) == (thought, answer.removesuffix(" STOP here"))
    [beam] = engine.generate(**ASKED | {"tools": [], "num_beams": 2, "max_tokens": 12})
    assert thought.startswith(beam.reasoning.rstrip("<")) and not beam.text


def test_reasoning_effort_reaches_the_template():
    engine = scripted_engine("qwen3.5", lambda prompt: "Hello")
    low, off = (generate_both_ways(engine, reasoning_effort=effort) for effort in ("low", "none"))
    assert "effort: low" in low.prompt and (low.reasoning, low.text) == ("Hello", "")
    assert off.prompt.endswith("</think>\n\n") and (off.reasoning, off.text) == (None, "Hello")


def assert_valid(completion, names):
    assert completion.tool_calls and not completion.error, (completion.text, completion.error)
    for name, arguments in calls_of(completion):
        assert name in names
        jsonschema.validate(arguments, PARAMETERS if name == "get-order" else {"maxProperties": 0})


@each_syntax_slowly
def test_forced_calls_of_a_random_model_fit_their_schema(name):
    short = json.loads(json.dumps(ORDER))
    short["function"]["parameters"]["properties"]["note"]["maxLength"] = 3  # or a random model would never end it
    engine, fields = (
        chat_engine(name),
        ASKED | {"tools": [short, CLOCK], "n": 6, "top_k": 0, "reasoning_effort": "none"},
    )
    named = {"type": "function", "function": {"name": "get-order"}}
    for completion in engine.generate(**fields, tool_choice=named):
        assert_valid(completion, ["get-order"])
        assert len(completion.tool_calls) == 1 and completion.finish_reason == "tool_calls" and not completion.text
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    for choice, names in (("required", ["get-order", "clock"]), (allowed, ["clock"])):
        for completion in engine.generate(**fields, tool_choice=choice, parallel_tool_calls=False):
            assert_valid(completion, names)


@each_syntax_slowly
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_lets_the_familys_own_syntax_through(name, choice):
    reply, reasons, speaks, num_calls = REPLIES[name]
    reply = reply.replace(SAID, "") if choice == "required" else reply
    for spelled, canonical in {  # where the grammar allows only one of several spellings
        "hermes in pieces": [("</tool_call><", "</tool_call>\n<")],
        "qwen3.5": [("\nA12\n", '\n"A12"\n'), ("None", "null")],
        "gemma 4": [('<|"|>A12<|"|>', '"A12"'), ("{size:1}", '{"size": 1}')],
        "harmony": [("<|channel|>commentary<|message|><|end|><|start|>assistant", "")],
        "olmo 3": [("\\u00e9\\u5b57", "é字")],
    }.get(name, []):
        reply = reply.replace(spelled, canonical)
    strict = {"type": "function", "function": ORDER["function"] | {"strict": True}}
    engine = scripted_engine(name, lambda prompt: reply)
    completion = generate_both_ways(engine, tools=[strict, CLOCK], tool_choice=choice)
    assert calls_of(completion) == CALLS[:num_calls] and completion.reasoning == (THOUGHT if reasons else None)
    assert completion.text == SAID * (speaks and choice == "auto")


def test_a_strict_tool_is_constrained_once_the_model_begins_a_call():
    function = {
        "name": "clock",
        "strict": True,
        "parameters": {"properties": {"zone": {"const": 5}}, "required": ["zone"]},
    }
    engine = scripted_engine("hermes", lambda prompt: "One moment.\n<tool_call>nonsense")
    completion = generate_both_ways(
        engine, tools=[{"type": "function", "function": function}], parallel_tool_calls=False
    )
    assert (completion.text, calls_of(completion)) == ("One moment.", [("clock", {"zone": 5})])


def test_a_template_with_no_tools_takes_forced_calls_and_their_results_but_not_auto():
    engine = tiny.engine("llama")
    with pytest.raises(RequestError, match="has no tools") as refusal:
        engine.generate(**ASKED | {"tools": [CLOCK]})
    assert refusal.value.code == "unsupported_parameter"
    [called] = engine.generate(**ASKED | {"tools": [CLOCK]}, tool_choice="required", parallel_tool_calls=False)
    assert calls_of(called) == [("clock", {})] and '"name": "clock"' in called.prompt
    turns = [{"role": "assistant", "tool_calls": called.tool_calls}, {"role": "tool", "content": "Noon"}]
    [later] = engine.generate(**ASKED | {"messages": ASKED["messages"] + turns, "max_tokens": 1}, tool_choice="none")
    assert later.prompt.endswith(f"{HERMES_CLOCK}<end>user: <tool_response>\nNoon\n</tool_response><end>assistant:")


def test_a_checkpoints_response_template_parses_a_syntax_that_we_do_not_know():
    tokenizer = chat_tokenizer.__wrapped__("hermes in pieces")
    tokenizer.chat_template = tokenizer.chat_template.replace("<tool_call>", "@@").replace("</think>", "")
    call = {"open_pattern": r"@@(?P<name>\w+)", "close": ";", "content": "json", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": call, "thinking": {"open": "((", "close": "))"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    engine = Engine.from_model(tiny.model("llama", max_position_embeddings=4096), tokenizer)
    completion = generate_both_ways(follow_script(engine, lambda prompt: '((Hm))Yes @@clock{"a": 1};@@clock{};Done'))
    assert (completion.reasoning, completion.text) == ("Hm", "Yes Done")
    assert calls_of(completion) == [("clock", {"a": 1}), ("clock", {})]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [CLOCK] * 129}, "the limit is 128"),
        ({"tools": [CLOCK, CLOCK]}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "tools must be"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "letters, digits"),
        ({"tools": [{"type": "function", "function": {"name": "a", "parameters": []}}]}, "parameters of the tool 'a'"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "one of the tools, not 'other'"),
        ({"tool_choice": "required", "tools": []}, "there are no tools"),
        ({"messages": None, "prompt": "A"}, "tools need messages"),
        ({"num_beams": 2}, "does not work with tools"),
        ({"reasoning_effort": "huge"}, "reasoning_effort must be"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}]},
            "JSON object",
        ),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "strict": True, "parameters": {"not": {}}}}]},
            "the tools' schema cannot be honoured",
        ),
    ],
)
def test_mistakes_are_refused_with_their_cause(fields, message):
    with pytest.raises(RequestError, match=message):
        chat_engine("hermes").generate(**ASKED | fields)
