"""Tests of the OpenAI-compatible routes, with the official client against a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from fastapi import FastAPI
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from live_server import LiveServer, engine_with_assets, run_server
from tiltlm import Engine, LogitBias, Request
from tiltlm.openai_api.parser import UNSUPPORTED

HELLO = [{"role": "user", "content": "Hello"}]
CONTROLS = [
    [],
    [{"type": "niwf", "corpus": "notes"}],
    [{"type": "ppmi", "corpus": "notes", "context": ["cipher"], "min_count": 1, "strength": 3}],
    [{"type": "valence", "target": "negative", "lexicon": "words"}],
    [{"type": "lookahead", "head": "mood", "label": "positive"}],
    [{"type": "pplm", "head": "mood", "label": "positive", "iterations": 3}],
    [{"type": "pplm", "head": "mood", "label": 0, "iterations": 2, "threshold": "dynamic", "lexicon": "words"}],
]


@pytest.fixture(scope="module")
def server():
    with run_server() as running:
        yield running


@pytest.fixture(scope="module")
def offline():
    return engine_with_assets()


def complete(server, **options):
    return server.client.completions.create(**{"model": "tiny", "prompt": "The lake", "seed": 1} | options)


def chat(server, **options):
    return server.client.chat.completions.create(**{"model": "tiny", "messages": HELLO, "seed": 1} | options)


def test_models_and_assets(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="runs 'tiny'"):
        complete(server, model="other")
    _, assets = server.fetch("/v1/assets")
    assert assets["corpora"] == [{"name": "notes", "sentences": 12}] and assets["lexicons"] == [{"name": "words"}]
    assert assets["heads"] == [{"name": "mood", "labels": ["negative", "positive"]}]
    assert assets["vectors"] == [{"name": "calm", "layers": [0, 1]}] and not assets["packaged_vector"]
    assert server.fetch("/health") == (200, {"status": "ok"})
    assert server.fetch("/v1/nothing")[1]["error"]["code"] == "unknown_route"


def test_vectors_and_guidance_keep_openais_top_k(server, offline):
    controls = [{"type": "steer", "vector": "calm"}, {"type": "guidance", "against": "A key", "plausibility": 0}]
    [expected] = offline.generate("The lake", seed=1, top_k=0, max_tokens=16, controls=controls)
    assert complete(server, extra_body={"controls": controls}).choices[0].text == expected.text


def test_completions_have_openais_defaults_and_order(server, offline):
    reply = complete(server, prompt=["The lake", "A cipher"], n=2)
    expected = offline.generate(["The lake", "A cipher"], n=2, seed=1, top_k=0, max_tokens=16)
    assert [(x.index, x.text, x.finish_reason) for x in reply.choices] == [
        (index, x.text, x.finish_reason) for index, x in enumerate(expected)
    ]
    prompt, num_output = expected[0].prompt_tokens + expected[2].prompt_tokens, sum(len(x.token_ids) for x in expected)
    assert reply.usage.to_dict() == {
        "prompt_tokens": prompt,
        "completion_tokens": num_output,
        "total_tokens": prompt + num_output,
        "prompt_tokens_details": {"cached_tokens": None},
    }
    openai.types.Completion.model_validate(reply.to_dict())
    assert complete(server, prompt=tiny.tokenizer().encode("The lake"), echo=True).choices[0].text == (
        "The lake" + expected[0].text
    )
    assert complete(server, top_p=0).choices[0].text == complete(server, temperature=0).choices[0].text


@pytest.mark.parametrize("n", [3, 40])  # the second is a busy server, whose events hold several tokens
def test_streamed_chunks_concatenate_to_the_full_response(server, n):
    stop = complete(server).choices[0].text[9:12]
    options = {"n": n, "stop": [stop], "logprobs": 2}
    full = complete(server, **options)
    *chunks, last = complete(server, stream=True, stream_options={"include_usage": True}, **options)
    assert last.choices == [] and last.usage == full.usage and full.choices[0].finish_reason == "stop"
    for choice in full.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text and stop not in choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            assert [x for part in parts for x in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)


def test_logprobs_are_the_models_under_logit_bias(server):
    tokenizer, ids = tiny.tokenizer(), tiny.tokenizer().encode("The lake")
    [word] = tokenizer.encode(" cipher")
    logits = tiny.model()(torch.tensor([ids])).logits[0, -1].detach()
    logits[word] += 9
    top = logits.log_softmax(0).topk(3)
    logprobs = complete(server, logit_bias={str(word): 9}, logprobs=3, temperature=0, max_tokens=2).choices[0].logprobs
    assert logprobs.tokens[0] == " cipher" and logprobs.text_offset == [8, 15]
    assert list(logprobs.top_logprobs[0].values()) == pytest.approx(top.values.tolist(), abs=1e-4)


def test_a_chat_reply_runs_to_its_end(server, offline):
    reply = chat(server, n=2, logit_bias={"0": 0.5})
    max_tokens = 1024 - reply.usage.prompt_tokens
    expected = offline.generate(
        messages=HELLO, n=2, seed=1, top_k=0, max_tokens=max_tokens, controls=[LogitBias({0: 0.5})]
    )
    assert [x.message.content for x in reply.choices] == [
        x.text for x in expected
    ] and reply.usage.completion_tokens > 64
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    endless = chat(server, extra_body={"ignore_eos": True})
    assert (endless.usage.total_tokens, endless.choices[0].finish_reason) == (1024, "length")


def test_chat_streams_and_reports_token_bytes(server):
    options = {"max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    full = chat(server, user="a", **options).choices[0]  # two tenants, since a cache hit rounds differently
    data = bytes(byte for entry in full.logprobs.content for byte in entry.bytes)
    assert data.decode(errors="replace") == full.message.content and "\ufffd" in full.message.content
    assert {len(entry.top_logprobs) for entry in full.logprobs.content} == {2}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    with server.client.chat.completions.stream(model="tiny", messages=parts, seed=1, user="b", **options) as stream:
        joined = [event for event in stream if event.type == "chunk"][-1].snapshot.choices[0]
    assert (joined.message.role, joined.message.content) == ("assistant", full.message.content)
    assert joined.logprobs.content == full.logprobs.content


def test_a_seeded_request_is_the_same_alone_offline_and_under_load(server, offline):
    def text(number):
        reply = complete(server, seed=number % 7, extra_body={"controls": CONTROLS[number % 7], "top_k": 20})
        return reply.choices[0].text

    alone = list(map(text, range(7)))
    requests = [Request("The lake", seed=seed, controls=CONTROLS[seed], top_k=20, max_tokens=16) for seed in range(7)]
    assert alone == [sample.text for sample in offline.generate(requests)] and len(set(alone)) == 7
    with ThreadPoolExecutor(28) as pool:
        assert list(pool.map(text, range(56))) == alone * 8


def test_the_response_has_tiltlms_extra_fields(server):
    extra = {"controls": CONTROLS[6], "trace": True, "lift": True, "id": "mine", "metadata": {"row": [1]}}
    reply = complete(server, seed=None, extra_body=extra, user="someone")
    [choice] = reply.choices
    assert (reply.id, reply.metadata, choice.label, choice.target) == ("mine", {"row": [1]}, "negative", "negative")
    assert len(choice.trace) == len(choice.token_lifts) == len(choice.token_ids)
    assert complete(server, seed=choice.seed, extra_body=extra).choices[0].token_ids == choice.token_ids


@pytest.mark.parametrize(
    ("call", "fields", "param"),
    [
        (complete, {"suffix": "end"}, "suffix"),
        (complete, {"best_of": 3}, "best_of"),
        (complete, {"echo": True, "logprobs": 1, "prompt_logprobs": 2}, "prompt_logprobs"),
        (complete, {"top_z": 1}, "top_z"),
        (complete, {"max_tokens": 5000, "stream": True}, "max_tokens"),
        (complete, {"logit_bias": {"a": 1}}, "logit_bias"),
        (complete, {"prompt": ["A"] * 600, "n": 2}, "prompt"),
        (chat, {"tools": [{"type": "function"}]}, "tools"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        (chat, {"messages": [{"role": "user", "content": "cipher " * 1100}]}, "prompt"),
    ],
)
def test_errors_name_the_field(server, call, fields, param):
    with pytest.raises(openai.BadRequestError) as error:
        call(server, extra_body=fields)
    assert (error.value.param, error.value.type) == (param, "invalid_request_error")
    assert param in error.value.body["message"]


def test_every_field_of_the_official_client_is_known(server):
    types = openai.types
    for path, base, params_type in [
        ("completions", {"prompt": "A"}, types.completion_create_params.CompletionCreateParamsBase),
        ("chat/completions", {"messages": HELLO}, types.chat.completion_create_params.CompletionCreateParamsBase),
        ("responses", {"input": HELLO}, types.responses.response_create_params.ResponseCreateParamsBase),
    ]:
        for name in params_type.__annotations__:
            assert "has no field" not in json.dumps(server.fetch(f"/v1/{path}", base | {"max_tokens": 1, name: "?"}))


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.floats()
    | st.sampled_from(["", "a", "text", "\ud800", "notes"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "role", "content", "1"]), inner)
    ),
    max_leaves=4,
)
OPENAI_FIELDS = "model", "best_of", "echo", "logit_bias", "stream", "stream_options", "functions"
FIELD_NAMES = [*Request.__dataclass_fields__, *UNSUPPORTED, *OPENAI_FIELDS]
CONTROL_FIELDS = [(control, name) for [control] in CONTROLS[1:] for name in [*control, "strength", "words"]]


@settings(max_examples=400)
@given(st.booleans(), st.sampled_from([*FIELD_NAMES, "top_logprobs", "max_completion_tokens"]), VALUES)
def test_no_value_of_any_field_is_a_server_error(server, is_chat, name, value):
    path, base = ("chat/completions", {"messages": HELLO}) if is_chat else ("completions", {"prompt": "A"})
    assert server.fetch(f"/v1/{path}", base | {"max_tokens": 2, name: value})[0] in (200, 400, 404)


@settings(max_examples=300)
@given(st.sampled_from(CONTROL_FIELDS), VALUES)
def test_no_value_in_a_control_is_a_server_error(server, control_field, value):
    control, name = control_field
    body = {"prompt": "A", "max_tokens": 2, "controls": [control | {name: value}]}
    assert server.fetch("/v1/completions", body)[0] in (200, 400)


def test_the_app_mounts_in_another_application():
    parent_app = FastAPI()

    @parent_app.get("/text")
    async def text():
        return {"text": (await server.engine.generate("The lake", seed=1, top_k=0, max_tokens=16))[0].text}

    with run_server(parent_app=parent_app) as server:
        assert LiveServer(server.port, server.engine).fetch("/text")[1] == {"text": complete(server).choices[0].text}


def test_a_model_on_the_transformers_runner_is_served():
    model = tiny.model("gemma")
    fields = {"seed": 1, "top_k": 0, "max_tokens": 900, "controls": [LogitBias({0: 3})], "min_tokens": 40}
    [expected] = Engine.from_model(model, tiny.tokenizer()).generate(messages=HELLO, **fields)
    with run_server(Engine.from_model(model, tiny.tokenizer())) as server:
        assert (
            chat(server, logit_bias={"0": 3}, extra_body={"min_tokens": 40}).choices[0].message.content == expected.text
        )
        assert expected.finish_reason == "stop" and len(expected.token_ids) > 1
