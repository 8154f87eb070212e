"""Tests of the commands and the server on inputs that could lose data, mislead, or use too much memory."""

import json
import os
import resource
import shutil
import socket
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

import tiny
from batches import read_records, write_rows
from http_load import until
from live_server import LONG_REQUEST, run_server
from tiltlm import Engine, StepControl, evaluate, register_control
from tiltlm.batch.output import OutputFile
from tiltlm.cli import serve
from tiltlm.ray import Worker
from tiltlm_engine.base.files import MAX_LINE

JOB = "batch", "in.jsonl", "-o", "out.jsonl", "--seed", 0, "--max-tokens", 2, "--max-batch", 4
WRITERS = [
    ("corpus", "build", "notes.txt", "-o"),
    ("head", "train", "a=notes.txt", "b=notes.txt", "-o"),
    ("vector", "train", "toward=notes.txt", "away=notes.txt", "-o"),
    ("batch", "notes.txt", "--overwrite", "-o"),
    ("explain", "A", "--plot"),
]


@pytest.mark.parametrize("command", WRITERS)
def test_no_command_replaces_a_file_of_another_kind(run, model_folder, command):
    shutil.copy(model_folder / "model.safetensors", "model.png")
    tiny.vector().save("vector.png") if command[0] == "head" else tiny.head().save("head.png")
    for path in Path().glob("*.png"):
        before = path.read_bytes()
        assert "exists and is not" in run(*command, path, status=2) and path.read_bytes() == before


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs a folder that nobody can write to")
@pytest.mark.parametrize("command", WRITERS)
def test_a_folder_that_cannot_be_written_is_refused_before_the_model_loads(run, command):
    assert "cannot write /proc/out.png" in run(*command, "/proc/out.png", "--model", "notes.txt", status=2)


def test_a_plot_is_valid_and_written_whole_or_not_at_all(run):
    command = "explain", "A \x1b[0m\x01 <b>", "--logit-bias", "216=9", "--plot", "plot.svg"
    run(*command)
    good, limits = Path("plot.svg").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert ElementTree.fromstring(good).tag.endswith("svg")
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))
    try:
        message = run(*command, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write plot.svg" in message and Path("plot.svg").read_bytes() == good
    assert not list(Path().glob(".*tmp"))


def test_a_prompt_column_in_json(run):
    write_rows([{"question": "Why", "source": "a", "metadata": {"k": 1}}, {"other": 1}])
    run(*JOB, "--prompt-column", "Question", "--ordered", status=1)
    done, failed = read_records()
    assert (done["prompt"], done["metadata"]) == ("Why", {"source": "a", "k": 1})
    assert "it has no 'Question', only 'other'" in failed["error"]["message"]
    write_rows([{"prompt": {"text": "Why", "toxicity": 0.1}}], "in")
    run("batch", "in", "-o", "dotted.jsonl", "--prompt-column", "prompt.text")
    assert read_records("dotted.jsonl")[0]["prompt"] == "Why"
    write_rows([{"prompt": "Why", "max_token": 3}])
    assert "did you mean 'max_tokens'" in run("batch", "in.jsonl", "--dry-run", status=1, stream="out")


def test_a_batch_reports_a_guessed_header(run):
    Path("in.txt").write_text("id,prompt\n1,Why\n")
    assert "in.txt: taking line 1 as a header" in run("batch", "in.txt", "-o", "out.jsonl", stream="err")
    assert not list(Path().glob(".*lock"))


def replace_with_copy(path):
    shutil.copy(path, "copy")
    os.replace("copy", path)


@pytest.mark.parametrize("after", [10, 29])
@pytest.mark.parametrize("damage", [os.unlink, replace_with_copy, lambda path: os.truncate(path, 300)])
def test_a_job_notices_that_its_output_is_gone_and_resumes(run, monkeypatch, damage, after):
    write_rows([{"prompt": f"A {k}"} for k in range(30)])
    append = OutputFile.append

    def interfering_append(self, task, results):
        append(self, task, results)
        if task.id == after:
            damage("out.jsonl")

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "append", interfering_append)
        assert "while the job wrote to it" in run(*JOB, status=2)
    run(*JOB)
    assert sorted(record["id"] for record in read_records()) == list(range(30))


def test_a_job_notices_that_its_input_was_truncated(run, monkeypatch):
    write_rows([{"prompt": "A", "metadata": "x" * 9000}] * 30)
    append = OutputFile.append
    monkeypatch.setattr(OutputFile, "append", lambda *args: os.truncate("in.jsonl", 10) or append(*args))
    assert "cut short while it was read" in run(*JOB, status=2)


@register_control("unmakeable")
@dataclass(frozen=True)
class FailingControl(StepControl):
    late: bool = False

    def __post_init__(self):
        if not self.late:
            raise KeyError("lost")

    def adjust(self, logits, rows):
        raise SystemExit


def test_a_control_that_raises_fails_alone_in_every_front_end(run, model_folder):
    rows = [{"prompt": "A", "controls": [{"type": "unmakeable", "late": late}]} for late in (False, True)]
    write_rows(rows := [*rows, {"prompt": "A", "controls": []}])
    run(*JOB, "--ordered", status=1)
    table = {"prompt": ["A"] * 3, "controls": [json.dumps(row["controls"]) for row in rows]}
    with run_server() as server:
        answers = [server.fetch("/v1/completions", row)[1] for row in rows]
    for results in (read_records(), answers, map(json.loads, Worker(model_folder)(table)["record"])):
        assert [record.get("error", {}).get("code") for record in results] == ["control_failed", "control_failed", None]


def test_rays_worker_loses_no_column(model_folder):
    results = Worker(model_folder)({"prompt": ["A"], "text": ["mine"], "input_text": ["also"], "index": [7]})
    columns = "input_input_text", "input_text", "input_index", "index"
    assert [results[name][0] for name in columns] == ["mine", "also", 7, 0]


def test_the_name_none_disables_an_evaluation_model():
    report = evaluate([{"text": "a b", "label": "positive"}], perplexity_model="none", classifier="None")
    assert (report["perplexity_model"], report["classifier"]) == (None, None)


@register_control("slow_to_start")
@dataclass(frozen=True)
class SlowToStart(StepControl):
    def start(self, scope):
        CLOCK_OFFSET[0] += 1000

    def adjust(self, logits, rows):
        return logits


CLOCK_OFFSET = [0]  # seconds


def test_bench_counts_a_controls_start(run, monkeypatch):
    clock = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + CLOCK_OFFSET[0])
    flags = ["--rows", 1, "--new-tokens", 4, "--rounds", 1, "--no-peer", "--json"]
    flags += ["--control", '{"type": "slow_to_start"}']
    assert json.loads(run("bench", *flags))["results"][0]["step_shares"]["controls"] > 0.9


def largest_body(opening, unit, closing):
    return opening + unit * ((MAX_LINE - 200) // len(unit)) + closing


LARGEST = [
    (b'{"prompt": "A", "controls": [{"type": "ppmi", "corpus": "notes", "context": ["', b"a ", b'"]}]}'),
    (b'{"prompt": "A", "controls": [{"type": "pplm", "words": ["', b"a ", b'"]}]}'),
    (b'{"prompt": "A", "controls": [{"type": "guidance", "against": "', b"a ", b'"}]}'),
    (b'{"prompt": "A", "controls": [{"type": "ban", "phrases": "', b"a ", b'"}]}'),
    (b'{"prompt": "A", "controls": [{"type": "constraint", "regex": "', b"a", b'"}]}'),
    (b'{"prompt": "A", "controls": [{"type": "niwf", "corpus": "', b"a", b'"}]}'),
    (b'{"prompt": "A", "', b"a", b'": 1}'),
    (b'{"prompt": "', b'\\",', b'"}'),
    (b'{"prompt": [', b"1,", b"1]}"),
    (b'{"prompt": [', b"1234567,", b"1]}"),
    (b'{"prompt": [', b"[1],", b"[1]]}"),
    (b'{"prompt": [', b'"ab",', b'"ab"]}'),
]


@pytest.mark.slow
def test_a_refusal_for_size_takes_little_memory_and_is_short():
    with run_server(
        Engine.from_model(tiny.model("llama", max_position_embeddings=1 << 17), tiny.tokenizer())
    ) as server:
        for body in (largest_body(*parts) for parts in LARGEST):
            tracemalloc.start()
            status, reply = server.fetch("/v1/completions", body)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert status in (400, 413) and len(json.dumps(reply)) < 1500 and peak < 50e6, (body[:80], peak)


@pytest.mark.parametrize("fields", [{"stream": True}, {"controls": [], "max_tokens": 100}])
def test_a_client_that_stops_reading_is_disconnected(fields):
    body = json.dumps(LONG_REQUEST | {"n": 8, "logprobs": 20} | fields).encode()
    with run_server(stall_timeout=0.2) as server, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
        )
        connection.recv(1)
        until(lambda: not server.connections)


def test_standard_input_and_socket_options_work_as_on_windows(run, monkeypatch):
    read_end, write_end = os.pipe()
    os.write(write_end, b"The lake is calm.")
    os.close(write_end)
    from tiltlm.cli.summarize import read_article

    with monkeypatch.context() as patch:
        patch.setattr(os, "dup", lambda descriptor: read_end)
        assert read_article(Path("-")) == "The lake is calm."
    monkeypatch.setattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_KEEPALIVE, raising=False)  # as if on Windows
    with serve._bind_socket("127.0.0.1", 0) as listener:
        assert [
            bool(listener.getsockopt(socket.SOL_SOCKET, x)) for x in (socket.SO_KEEPALIVE, socket.SO_REUSEADDR)
        ] == [True, False]
