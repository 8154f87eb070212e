"""Tests of tool calls and reasoning in chat completions and in OpenAI's batch files, on a scripted model."""

import json
from pathlib import Path

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

import shop
from batches import read_records, write_rows
from live_server import run_server
from shop import ANSWER, LAST_THOUGHT, STATUS, THOUGHT
from tiltlm.batch.openai_files import parse_output_line

TOOL = {"type": "function", "function": shop.FUNCTION}
OTHER_TOOL = {"type": "function", "function": {"name": "refund"}}
QUESTION = [{"role": "user", "content": "Where are order 17 and order 4?"}]


@pytest.fixture(scope="module")
def server():
    with run_server(shop.engine()) as running:
        yield running


def chat(server, stream=False, **fields):
    fields = {"model": "tiny", "messages": QUESTION, "tools": [TOOL]} | fields
    if not stream:
        return ChatCompletion.model_validate(server.client.chat.completions.create(**fields).to_dict(), strict=True)
    with server.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
        for event in (event for event in events if event.type == "chunk"):
            ChatCompletionChunk.model_validate(event.chunk.to_dict(), strict=True)
        return events.get_final_completion()


def orders_of(choice):
    return [json.loads(call.function.arguments)["order"] for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_finishes_parallel_calls_and_their_answer(server, stream):
    reply = chat(server, stream, tools=[{"type": "function", "function": shop.FUNCTION | {"strict": True}}])
    [choice] = reply.choices
    assert (orders_of(choice), choice.finish_reason, choice.message.reasoning) == ([17, 4], "tool_calls", THOUGHT)
    assert choice.message.content == ("" if stream else None) and len({x.id for x in choice.message.tool_calls}) == 2
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens / 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": STATUS} for call in choice.message.tool_calls]
    [last] = chat(server, stream, messages=[*QUESTION, choice.message, *results]).choices
    assert (last.message.content, last.message.reasoning, last.finish_reason) == (ANSWER, LAST_THOUGHT, "stop")
    assert not last.message.tool_calls


def test_a_busy_servers_merged_events_keep_reasoning_and_calls(server):
    choices = chat(server, stream=True, n=20, messages=[{"role": "user", "content": shop.QUESTION}]).choices
    assert [(x.message.reasoning, orders_of(x)) for x in choices] == [(THOUGHT, [17])] * 20


def test_history_takes_either_name_for_reasoning_and_text_parts(server):
    call = {"id": "a", "type": "function", "function": {"name": "look_up", "arguments": '{"order": 17}'}}
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": STATUS}]}
    for name in ("reasoning", "reasoning_content"):
        messages = [*QUESTION, {"role": "assistant", "tool_calls": [call], name: "Kept."}, result]
        prompt = shop.prompt_of(server, messages=messages)
        assert "(Kept.) <tool_call>" in prompt and '{"order": 17}' in prompt and f"tool: {STATUS}" in prompt


def allowed(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [TOOL]}}


@pytest.mark.parametrize(
    ("fields", "orders"),
    [
        ({"tool_choice": "none"}, []),
        ({"tool_choice": "required"}, [17, 4]),
        ({"tool_choice": {"type": "function", "function": {"name": "look_up"}}}, [17]),
        ({"tool_choice": allowed("auto")}, [17, 4]),
        ({"parallel_tool_calls": False}, [17]),
    ],
)
def test_tool_choice_reaches_the_engine(server, fields, orders):
    assert orders_of(chat(server, tools=[OTHER_TOOL, TOOL], **fields).choices[0]) == orders


def test_reasoning_effort_reaches_the_template(server):
    assert "effort: low" in shop.prompt_of(server, messages=QUESTION, reasoning_effort="low")


def test_ignore_tools_drops_only_the_tools_that_are_offered():
    with run_server(shop.engine(), ignore_tools=True) as server:
        for choice in (openai.omit, "auto", allowed("auto")):
            assert chat(server, tool_choice=choice).choices[0].message.content == "I have no tools."
        assert orders_of(chat(server, tool_choice=allowed("required")).choices[0]) == [17, 4]
        response = server.client.responses.create(model="tiny", input=QUESTION, tools=[{"type": "web_search"}])
        assert response.output_text == "I have no tools."


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"functions": [shop.FUNCTION]}, "functions", "functions"),
        ({"function_call": {"name": "look_up"}}, "function_call", "function_call"),
        ({"messages": [{"role": "function", "name": "look_up", "content": STATUS}]}, "messages", "function"),
        ({"tools": [{"type": "custom", "custom": {"name": "shell"}}]}, "tools", "custom"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice", "no tools"),
    ],
)
def test_refusals_name_their_cause(server, fields, param, named):
    with pytest.raises(openai.BadRequestError, match=named) as error:
        chat(server, extra_body=fields)
    assert error.value.param == param


def test_batch_files_take_tools_on_both_routes_and_resume(run, monkeypatch):
    monkeypatch.setattr("tiltlm.cli.flags.EngineFlags.load", lambda *_, **__: shop.engine())
    flat_tool = {"type": "function", **shop.FUNCTION}
    bodies = [
        ("chat/completions", {"messages": QUESTION, "tools": [TOOL]}),
        ("responses", {"input": QUESTION, "tools": [flat_tool]}),
        ("responses", {"input": STATUS, "instructions": "Be brief."}),
        ("responses", {"input": STATUS, "max_output_tokens": 3}),
        ("responses", {"input": "A", "previous_response_id": "resp_1"}),
    ]
    write_rows([{"custom_id": str(k), "url": f"/v1/{url}", "body": body} for k, (url, body) in enumerate(bodies)])
    job = "batch", "in.jsonl", "-o", "out.jsonl", "--ordered", "--table", "out.csv"
    run(*job, "--limit", 3)
    first = read_records()
    run(*job, status=1)
    *lines, refused = read_records()
    assert lines[:3] == first and refused["error"]["param"] == "previous_response_id"
    assert orders_of(ChatCompletion.model_validate(lines[0]["response"]["body"]).choices[0]) == [17, 4]
    calls, answer, cut_off = (Response.model_validate(x["response"]["body"], strict=True) for x in lines[1:])
    assert [item.type for item in calls.output] == ["reasoning", "function_call", "function_call"]
    assert (answer.output_text, answer.instructions, cut_off.status) == (ANSWER, "Be brief.", "incomplete")
    samples = [sample for line in lines for sample in parse_output_line(line)]
    assert [(x["text"], x["finish_reason"], len(x.get("tool_calls", ()))) for x in samples] == [
        ("", "tool_calls", 2),
        ("", "tool_calls", 2),
        (ANSWER, "stop", 0),
        ("", "length", 0),
    ]
    assert ANSWER in Path("out.csv").read_text()
