"""Tests of operating a server: the access log, request ids, environment variables and reloads."""

import concurrent.futures.thread
import json
import logging
import os
import re
import signal
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import openai
import pytest

import tiny
from http_load import serving, until
from live_server import run_server
from tiltlm import Engine, TiltError, Valence
from tiltlm.cli.serve import _catch_sighup, _reload_loop

SECRET = "The lake was a secret " * 5


def test_each_request_has_one_line_and_an_id_and_no_prompt_or_key(caplog):
    caplog.set_level(logging.INFO, "tiltlm.requests")
    with run_server(api_key="none") as server:
        create = server.client.completions.with_raw_response.create
        fields = {"model": "tiny", "prompt": SECRET, "max_tokens": 5, "user": "a secret name"}
        body = {"ignore_eos": True, "controls": [{"type": "niwf", "corpus": "notes"}]}
        replies = [create(**fields, extra_body=body, extra_headers={"x-request-id": x}) for x in ("job-7", "a b")]
        with pytest.raises(openai.BadRequestError) as rejected:
            create(**fields, extra_body={"controls": [{"type": SECRET}]})
        with pytest.raises(openai.AuthenticationError) as unknown:
            create(**fields, extra_headers={"authorization": "Bearer a secret"})
        server.fetch("/health"), server.fetch("/absent?key=secret")
        until(lambda: len(caplog.records) == 5)
    ids = [reply.headers["x-request-id"] for reply in (*replies, rejected.value.response, unknown.value.response)]
    assert ids[0] == "job-7" and all(re.fullmatch("req-[0-9a-f]{24}", request_id) for request_id in ids[1:])
    lines = {record.facts["request_id"]: record.facts for record in caplog.records}
    outcomes = [lines[request_id]["outcome"] for request_id in ids]
    assert outcomes == ["ok", "ok", "invalid_request", "invalid_api_key"]
    second, usage = lines[ids[1]], replies[1].parse().usage
    assert second["prompt_tokens"] == usage.prompt_tokens
    assert (second["completion_tokens"], second["controls"]) == (5, ["niwf"])
    assert second["cached_tokens"] == usage.prompt_tokens_details.cached_tokens > 0
    assert 0 < second["prepare_ms"] <= second["first_token_ms"] <= second["total_ms"]
    assert "secret" not in caplog.text + json.dumps(lines) and "request_id=job-7 method=POST" in caplog.text


@pytest.mark.slow
def test_a_reload_under_load_loses_no_request_and_a_bad_file_changes_nothing(model_folder, tmp_path):
    words = tmp_path / "words.csv"
    body = {"prompt": "The", "max_tokens": 30, "top_k": 50, "seed": 0, "ignore_eos": True}
    lexicons, expected = ("lake,1\nkey,-1\n", "key,1\nlake,-1\n"), []
    for number, text in enumerate(lexicons):
        (path := tmp_path / f"{number}.csv").write_text(text)
        control = Valence("positive", lexicon=path, strength=30)
        expected.append(tiny.engine().generate(**body, controls=[control])[0].text)
    body["controls"] = [{"type": "valence", "target": "positive", "lexicon": "mood", "strength": 30}]
    words.write_text(lexicons[0])
    settings = {"MODEL": model_folder, "DTYPE": "float32", "DEVICE": "cpu", "LEXICON": f"mood={words}"}
    settings |= {"LOG_FORMAT": "json", "PORT": "tcp://a-service:80"}
    environment = os.environ | {f"TILTLM_{name}": str(value) for name, value in settings.items()}
    with serving(env=environment | {"OMP_NUM_THREADS": "1"}) as (process, port), ThreadPoolExecutor(4) as clients:

        def complete():
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode()) as reply:
                return json.load(reply)["choices"][0]["text"]

        def reload(text, log_message):
            words.write_text(text)
            futures = [clients.submit(complete) for _ in range(40)]
            futures[0].result()
            process.send_signal(signal.SIGHUP)
            next(line for line in process.stderr if log_message in json.loads(line).get("message", ""))
            return complete(), {future.result() for future in futures}

        assert complete() == expected[0] != expected[1]
        assert reload("lake,good\n", "the old files stay") == (expected[0], {expected[0]})
        after, meanwhile = reload(lexicons[1], "reloaded 1 files")
        assert after == expected[1] and expected[0] in meanwhile <= set(expected)


def test_a_sighup_that_interrupts_a_thread_pools_submit_does_not_deadlock():
    """The server's main thread holds this lock for a moment in each request."""
    lock, before, registry = concurrent.futures.thread._global_shutdown_lock, signal.getsignal(signal.SIGHUP), Mock()
    threading.Thread(target=_reload_loop, args=[registry, {}, _catch_sighup()], daemon=True).start()
    rescue = threading.Timer(30, lock.release)
    lock.acquire(), rescue.start()
    signal.raise_signal(signal.SIGHUP)
    rescue.cancel(), signal.signal(signal.SIGHUP, before)
    assert lock.locked()
    lock.release()
    until(lambda: registry.register_all.call_count == 1)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_revision_pins_the_model(run, tmp_path, monkeypatch, weights):
    """Two commits of one model, laid out as the hub's cache keeps them."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--org--tiny" / "refs").mkdir(parents=True)
    for name, commit, family in (("main", "a" * 40, "gpt2"), ("old", "b" * 40, "llama")):
        (refs / name).write_text(commit)
        for part in (tiny.model(family), tiny.tokenizer()):
            part.save_pretrained(refs.parent / "snapshots" / commit)

    def text(*model, **options):
        return Engine(*model, dtype="float32", device="cpu", weights=weights, **options).generate("The", seed=0)[0].text

    assert text("org/tiny", revision="old") == text(refs.parent / "snapshots" / ("b" * 40)) != text("org/tiny")
    with pytest.raises(TiltError, match="org/tiny"):
        text("org/tiny", revision="absent")
    Path("in.txt").write_text("The\n")
    run("batch", "in.txt", "-o", "out.jsonl", "--model", "org/tiny", "--revision", "old")
    assert "revision" in run("batch", "in.txt", "-o", "out.jsonl", "--model", "org/tiny", status=2)
