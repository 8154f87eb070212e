"""Tests of presets as the server's models."""

import json
import logging

import openai
import pytest

import tiny
from live_server import engine_with_assets, run_server
from tiltlm.presets import Preset, Presets
from tiltlm.server import create_app
from tiltlm_engine.base.errors import TiltError

SYSTEM, HELLO = {"role": "system", "content": "Be calm."}, {"role": "user", "content": "Hello"}
SETTINGS = {"temperature": 0.7, "seed": 3, "max_tokens": 20}
STEER, BAN = {"type": "steer", "vector": "calm"}, {"type": "ban", "phrases": ["the"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    tiny.vector().save(folder / "voice.safetensors")  # the same as the registered "calm"
    fields = {"system": SYSTEM["content"], "controls": [STEER | {"vector": "voice.safetensors"}], **SETTINGS}
    (folder / "support.json").write_text(json.dumps(fields))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with run_server(presets={"support": folder / "support.json", "shop/plain": Preset({})}) as running:
        yield running


def chat(server, model, messages=(HELLO,), **fields):
    return server.client.chat.completions.create(model=model, messages=list(messages), **fields)


def test_choosing_a_preset_gives_the_tokens_of_the_explicit_request_on_every_route(server):
    client, steering = server.client, {"controls": [STEER]}
    [explicit] = chat(server, "tiny", [SYSTEM, HELLO], **SETTINGS, extra_body=steering).choices
    assert explicit.token_ids != chat(server, "tiny", [SYSTEM, HELLO], **SETTINGS).choices[0].token_ids
    reply, chunks = chat(server, "support"), list(chat(server, "support", stream=True))
    response = client.responses.create(model="support", input="Hello")
    assert reply.choices[0].token_ids == response.token_ids == explicit.token_ids
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == explicit.message.content

    completion = client.completions.create(model="support", prompt="The lake")
    [explicit] = client.completions.create(model="tiny", prompt="The lake", **SETTINGS, extra_body=steering).choices
    assert completion.choices[0].token_ids == explicit.token_ids and len(explicit.token_ids) == 20
    assert {x.model for x in (reply, *chunks, response, completion)} == {"support"}


def test_a_requests_fields_win_and_its_controls_add(server):
    own = {"seed": 4, "max_completion_tokens": 9, "logit_bias": {"70": 3}}
    messages = [{"role": "developer", "content": "Be loud."}, HELLO]
    explicit = chat(server, "tiny", messages, temperature=0.7, **own, extra_body={"controls": [STEER, BAN]})
    assert chat(server, "support", messages, **own, extra_body={"controls": [BAN]}).choices == explicit.choices


def test_presets_are_listed_by_name_alone(server, folder):
    assert [model.id for model in server.client.models.list()] == ["tiny", "support", "shop/plain"]
    assert server.client.models.retrieve("shop/plain").parent == "tiny"
    assets = server.fetch("/v1/assets")[1]
    assert assets["presets"] == [{"name": "support"}, {"name": "shop/plain"}] and folder.name not in json.dumps(assets)
    with pytest.raises(openai.NotFoundError, match="runs 'tiny' and the presets 'support', 'shop/plain'"):
        chat(server, "sales")


def test_a_client_of_a_preset_still_cannot_name_a_path(server, folder):
    with pytest.raises(openai.BadRequestError):
        chat(server, "support", extra_body={"controls": [STEER | {"vector": str(folder / "voice.safetensors")}]})


def test_a_reload_reaches_the_next_request_and_the_log_names_the_preset(tmp_path, caplog):
    (path := tmp_path / "short.toml").write_text("max_tokens = 2")
    presets = Presets({"short": path}, engine := engine_with_assets())
    with caplog.at_level(logging.INFO, "tiltlm.requests"), run_server(engine, presets=presets) as server:
        assert chat(server, "short", seed=1).usage.completion_tokens == 2
        path.write_text("max_tokens = 3")
        assert presets.reload() == [] and chat(server, "short", seed=1).usage.completion_tokens == 3
    assert [x.facts["preset"] for x in caplog.records if x.name == "tiltlm.requests"] == ["short"] * 2


def test_a_preset_cannot_hide_the_model(server):
    with pytest.raises(TiltError, match="both named 'tiny'"):
        create_app(server.engine, model_name="tiny", presets={"tiny": Preset({})})
