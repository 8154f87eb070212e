"""Other people's directions in the commands, in batch rows, in presets and over HTTP."""

import base64
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tiny
from live_server import run_server
from tiltlm import Probe, Steer

VECTOR = tiny.vector(0, [1])
DIRECTION = VECTOR.directions[1]
INLINE = {"1": DIRECTION.tolist()}, {"1": base64.b64encode(DIRECTION.numpy().tobytes()).decode()}
FEATURE = "sae#2"


@pytest.fixture(scope="module")
def expected():
    [sample], [plain] = (tiny.engine().generate("The", controls=x, seed=0, max_tokens=6) for x in ([Steer(VECTOR)], []))
    assert sample.text != plain.text
    return sample.text


@pytest.fixture
def files(run):
    Path("sae").mkdir()
    Path("sae/cfg.json").write_text('{"hook_name": "blocks.1.hook_resid_post"}')
    save_file({"W_dec": torch.stack([-DIRECTION, -DIRECTION, DIRECTION])}, "sae/sae_weights.safetensors")
    torch.save(DIRECTION / 2, "half.pt")
    np.save("rows.npy", np.stack([np.zeros(32), DIRECTION]))


def test_flags_and_presets_take_every_kind_of_file(run, files, expected):
    Path("preset.toml").write_text(f'controls = [{{ type = "steer", vector = "{FEATURE}" }}]')
    Path("inline.toml").write_text(f'controls = [{{ type = "steer", vector = {{ 1 = "{INLINE[1]["1"]}" }} }}]')
    vectors = [f"--vector={name}" for name in ("sae#2", "half.pt#1:2", "rows.npy")]
    for flag in (*vectors, "--preset=preset.toml", "--preset=inline.toml"):
        assert json.loads(run("generate", "The", flag, "--seed", 0, "--max-tokens", 6, "--json"))["text"] == expected
    shown = json.loads(run("vector", "show", "sae#2", "--json"))
    assert (shown["layers"], shown["feature"], shown["width"]) == ([1], 2, 32)
    assert "is not a vector" in run("vector", "convert", "rows.npy", "-o", "half.pt", status=2)


@pytest.mark.slow
def test_batch_rows_take_inline_vectors_and_a_job_notices_a_changed_feature(run, files, expected):
    rows = [{"prompt": "The", "seed": 0, "controls": [{"type": "steer", "vector": x}]} for x in (*INLINE, FEATURE)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("batch", "rows.jsonl", "-o", "out.jsonl", "--max-tokens", 6)
    assert [json.loads(line)["text"] for line in Path("out.jsonl").read_text().splitlines()] == [expected] * 3
    run(*(job := ["batch", "notes.txt", "-o", "more.jsonl", "--vector", FEATURE, "--max-tokens", 2]), "--limit", 1)
    save_file({"W_dec": torch.ones(3, 32)}, "sae/sae_weights.safetensors")
    assert "whose content differs" in run(*job, status=2)


@pytest.mark.slow
def test_a_server_takes_inline_vectors_but_no_path_and_repeats_no_value(files, expected, caplog):
    def send(vector, **more):
        body = {"model": "tiny", "prompt": "The", "seed": 0, "max_tokens": 6, "top_k": 0}
        return server.fetch("/v1/completions", body | {"controls": [{"type": "steer", "vector": vector, **more}]})

    engine = tiny.engine()
    [steered] = engine.generate("The", controls=[Steer(VECTOR)], seed=0, max_tokens=6, top_k=0)
    [[reading]] = engine.generate("The", controls=[Probe(VECTOR)], max_tokens=1)[0].readings
    with caplog.at_level(logging.DEBUG, "tiltlm"), run_server(engine, max_body=50_000) as server:
        for vector in INLINE:
            conditions = ({"vector": vector, "above": reading + gap, "pool": "prompt"} for gap in (-0.1, 0.1))
            met, unmet = (send(vector, when=when)[1]["choices"][0]["text"] for when in conditions)
            assert met == steered.text != unmet
            assert send(vector)[1]["choices"][0]["text"] == steered.text
        assert "no vector is registered" in send("sae#2")[1]["error"]["message"]
        for vector, cause in (({"1": [0.125] * 5000}, "width 5000"), ({"1": "0.125" * 5000}, "not base64")):
            status, reply = send(vector)
            assert status == 400 and cause in reply["error"]["message"] and "0.125" not in json.dumps(reply)
        assert send({"1": [0.125] * 10_000})[0] == 413
    assert "status=400" in caplog.text and "0.125, " not in caplog.text and INLINE[1]["1"][:20] not in caplog.text
