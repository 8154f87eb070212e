"""What real clients send: structured output, scoring, and chats that offer tools."""

import json
import threading
from typing import Literal

import openai
import pydantic
import pytest

import tiny
from served import served
from tiltlm_engine.controls.constraint import trial

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]


@pytest.fixture(scope="module")
def server():
    with served() as running:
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
    asked = {"messages": HELLO, "response_format": {"type": "json_object"}, "max_tokens": 2}
    assert server.fetch("/v1/chat/completions", asked)[1]["choices"][0]["message"]["content"].startswith("{")


def test_other_requests_go_on_while_schemas_compile(server, monkeypatch):
    began, gate, compiled = threading.Semaphore(0), threading.Event(), trial.compiled
    monkeypatch.setattr(trial, "compiled", lambda *given: began.release() or gate.wait(60) and compiled(*given))
    bodies = [{"prompt": "A", "controls": [{"type": "constraint", "regex": f"slow{k}"}]} for k in range(4)]
    waiting = [threading.Thread(target=server.fetch, args=("/v1/completions", body)) for body in bodies]
    for thread in waiting:
        thread.start()
        assert began.acquire(timeout=60)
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
    for choice, own in zip(choices, tiny.engine().generate(prompts, prompt_logprobs=1, **fields), strict=True):
        found, count = choice.logprobs, own.prompt_tokens
        assert choice.text == own.prompt + own.text and "".join(found.tokens[:count]) == own.prompt
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(own.prompt_logprobs[1:] + own.token_logprobs, abs=1e-4)
        assert found.text_offset[:count] == [len("".join(found.tokens[:place])) for place in range(count)]
        parts = [part for event in events for part in event.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        for name in ("tokens", "text_offset"):
            assert [x for part in parts for x in getattr(part.logprobs, name)] == getattr(found, name)


def test_values_that_ask_for_nothing(server):
    asked = {"messages": HELLO, "max_tokens": 5, "seed": 0}
    nothing = {"tools": TOOLS, "tool_choice": "none", "top_k": -1, "min_p": 0, "stop_token_ids": [], "stop": []}
    nothing |= {"chat_template_kwargs": {}, "response_format": {"type": "text"}, "add_generation_prompt": True}
    expected = server.fetch("/v1/chat/completions", asked)[1]["choices"]
    assert server.fetch("/v1/chat/completions", asked | nothing)[1]["choices"] == expected
    status, refusal = server.fetch("/v1/chat/completions", asked | {"tools": TOOLS})
    assert status == 400 and "--ignore-tools" in refusal["error"]["message"]
    with served(ignore_tools=True) as lenient:
        assert lenient.fetch("/v1/chat/completions", asked | {"tools": TOOLS})[1]["choices"] == expected
        assert lenient.fetch("/v1/chat/completions", asked | {"tools": TOOLS, "tool_choice": "required"})[0] == 400


LONG = [{"role": "user", "content": "lake " * 2000}]


def test_a_long_prompt_keeps_our_code(server):
    with pytest.raises(
        openai.BadRequestError, match="prompt is too long.*this model's maximum context length is"
    ) as error:
        server.client.chat.completions.create(model="tiny", messages=LONG)
    assert error.value.code == "too_long"


def test_langchain_sees_a_context_overflow(server):
    client = pytest.importorskip("langchain_openai").ChatOpenAI(
        model="tiny", base_url=f"{server.url}/v1", api_key="none"
    )
    with pytest.raises(pytest.importorskip("langchain_core.exceptions").ContextOverflowError):
        client.invoke(LONG)


def test_litellm_sees_a_context_overflow(server, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or it fetches one as it is imported
    litellm = pytest.importorskip("litellm")
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/tiny", LONG, api_base=f"{server.url}/v1", api_key="none")


def test_lm_eval_gets_the_scores_of_its_transformers_back_end(server, model_folder, tmp_path):
    lm_eval, words = pytest.importorskip("lm_eval"), tiny.TEXT.split()
    items = [
        {"question": " ".join(words[k : k + 6]), "choices": words[k + 6 : k + 10], "answer": k % 4} for k in range(20)
    ]
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    files = {"data_files": {"test": str(tmp_path / "items.jsonl")}, "cache_dir": str(tmp_path)}
    task = {"task": "next_word", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    task |= {"doc_to_target": "answer", "metric_list": [{"metric": "acc"}]}
    ours = {"model": "tiny", "base_url": f"{server.url}/v1/completions", "tokenizer": str(model_folder)}
    found = [
        lm_eval.simple_evaluate(kind, options, [dict(task)], batch_size=4, device="cpu", bootstrap_iters=0)
        for kind, options in (("local-completions", ours), ("hf", {"pretrained": str(model_folder)}))
    ]
    scores = [[x for item in own["samples"]["next_word"] for x in item["filtered_resps"]] for own in found]
    assert len(scores[0]) == 80 and [x for x, _ in scores[0]] == pytest.approx([x for x, _ in scores[1]], abs=1e-3)
    assert [x for _, x in scores[0]] == [x for _, x in scores[1]]
    assert found[0]["results"]["next_word"]["acc,none"] == found[1]["results"]["next_word"]["acc,none"]
