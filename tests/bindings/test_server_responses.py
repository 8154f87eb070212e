"""Tests of /v1/responses, against the official client's helpers and types, and against chat completions."""

import itertools
import json
from dataclasses import dataclass
from typing import Literal

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

import shop
from live_server import run_server
from shop import ANSWER, LAST_THOUGHT, STATUS, THOUGHT
from tiltlm import StepControl, register_control

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOL = {"type": "function", **shop.FUNCTION}
QUESTION = [{"role": "user", "content": "Where are order 17 and order 4?"}]
STEERED = {"seed": 1, "controls": [{"type": "steer", "vector": "calm"}]}


@pytest.fixture(scope="module")
def server():
    with run_server() as running:
        yield running


@pytest.fixture(scope="module")
def bot():
    with run_server(shop.engine()) as running:
        yield running


def read_events(server, **body):
    """Returns a stream's events, once their framing, their numbers and their types have been checked."""
    status, text = server.fetch("/v1/responses", body | {"stream": True})
    assert status == 200 and text.endswith(b"\n\n")
    events = []
    for number, block in enumerate(text.decode().split("\n\n")[:-1]):
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", number)
    return events


def respond(server, stream=False, **body):
    if stream:
        return read_events(server, **body)[-1].response
    return Response.model_validate(server.fetch("/v1/responses", body)[1], strict=True)


def kinds_of(events):
    return [kind.removeprefix("response.") for kind, _ in itertools.groupby(event.type for event in events)]


def item_events(*inner):
    return ["output_item.added", *inner, "output_item.done"]


def text_events(kind):
    return item_events("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_the_chat_completion_that_asks_for_the_same(server, stream):
    messages = [{"role": "system", "content": "Be calm.\n\nBe brief."}, {"role": "user", "content": "Hello"}]
    chat = server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=12, logprobs=True, top_logprobs=2, extra_body=STEERED
    )
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}, messages[1]]
    fields = {"max_output_tokens": 12, "top_logprobs": 2, "metadata": {"row": "1"}, **STEERED}
    response = respond(server, stream, instructions="Be calm.", input=items, **fields)
    [choice], [message] = chat.choices, response.output
    assert (response.token_ids, response.output_text) == (choice.token_ids, choice.message.content)
    assert (response.status, message.status) == ("incomplete", "incomplete") and response.metadata == {"row": "1"}
    assert (response.incomplete_details.reason, response.instructions) == ("max_output_tokens", "Be calm.")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    logprobs = message.content[0].logprobs
    assert [x.logprob for x in logprobs] == pytest.approx([x.logprob for x in choice.logprobs.content], abs=1e-3)
    assert {len(x.top_logprobs) for x in logprobs} == {2}


def test_deltas_add_up_to_the_text_and_its_logprobs(server):
    events = read_events(server, input="Hello", seed=1, max_output_tokens=30, include=["message.output_text.logprobs"])
    deltas, response = [x for x in events if x.type == "response.output_text.delta"], events[-1].response
    assert kinds_of(events) == ["created", "in_progress", *text_events("output_text"), "incomplete"]
    assert "".join(x.delta for x in deltas) == response.output_text and events[0].response.output == []
    tokens = [entry.token for entry in response.output[0].content[0].logprobs]
    assert [entry.token for x in deltas for entry in x.logprobs] == tokens and len(tokens) == 30


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_finishes_parallel_calls_and_their_answer(bot, stream):
    def create(items):
        if not stream:
            return bot.client.responses.create(model="tiny", input=items, tools=[TOOL])
        with bot.client.responses.stream(model="tiny", input=items, tools=[TOOL]) as events:
            return events.get_final_response()

    response = create(QUESTION)
    reasoning, *calls = response.output
    assert (reasoning.content[0].text, response.status, response.output_text) == (THOUGHT, "completed", "")
    assert [(x.name, json.loads(x.arguments)) for x in calls] == [("look_up", {"order": x}) for x in (17, 4)]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens / 2
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": STATUS} for call in calls]
    answer = create([*QUESTION, *response.output, *results])
    assert (answer.output[0].content[0].text, answer.output_text) == (LAST_THOUGHT, ANSWER)


def test_the_items_of_one_reply_make_one_turn(bot):
    function = {"name": "look_up", "arguments": '{"order": 17}'}
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": name, **function} for name in "ab"),
        *({"type": "function_call_output", "call_id": name, "output": STATUS} for name in "ab"),
    ]
    calls = [{"id": name, "type": "function", "function": function} for name in "ab"]
    turns = [{"role": "assistant", "content": "Wait.", "reasoning": THOUGHT, "tool_calls": calls}]
    turns += [{"role": "tool", "tool_call_id": name, "content": STATUS} for name in "ab"]
    expected = shop.prompt_of(bot, messages=QUESTION + turns, tools=[{"type": "function", "function": shop.FUNCTION}])
    assert shop.prompt_of(bot, input=QUESTION + items, tools=[TOOL]) == expected


def test_the_events_of_reasoning_calls_and_answers(bot):
    opening = ["created", "in_progress", *text_events("reasoning_text")]
    call = item_events("function_call_arguments.delta", "function_call_arguments.done")
    events = read_events(bot, input=QUESTION, tools=[TOOL])
    assert kinds_of(events) == [*opening, *call, *call, "completed"]
    output = events[-1].response.output
    assert [x.item for x in events if x.type == "response.output_item.done"] == output
    assert all(output[x.output_index].id == x.item_id for x in events if hasattr(x, "item_id"))
    assert kinds_of(read_events(bot, input=STATUS)) == [*opening, *text_events("output_text"), "completed"]
    events = read_events(bot, input=STATUS, max_output_tokens=6)
    assert kinds_of(events) == [*opening, "incomplete"] and events[-1].response.output[0].status == "incomplete"


def test_an_empty_answer_is_still_a_message(server):
    response = respond(server, input="Hello", logit_bias={"0": 100})
    assert ([item.type for item in response.output], response.output_text) == (["message"], "")


NAMED = {"type": "function", "name": "look_up"}


@pytest.mark.parametrize(
    ("choice", "num_calls"),
    [("none", 0), (NAMED, 1), ({"type": "allowed_tools", "mode": "required", "tools": [NAMED]}, 2)],
)
def test_tool_choice_reaches_the_engine(bot, choice, num_calls):
    response = respond(bot, input=QUESTION, tools=[TOOL], tool_choice=choice)
    assert sum(item.type == "function_call" for item in response.output) == num_calls


def test_reasoning_effort_reaches_the_template(bot):
    assert "effort: low" in shop.prompt_of(bot, input="Hello", reasoning={"effort": "low", "summary": "auto"})


class Review(pydantic.BaseModel):
    mood: Literal["calm", "cross"]
    stars: int = pydantic.Field(ge=1, le=5)


def test_parse_gives_a_pydantic_object_whole_and_streamed(server):
    fields = {"model": "tiny", "input": "Hello", "text_format": Review, "extra_body": STEERED}
    parsed = server.client.responses.parse(**fields).output_parsed
    with server.client.responses.stream(**fields) as events:
        assert isinstance(parsed, Review) and events.get_final_response().output_parsed == parsed


def test_what_clients_send_by_default_changes_nothing(server):
    body = {"input": "Hello", "seed": 0, "max_output_tokens": 5}
    defaults = {"store": True, "include": ["reasoning.encrypted_content"], "truncation": "auto", "background": False}
    defaults |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "previous_response_id": None}
    defaults |= {"text": {"format": {"type": "text"}, "verbosity": "medium"}, "reasoning": {}, "service_tier": "auto"}
    defaults["input"] = [{"type": "reasoning", "summary": [], "encrypted_content": "x"}, *QUESTION]
    response = respond(server, **body | defaults)
    assert response.token_ids == respond(server, **body | {"input": QUESTION}).token_ids and response.store is False


def test_only_a_tenant_learns_of_cache_hits(server):
    body = {"input": "The lake is calm. " * 20, "max_output_tokens": 1}
    hits = [respond(server, **body, user=user).usage.input_tokens_details.cached_tokens for user in ("", "", "a", "a")]
    assert hits[:3] == [0, 0, 0] and hits[3] > 0


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "previous_response_id.*stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "conversation.*stores nothing"),
        ({"background": True}, "background", "background.*stores nothing"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "prompt.*stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "item_reference.*stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input", "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input_image"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": "{}"}]}, "input", "call_id"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": [TOOL]}, "tools", "--ignore-tools"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"text": {"unused": json.loads("[" * 400 + "]" * 400)}}, "text", "nested too deeply"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"n": 2}, "n", "one output"),
    ],
)
def test_refusals_name_their_cause(server, fields, param, named):
    with pytest.raises(openai.BadRequestError, match=named) as error:
        server.client.responses.create(model="tiny", input="Hello", extra_body=fields)
    assert error.value.param == param


def test_the_routes_of_stored_state_say_that_nothing_is_stored(server):
    responses = server.client.responses
    for call in (responses.retrieve, responses.delete, responses.cancel, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="/v1/responses/resp_1.*stores no response"):
            call("resp_1")
    with pytest.raises(openai.NotFoundError, match="stores no response or conversation"):
        server.client.conversations.create()


@register_control("failing_step")
@dataclass(frozen=True)
class FailingStep(StepControl):
    def adjust(self, logits, rows):
        raise ValueError("broken")


def test_a_failure_in_a_stream_is_its_last_events(server):
    body = {"input": "Hello", "controls": [{"type": "failing_step"}]}
    events = read_events(server, **body)
    assert kinds_of(events) == ["created", "in_progress", "error", "failed"] and events[2].code == "control_failed"
    with pytest.raises(openai.APIError, match="broken"):
        list(server.client.responses.create(model="tiny", stream=True, extra_body=body))


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_ends_where_its_reply_is_full(stream):
    with run_server(max_reply=60_000) as server:
        body = {"input": "Hello", "top_logprobs": 5, "ignore_eos": True, "seed": 0, "stream": stream}
        with server.client.responses.with_streaming_response.create(extra_body=body) as raw:
            assert 30_000 < len(raw.read()) <= 66_000  # a stream also has each event's fixed fields
        repeated = {"input": "A", "max_output_tokens": 1, "metadata": {"note": "x" * 30_000}, "stream": stream}
        assert server.fetch("/v1/responses", repeated)[0] == (400 if stream else 200)


WORDS = "", "\ud800", "user", "assistant", "message", "reasoning", "function", "function_call", "function_call_output"
WORDS += "allowed_tools", "required", "input_text", "json_schema", "{}"
KEYS = "type", "role", "content", "text", "name", "arguments", "call_id", "output", "tools", "mode", "format", "effort"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.just(float("nan")) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=6,
)
VALID = {
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "A"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "A"}]},
        {"type": "function_call", "name": "look_up", "arguments": "{}", "call_id": "a"},
        {"type": "function_call_output", "call_id": "a", "output": "A"},
    ],
    "tools": [TOOL],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [NAMED]},
    "text": {"format": {"type": "text"}, "verbosity": "medium"},
    "reasoning": {"effort": "low"},
    "instructions": "A",
    "include": ["message.output_text.logprobs"],
    "top_logprobs": 1,
    "max_output_tokens": 1,
    "n": 1,
}


@pytest.mark.slow
@settings(max_examples=1000)
@given(st.data(), VALUES)
def test_no_value_anywhere_in_a_body_is_a_server_error(bot, data, value):
    node = body = json.loads(json.dumps(VALID))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (node[key] and isinstance(node[key], dict | list)) or data.draw(st.integers(0, 3)) == 0:
            break
        node = node[key]
    node[key] = value
    assert bot.fetch("/v1/responses", body | {"max_tokens": 1})[0] in (200, 400)
