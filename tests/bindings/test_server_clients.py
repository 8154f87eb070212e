"""Tests of what real clients send: structured output, scoring, and chats that offer tools."""

import json
import threading
from typing import Literal

import openai
import pydantic
import pytest

import tiny
from live_server import run_server
from tiltlm_engine.controls.constraint import compiler

HELLO = [{"role": "user", "content": "Hello"}]
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": NO_ARGUMENTS}}]


@pytest.fixture(scope="module")
def server():
    with run_server() as running:
        yield running


class Review(pydantic.BaseModel):
    mood: Literal["calm", "cross"]
    stars: int = pydantic.Field(ge=1, le=5)
    note: str | None = pydantic.Field(max_length=10)


def test_parse_gives_a_pydantic_object(server):
    steering = {"controls": [{"type": "steer", "vector": "calm"}]}
    reply = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Review, extra_body=steering
    )
    assert isinstance(reply.choices[0].message.parsed, Review)
    body = {"messages": HELLO, "response_format": {"type": "json_object"}, "max_tokens": 2}
    assert server.fetch("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"].startswith("{")


def test_other_requests_go_on_while_schemas_compile(server, monkeypatch):
    started, gate, compiled = threading.Semaphore(0), threading.Event(), compiler.compile_matcher
    monkeypatch.setattr(
        compiler, "compile_matcher", lambda *args: started.release() or gate.wait(60) and compiled(*args)
    )
    bodies = [{"prompt": "A", "controls": [{"type": "constraint", "regex": f"slow{k}"}]} for k in range(4)]
    waiting = [threading.Thread(target=server.fetch, args=("/v1/completions", body)) for body in bodies]
    for thread in waiting:
        thread.start()
        assert started.acquire(timeout=60)
    for controls in ([], [{"type": "niwf", "corpus": "notes"}]):
        assert server.fetch("/v1/completions", {"prompt": "A", "controls": controls})[0] == 200
    assert all(thread.is_alive() for thread in waiting)
    gate.set()
    for thread in waiting:
        thread.join()


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_with_logprobs_whole_and_streamed(server, max_tokens):
    prompts, fields = ["The lake is calm", "A"], {"max_tokens": max_tokens, "logprobs": 1, "temperature": 0}
    choices = server.client.completions.create(model="tiny", prompt=prompts, echo=True, **fields).choices
    events = list(server.client.completions.create(model="tiny", prompt=prompts, echo=True, stream=True, **fields))
    for choice, expected in zip(choices, tiny.engine().generate(prompts, prompt_logprobs=1, **fields), strict=True):
        logprobs, num_prompt_tokens = choice.logprobs, expected.prompt_tokens
        assert (
            choice.text == expected.prompt + expected.text
            and "".join(logprobs.tokens[:num_prompt_tokens]) == expected.prompt
        )
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        assert logprobs.token_logprobs[1:] == pytest.approx(
            expected.prompt_logprobs[1:] + expected.token_logprobs, abs=1e-4
        )
        assert logprobs.text_offset[:num_prompt_tokens] == [
            len("".join(logprobs.tokens[:end])) for end in range(num_prompt_tokens)
        ]
        parts = [part for event in events for part in event.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        for name in ("tokens", "text_offset"):
            assert [x for part in parts for x in getattr(part.logprobs, name)] == getattr(logprobs, name)


def test_no_op_values_of_unsupported_fields_are_accepted(server):
    body = {"messages": HELLO, "max_tokens": 5, "seed": 0}
    neutral = {"tools": TOOLS, "tool_choice": "none", "top_k": -1, "min_p": 0, "stop_token_ids": [], "stop": []}
    neutral |= {"chat_template_kwargs": {}, "response_format": {"type": "text"}, "add_generation_prompt": True}
    expected = server.fetch("/v1/chat/completions", body)[1]["choices"]
    assert server.fetch("/v1/chat/completions", body | neutral)[1]["choices"] == expected
    offers = [{"tools": TOOLS}, {"tools": [{"type": "custom"}]}, {"functions": [TOOLS[0]["function"]]}]
    with run_server(ignore_tools=True) as lenient:
        for offer in offers:
            status, response = server.fetch("/v1/chat/completions", body | offer)
            assert (status, response["error"]["param"]) == (400, *offer)
            assert response["error"]["message"].count("--ignore-tools") == 1
            assert lenient.fetch("/v1/chat/completions", body | offer)[1]["choices"] == expected
        forced = body | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
        assert lenient.fetch("/v1/chat/completions", forced)[1]["choices"][0]["finish_reason"] == "tool_calls"


LONG_CHAT = [{"role": "user", "content": "lake " * 2000}]


def test_an_overflow_has_openais_code_and_is_counted_as_too_long(server):
    message = "prompt is too long.*this model's maximum context length is"
    for create, fields, param in [
        (server.client.chat.completions.create, {"messages": LONG_CHAT}, "prompt"),
        (server.client.completions.create, {"prompt": "A", "max_tokens": 5000, "stream": True}, "max_tokens"),
        (server.client.responses.create, {"input": LONG_CHAT, "truncation": "auto"}, "input"),
        (server.client.responses.create, {"input": "A", "max_output_tokens": 5000}, "max_output_tokens"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message) as error:
            create(model="tiny", **fields)
        assert (error.value.code, error.value.param) == ("context_length_exceeded", param)
    assert b'tiltlm_requests_total{outcome="too_long"} 4.0' in server.fetch("/metrics")[1]


def test_the_limits_on_work_and_on_the_cache_are_no_overflow():
    with run_server(tiny.engine(cache_memory=60_000), max_work=900) as server:
        for fields, cause in [({"max_tokens": 10, "n": 100}, "token passes"), ({"max_tokens": 800}, "cache_memory")]:
            error = server.fetch("/v1/completions", {"prompt": "A", **fields})[1]["error"]
            assert error["code"] == "too_long" and cause in error["message"]


def test_lm_eval_gets_the_scores_of_its_transformers_backend(server, model_folder, tmp_path):
    lm_eval, words = pytest.importorskip("lm_eval"), tiny.TEXT.split()
    items = [
        {"question": " ".join(words[k : k + 6]), "choices": words[k + 6 : k + 10], "answer": k % 4} for k in range(20)
    ]
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    files = {"data_files": {"test": str(tmp_path / "items.jsonl")}, "cache_dir": str(tmp_path)}
    task = {"task": "next_word", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    task |= {"doc_to_target": "answer", "metric_list": [{"metric": "acc"}]}
    server_options = {"model": "tiny", "base_url": f"{server.url}/v1/completions", "tokenizer": str(model_folder)}
    reports = [
        lm_eval.simple_evaluate(backend, options, [dict(task)], batch_size=4, device="cpu", bootstrap_iters=0)
        for backend, options in (("local-completions", server_options), ("hf", {"pretrained": str(model_folder)}))
    ]
    scores = [[x for item in run["samples"]["next_word"] for x in item["filtered_resps"]] for run in reports]
    assert len(scores[0]) == 80 and [x for x, _ in scores[0]] == pytest.approx([x for x, _ in scores[1]], abs=1e-3)
    assert [x for _, x in scores[0]] == [x for _, x in scores[1]]
    assert reports[0]["results"]["next_word"]["acc,none"] == reports[1]["results"]["next_word"]["acc,none"]
