"""Tests of the server's authentication, limits, failures and shutdown."""

import gc
import json
import os
import signal
import socket
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

import tiny
from faults import inject_fault, run_out_of_memory
from http_load import idle_metrics, metrics, raw_post, serving, soak, until
from live_server import GATES, LONG_REQUEST, engine_with_assets, run_server
from tiltlm_engine.controls.bias import MAX_CACHED_ROWS

PLAIN = {"prompt": "The", "max_tokens": 2, "ignore_eos": True}
WORDS, LABEL = sorted(set(tiny.TEXT.replace(".", "").split())), {"head": "mood", "label": "positive"}


def count_outcome(server, name):
    return metrics(server.port).get(f"tiltlm_requests_total {name}")


def test_the_key_guards_all_but_the_page_and_health(monkeypatch):
    monkeypatch.setenv("TILTLM_API_KEY", "open sesame")
    with run_server() as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.completions.create(model="tiny", prompt="A")
        assert server.client.with_options(api_key="open sesame").completions.create(model="tiny", prompt="A").choices
        statuses = [server.fetch(path)[0] for path in ("/", "/health", "/metrics", "/v1/models", "/v1/assets")]
        assert statuses == [200, 200, 401, 401, 401]
        assert server.fetch("/v1/models", headers={"authorization": "Bearer \xe9"})[0] == 401


def test_another_sites_page_is_rejected():
    with run_server() as server:
        assert server.fetch("/v1/completions", PLAIN, {"sec-fetch-site": "cross-site"})[0] == 403


def test_no_path_is_read_even_if_the_engine_would(tmp_path):
    files = {"corpus": tmp_path / "notes.txt", "lexicon": tmp_path / "words.tsv", "head": tmp_path / "head.safetensors"}
    files["corpus"].write_text(tiny.TEXT)
    files["lexicon"].write_text("calm\t0.9\nlake\t0.1\n")
    tiny.head().save(files["head"])
    bases = {"corpus": {"type": "niwf"}, "lexicon": {"type": "valence", "target": "positive"}}
    engine = engine_with_assets(allow_paths=True)
    controls = {x: bases.get(x, {"type": "pplm", "label": 0}) | {x: str(path)} for x, path in files.items()}
    assert all(engine.generate("The", controls=[control], max_tokens=1) for control in controls.values())
    with run_server(engine) as server:
        for kind, control in controls.items():
            status, reply = server.fetch("/v1/completions", PLAIN | {"controls": [control]})
            assert (status, reply["error"]["param"]) == (400, kind) and "is registered as" in reply["error"]["message"]


def test_a_large_body_gets_413_before_it_is_all_sent():
    with run_server(max_body=1000) as server:
        head = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\n"
        for rest in (b"content-length: 1001\r\n\r\n", b"transfer-encoding: chunked\r\n\r\n3e9\r\n" + b" " * 1001):
            with server.connect() as connection:
                connection.sendall(head + rest)
                assert connection.recv(12) == b"HTTP/1.1 413"
        assert server.fetch("/v1/completions", json.dumps(PLAIN).ljust(1000).encode())[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_and_a_disconnect_frees_its_slot(stream):
    with run_server(engine_with_assets(max_batch=1), max_queue=1) as server:
        with server.connect() as running, server.connect() as queued:
            for connection in (running, queued):
                connection.sendall(raw_post(LONG_REQUEST | {"stream": stream}))
            until(lambda: server.engine.stats().waiting == 1 and server.engine.stats().running == 1)
            with pytest.raises(openai.RateLimitError):
                server.client.completions.create(model="tiny", prompt="A")
            scraped = metrics(server.port)
            assert (scraped["tiltlm_queued_samples"], scraped["tiltlm_running_samples"]) == (1, 1)
            assert scraped["tiltlm_cache_used_bytes"] > 0
        server.wait_until_idle()
        assert server.engine.stats().generated_tokens < 1000 and until(
            lambda: count_outcome(server, "disconnected") == 2
        )
        assert server.fetch("/v1/completions", PLAIN | {"n": 5})[0] == 200


def test_a_stalled_reader_is_dropped():
    with run_server(stall_timeout=0.2) as server, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(raw_post(LONG_REQUEST | {"stream": True, "n": 8, "logprobs": 20}))
        until(lambda: count_outcome(server, "stalled"))
        server.wait_until_idle()
        assert server.engine.stats().generated_tokens < 8000


def test_a_time_out_ends_any_stage():
    with run_server(timeout=0.3) as server:
        assert server.fetch("/v1/completions", LONG_REQUEST)[0] == 408
        with pytest.raises(openai.APIError, match="0.3 seconds"):
            list(server.client.completions.create(model="tiny", prompt="", stream=True, extra_body=LONG_REQUEST))
        with server.connect() as connection:
            connection.sendall(raw_post(PLAIN)[:-3])
            assert connection.recv(12) == b"HTTP/1.1 408"
        server.wait_until_idle()


def test_max_work_limits_token_passes():
    pplm = [{"type": "pplm", "head": "mood", "label": 0, "iterations": 2}]  # 2 + 2 * 2 * 2 passes a token
    with run_server(max_work=101) as server:
        for fields, max_tokens in [({}, 100), ({"n": 4}, 25), ({"controls": pplm}, 10), ({"prompt": [[5], [6]]}, 49)]:
            body = {"prompt": [5], "ignore_eos": True} | fields
            assert server.fetch("/v1/completions", body | {"max_tokens": max_tokens})[0] == 200
            _, reply = server.fetch("/v1/completions", body | {"max_tokens": max_tokens + 1})
            assert "limit is 101" in reply["error"]["message"]
        chat_body = {"messages": [{"role": "user", "content": "A"}], "ignore_eos": True}
        assert server.fetch("/v1/chat/completions", chat_body)[1]["usage"]["total_tokens"] == 101


def test_others_are_served_while_a_bias_is_prepared():
    with run_server() as server, ThreadPoolExecutor(8) as pool:
        body = PLAIN | {"controls": [{"type": "held_bias"}]}
        held = [pool.submit(server.fetch, "/v1/completions", body) for _ in range(8)]
        assert GATES["reached"].wait(60)
        assert server.fetch("/v1/completions", PLAIN)[0] == 200 and not any(reply.done() for reply in held)
        GATES["prepare"].set()
        assert [reply.result()[0] for reply in held] == [200] * 8


def test_a_crashed_decode_loop_fails_requests_and_health(monkeypatch):
    engine = engine_with_assets()
    with run_server(engine) as server, ThreadPoolExecutor(2) as pool:
        full, streamed = (
            pool.submit(server.fetch, "/v1/completions", LONG_REQUEST | {"stream": x}) for x in (False, True)
        )
        until(lambda: server.engine.stats().running == 2)
        monkeypatch.setattr(engine, "step", lambda: 1 / 0)
        assert full.result()[0] == 503 and b"ZeroDivisionError" in streamed.result()[1].split(b"data: ")[-1]
        status, health = server.fetch("/health")
        assert status == 503 and "died" in health["error"] and server.fetch("/v1/completions", PLAIN)[0] == 503


def test_metrics_count_tokens_and_latencies():
    with run_server() as server:
        server.fetch("/v1/completions", PLAIN | {"prompt": [5, 6, 7], "max_tokens": 4})
        server.fetch("/v1/completions", PLAIN | {"n": 0})
        scraped = idle_metrics(server.port)
    counted = ["prompt_tokens_total", "generated_tokens_total", "requests_total ok", "requests_total invalid_request"]
    assert [scraped[f"tiltlm_{name}"] for name in counted] == [3, 4, 1, 1]
    assert [scraped[f"tiltlm_{name}_seconds_count"] for name in ("first_token", "between_tokens", "request")] == [1] * 3


def test_cache_hits_are_in_the_usage_and_the_metrics():
    with run_server() as server:
        fields = {"model": "tiny", "prompt": tiny.random_prompt(40), "n": 2}
        replies = [server.client.completions.create(**fields, extra_body={"cache_salt": salt}) for salt in "aba"]
        assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 0, 32]
        assert idle_metrics(server.port)["tiltlm_cached_tokens_total"] == 32


def test_running_out_of_memory_fails_no_request():
    engine = engine_with_assets()
    with inject_fault(engine, lambda rows: len(rows) > 2 and run_out_of_memory()), run_server(engine) as server:
        status, reply = server.fetch("/v1/completions", PLAIN | {"n": 7})
    assert status == 200 and reply["usage"]["completion_tokens"] == 14


@pytest.mark.slow
def test_finished_requests_leak_no_objects():
    def count_live_objects(numbers):
        soak(server.port, numbers, WORDS, LABEL)
        server.wait_until_idle()
        gc.collect()
        counts = Counter(map(type, gc.get_objects()))
        return Counter({kind.__name__: counts[kind] for kind in counts if "tiltlm" in str(kind.__module__)})

    with run_server() as server:
        before, after = count_live_objects(range(100)), count_live_objects(range(100, 500))
    grown = after - before
    del grown["Tape"], grown["_Graph"], grown["_Inputs"], grown["GraphEvent"]  # one for each new batch size
    # Recent bias rows are cached, up to a bound, and an idle thread may still hold its last request.
    assert grown.pop("_Entry") <= MAX_CACHED_ROWS and grown.pop("BiasRow") <= MAX_CACHED_ROWS
    assert grown.total() < 20, grown


@pytest.mark.slow
def test_the_command_outlasts_2000_mixed_requests_and_drains_on_sigterm(model_folder, tmp_path):
    (tmp_path / "notes.txt").write_text(tiny.TEXT)
    tiny.head().save(tmp_path / "head.safetensors")
    flags = ["--model", model_folder, "--corpus", tmp_path / "notes.txt", "--head", f"mood={tmp_path}/head.safetensors"]
    flags += ["--dtype", "float32", "--cache-memory", "8MB"]  # the prefix cache may fill all of its budget
    with serving(*flags, "--device", "cpu", env=os.environ | {"OMP_NUM_THREADS": "1"}) as (process, port):
        outcomes, warm = soak(port, range(1000), WORDS, LABEL), idle_metrics(port)
        outcomes, after = outcomes + soak(port, range(1000, 2000), WORDS, LABEL), idle_metrics(port)
        assert outcomes == {("good", 200): 1600, ("dropped", 200): 200, ("malformed", 400): 200}
        assert after["tiltlm_cache_used_bytes"] == after["tiltlm_bias_rows"] == 0
        assert after.get("process_resident_memory_bytes", 0) - warm.get("process_resident_memory_bytes", 0) < 15e6

        body = json.dumps({"prompt": "The", "max_tokens": 1000, "ignore_eos": True, "stream": True}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", body) as stream:
            process.send_signal(signal.SIGTERM)
            assert stream.read().count(b"data: ") == 1001
        assert process.wait(60) == 0  # though nobody read its log
        assert all(" info request_id=" in line or " warning PPMI" in line for line in process.stderr.readlines()[:-1])


def test_start_up_errors_name_their_cause(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in run("serve", "--port", taken.getsockname()[1], status=2)
    assert "absent" in run("serve", "--port", 0, "--corpus", "a=absent", status=2)
    assert "max_reply must be" in run("serve", "--max-reply", 0, status=2)
    assert "pplm_share" in run("serve", "--port", 0, "--pplm-share", 0, status=2)
    assert "named 'notes'" in run("serve", "--corpus", "notes.txt", "--corpus", Path("a/notes.csv"), status=2)
