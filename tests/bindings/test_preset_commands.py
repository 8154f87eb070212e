"""Tests of --preset in `generate`, `batch` and `serve`."""

import json
import os
import signal
import urllib.request
from pathlib import Path

import pytest

import tiny
from batches import read_records, sorted_records, write_rows
from http_load import serving
from tiltlm import Ban, LogitBias, Steer
from tiltlm.batch.tasks import row_seed

SHOP = """\
system = "Be brief."
seed = 4
temperature = 0.5
max_tokens = 9
ignore_eos = true
controls = [{ type = "steer", vector = "warm.safetensors", strength = 4 }]
"""
PRESET = "--preset", "shop/support.toml"


@pytest.fixture(autouse=True)
def shop(run):
    Path("shop").mkdir()
    tiny.vector().save("shop/warm.safetensors")
    Path("shop/support.toml").write_text(SHOP)


@pytest.fixture(scope="module")
def expected():
    engine = tiny.engine()

    def tokens(*controls, system="Be brief.", vector=0, **fields):
        turns = [{"role": "system", "content": system}, {"role": "user", "content": "The lake"}]
        fields = {"seed": 4, "temperature": 0.5, "max_tokens": 9, "ignore_eos": True} | fields
        steer = [] if vector is None else [Steer(tiny.vector(vector), 4)]
        return engine.generate(messages=turns, controls=[*steer, *controls], **fields)[0].token_ids

    return tokens


def test_generate_takes_a_preset_and_flags_win_or_add(run, expected):
    record = json.loads(run("generate", "The lake", *PRESET, "--compare", "--json"))
    assert record["token_ids"] == expected() != record["unsteered"]["token_ids"] == expected(vector=None)
    flags = "--temperature", 2, "--seed", 1, "--system", "Be long.", "--logit-bias", "9=3"
    record = json.loads(run("generate", "The lake", *PRESET, *flags, "--json"))
    assert record["token_ids"] == expected(LogitBias({9: 3}), system="Be long.", temperature=2, seed=1)


def test_a_row_wins_over_flags_and_flags_over_the_preset(run, expected):
    turns = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "The lake"}]
    own = {"messages": turns, "seed": 7, "max_tokens": 4, "controls": [{"type": "ban", "phrases": ["a"]}]}
    write_rows([{"prompt": "The lake"}, own])
    run("batch", "in.jsonl", "-o", "out.jsonl", "--ordered", *PRESET, "--max-tokens", 6, "--logit-bias", "9=5")
    assert [record["token_ids"] for record in read_records()] == [
        expected(LogitBias({9: 5}), max_tokens=6, seed=row_seed(4, 0)),
        expected(Ban("a"), system="Mine.", max_tokens=4, seed=7),
    ]


def test_a_job_resumes_only_with_the_same_preset_and_files_wherever_they_are(run):
    write_rows([{"prompt": "The lake"}] * 3)
    job, path = ("batch", "in.jsonl", "-o", "out.jsonl", "--no-prefix-cache"), Path("shop/support.toml")
    run("batch", "in.jsonl", "-o", "whole.jsonl", "--no-prefix-cache", *PRESET)
    run(*job, *PRESET, "--limit", 1)
    assert "a preset's system" in run(*job, status=2)
    for old, new, cause in [("0.5", "0.6", "temperature 0.5, not 0.6"), ("strength = 4", "strength = 5", "controls")]:
        path.write_text(SHOP.replace(old, new))
        assert f"a preset's {cause}" in run(*job, *PRESET, status=2)
    path.write_text("# A comment\n" + SHOP)
    tiny.vector(1).save("shop/warm.safetensors")
    assert "a file whose content differs" in run(*job, *PRESET, status=2)
    tiny.vector().save("shop/warm.safetensors")
    Path("shop").rename("moved")
    run(*job, "--preset", "moved/support.toml")
    assert sorted_records() == sorted_records("whole.jsonl")


@pytest.mark.parametrize("command", ["generate A", "batch notes.txt -o out.jsonl", "serve --port 0"])
def test_a_mistake_stops_each_command_before_it_begins(run, command, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("shop/warm.safetensors").rename("warm.safetensors")
    assert "support.toml: controls[0].vector: there is no file" in run(*command.split(), *PRESET, status=2)
    assert not Path("out.jsonl").exists()


def test_a_served_presets_name_is_its_own(run):
    assert "are both named 'support'" in run("serve", *PRESET, "--model-name", "support", status=2)
    assert "are named 'support'" in run("serve", *PRESET, "--preset", "support=other.json", status=2)


def test_a_preset_may_use_a_plugins_control(run):
    Path("p.json").write_text('{"controls": [{"type": "initial", "letter": "l"}]}')
    plugin = "--plugin", Path(__file__).parents[2] / "examples" / "my_controls.py", "--seed", 0
    control = "--control", '{"type": "initial", "letter": "l"}'
    assert run("generate", "A", "--preset", "p.json", *plugin) == run("generate", "A", *control, *plugin)


@pytest.mark.slow
def test_sighup_reloads_presets_and_a_mistake_keeps_the_old_one(model_folder, expected):
    Path("named.toml").write_text(SHOP.replace("warm.safetensors", "warm"))
    settings = {"MODEL": model_folder, "DTYPE": "float32", "DEVICE": "cpu", "VECTOR": "shop/warm.safetensors"}
    settings |= {"PRESET": "shop/support.toml other=named.toml"}
    with serving(env=os.environ | {f"TILTLM_{name}": str(x) for name, x in settings.items()}) as (process, port):

        def chat(model):
            body = json.dumps({"model": model, "messages": [{"role": "user", "content": "The lake"}], "top_k": 50})
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", body.encode()) as reply:
                return json.load(reply)["choices"][0]["token_ids"]

        def reload(log_message):
            process.send_signal(signal.SIGHUP)
            return next(line for line in process.stderr if log_message in line)

        assert chat("support") == chat("other") == expected()
        tiny.vector(1).save("shop/warm.safetensors")
        Path("shop/support.toml").write_text(SHOP.replace("0.5", "-1"))
        assert "support.toml: temperature must be" in reload("the old files stay")
        assert chat("support") == expected() != chat("other") == expected(vector=1)
        Path("shop/support.toml").write_text(SHOP.replace("0.5", "2"))
        reload("reloaded 3 files")
        assert chat("support") == expected(vector=1, temperature=2) != expected(vector=1)
