"""Hidden states and probes' readings through the command line, batches and the server."""

import base64
from pathlib import Path

import numpy as np
import pytest
import torch
from openai.types.responses import Response
from safetensors import safe_open

import tiny
from batches import read_records, write_rows
from live_server import engine_with_assets, run_server
from tiltlm import Probe, Steer
from vector_hooks import decoder_layers

TEXTS = ["The lake", "A road goes by the lake"]
PROBE = {"type": "probe", "vector": "calm", "layer": 1}
STORED = Path(__file__).parents[1] / "stored" / "states-v1.safetensors"


@torch.no_grad()
def hooked_states(text):
    """Returns transformers' outputs of each block, [layers, tokens, width]."""
    model, outputs = tiny.model(), []
    handles = [x.register_forward_hook(lambda _, __, y: outputs.append(y[0])) for x in decoder_layers(model)]
    model(torch.tensor([tiny.tokenizer().encode(text)]))
    for handle in handles:
        handle.remove()
    return torch.stack(outputs)


def read_states(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


@pytest.fixture(scope="module")
def server():
    with run_server(engine_with_assets(), hidden_states=True, max_reply=200_000) as running:
        yield running


def test_the_command_writes_each_tokens_states_or_pooled_ones(run, monkeypatch):
    monkeypatch.setattr("tiltlm.cli.states.TEXTS_AT_ONCE", 1)
    Path("texts.CSV").write_bytes("\ufeffid;Text\r\n1;{}\r\n\r\n2;{}\r\n".format(*TEXTS).encode())
    run("states", "texts.CSV", "-o", "out.safetensors")
    tensors, metadata = read_states("out.safetensors")
    lengths = tensors["lengths"].tolist()
    assert [tiny.tokenizer().decode(ids) for ids in tensors["token_ids"].split(lengths)] == TEXTS
    for states, text in zip(tensors["hidden_states"].split(lengths), TEXTS, strict=True):
        torch.testing.assert_close(states.transpose(0, 1), hooked_states(text), atol=1e-4, rtol=1e-5)
    stored, stored_metadata = read_states(STORED)
    assert {name: (x.dtype, x.ndim) for name, x in stored.items()} == {n: (x.dtype, x.ndim) for n, x in tensors.items()}
    assert metadata.keys() == stored_metadata.keys() and metadata["format_version"] == stored_metadata["format_version"]

    run("states", "texts.CSV", "-o", "out.safetensors", "--layer", -1, "--pool", "mean")
    tensors, metadata = read_states("out.safetensors")
    expected = torch.stack([hooked_states(text)[1:].mean(1) for text in TEXTS])
    torch.testing.assert_close(tensors["hidden_states"], expected, atol=1e-4, rtol=1e-5)
    assert (metadata["layers"], metadata["pool"]) == ("[1]", "mean")


def test_the_command_refuses_with_the_cause_and_writes_nothing(run, monkeypatch):
    Path("texts.txt").write_text(f"The lake\n{'a road ' * 2000}\n")
    assert "text 2 of texts.txt" in run("states", "texts.txt", "-o", "out.safetensors", status=2)
    assert "is not a file of hidden states" in run("states", "notes.txt", "-o", "texts.txt", status=2)
    assert "--pool" in run("states", "notes.txt", "-o", "out.safetensors", "--pool", "max", status=2)
    monkeypatch.setattr("tiltlm.engine.MAX_STATES_BYTES", 100)
    Path("texts.txt").write_text("The lake\n")
    assert "the limit is 100" in run("states", "texts.txt", "-o", "out.safetensors", status=2)
    assert not Path("out.safetensors").exists()


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_the_server_returns_hidden_states(server, encoding):
    status, reply = server.fetch("/v1/hidden_states", {"input": TEXTS, "layers": [-1, 0], "encoding_format": encoding})
    assert status == 200 and reply["usage"]["prompt_tokens"] == sum(len(tiny.tokenizer().encode(x)) for x in TEXTS)
    for entry, text in zip(reply["data"], TEXTS, strict=True):
        values = np.frombuffer(base64.b64decode(entry["data"]), "<f4") if encoding == "base64" else entry["data"]
        np.testing.assert_allclose(
            np.reshape(values, entry["shape"]), hooked_states(text).flip(0), atol=1e-4, rtol=1e-5
        )
        assert entry["layers"] == [1, 0]


@pytest.mark.parametrize(
    ("body", "field", "message"),
    [
        ({"input": [5] * 500}, "input", "the limit is 200,000"),
        ({"input": [5] * 5000, "pool": "last"}, "input", "maximum context length"),
        ({"input": "a", "layers": [2]}, "layers", "blocks end at 1"),
        ({"input": "a", "pool": "max"}, "pool", "mean"),
        ({"input": "a", "layer": 1}, "layer", "did you mean 'layers'"),
        ({"input": [{"role": "user", "content": "a"}, 3]}, "input", ""),
        ({}, "input", "input"),
    ],
)
def test_the_server_refuses_with_the_cause(server, body, field, message):
    status, reply = server.fetch("/v1/hidden_states", body)
    assert (status, reply["error"]["param"]) == (400, field) and message in reply["error"]["message"]


def test_a_server_gives_no_hidden_states_by_default():
    with run_server(tiny.engine()) as server:
        status, reply = server.fetch("/v1/hidden_states", {"input": "a"})
    assert status == 404 and "--hidden-states" in reply["error"]["message"]


@pytest.mark.parametrize("n", [1, 20])  # a busy server merges events
def test_streamed_readings_are_the_engines(server, n):
    fields = {"prompt": "The lake", "max_tokens": 30, "seed": 0, "n": n}
    probes = [Probe(tiny.vector(), layer=1), Probe(tiny.vector(), layer=0)]
    expected = tiny.engine().generate(fields["prompt"], controls=probes, top_k=0, max_tokens=30, seed=0, n=n)
    readings, body = [[[], []] for _ in expected], {"controls": [PROBE, PROBE | {"layer": 0}]}
    for event in server.client.completions.create(model="tiny", **fields, stream=True, extra_body=body):
        for whole, part in zip(readings[event.choices[0].index], event.choices[0].readings, strict=True):
            whole += part
    assert readings == [[pytest.approx(x, abs=1e-4) for x in sample.readings] for sample in expected]


def test_a_stopping_probe_is_a_content_filter_on_each_route(server):
    body = {"controls": [PROBE | {"above": -1e9, "stop": True}]}
    [choice] = server.client.completions.create(model="tiny", prompt="The lake", extra_body=body).choices
    assert (choice.finish_reason, choice.text) == ("content_filter", "")
    reply = server.client.responses.create(model="tiny", input="Hello", max_output_tokens=16, extra_body=body)
    assert Response.model_validate(reply.to_dict(), strict=True).incomplete_details.reason == "content_filter"


@pytest.mark.parametrize("is_condition", [False, True])
def test_a_batch_reports_readings_and_notices_that_a_probes_vector_changed(run, is_condition):
    for seed, name in enumerate(["read", "write"]):
        tiny.vector(seed).save(f"{name}.safetensors")
    entry, control = PROBE | {"vector": "read.safetensors", "above": 0.1}, Probe(tiny.vector(0), layer=1, above=0.1)
    if is_condition:
        entry = {"type": "steer", "vector": "write.safetensors", "when": entry}
        control = Steer(tiny.vector(1), when=control)
    write_rows([{"prompt": "The lake", "controls": [entry], "max_tokens": 6, "seed": 1}])
    run("batch", "in.jsonl", "-o", "out.jsonl")
    [record], [expected] = read_records(), tiny.engine().generate("The lake", controls=[control], max_tokens=6, seed=1)
    assert record["token_ids"] == expected.token_ids and ("readings" in record) != is_condition
    assert record.get("readings", []) == [pytest.approx(x, abs=1e-4) for x in expected.readings or []]
    tiny.vector(2).save("read.safetensors")
    assert "line 1" in run("batch", "in.jsonl", "-o", "out.jsonl", status=2) and read_records() == [record]
