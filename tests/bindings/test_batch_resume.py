"""Tests that a resumed batch job loses no finished record and repeats none."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import tiny
from batches import main_with_sigint, mixed_rows, read_records, sorted_records, write_rows
from tiltlm.batch.output import OutputFile
from tiltlm_engine.runners.model_runner import ModelRunner

JOB = ("batch", "in.jsonl", "-o", "out.jsonl", "--seed", 1, "--max-batch", 8)
OUT = Path("out.jsonl")
WHOLE = (*JOB[:3], "whole.jsonl", *JOB[4:])
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def uninterrupted_run(run):
    def results(rows, *flags):
        write_rows(rows)
        run(*WHOLE, *flags, status=1)
        return sorted_records("whole.jsonl")

    return results


@pytest.fixture
def start_process(model_folder):
    """Starts the command in a new process, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tiltlm.engine", "tiltlm.cli", "transformers.models.gpt2.modeling_gpt2"])

    def process(*flags):
        arguments = [*map(str, [*JOB, *flags]), "--model", str(model_folder), "--dtype", "float32", "--device", "cpu"]
        (started := context.Process(target=main_with_sigint, args=[arguments])).start()
        return started

    return process


def output_size():
    return OUT.stat().st_size if OUT.exists() else 0


def complete_lines():
    return set(OUT.read_bytes().split(b"\n")[:-1]) if OUT.exists() else set()


@pytest.mark.slow
def test_a_job_killed_at_20_random_moments_resumes(uninterrupted_run, start_process):
    expected, rng, kept = uninterrupted_run(mixed_rows(600), "--ordered"), random.Random(0), set()
    for attempt in range(20):
        process, before = start_process("--ordered"), output_size()
        while attempt % 4 and output_size() <= before and process.is_alive():  # a quarter may die while starting
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.1 if attempt % 4 else 0.6))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and kept <= complete_lines()
        kept = complete_lines()
    (process := start_process("--ordered")).join()
    assert process.exitcode == 1 and 0 < len(kept) < len(expected) and read_records() == read_records("whole.jsonl")


@pytest.mark.slow
def test_a_running_job_locks_its_output_and_resumes_after_ctrl_c(uninterrupted_run, start_process, run):
    expected, process = uninterrupted_run(mixed_rows(200)), start_process()
    while not output_size() and process.is_alive():
        time.sleep(0.002)
    os.kill(process.pid, signal.SIGSTOP)
    assert "another job" in run(*JOB, "--overwrite", status=2)
    os.kill(process.pid, signal.SIGINT)
    os.kill(process.pid, signal.SIGCONT)
    process.join()
    assert process.exitcode == 130 and 0 < len(complete_lines()) < len(expected)
    run(*JOB, status=1)
    assert sorted_records() == expected


def test_a_job_resumes_after_a_full_disk(uninterrupted_run, run):
    expected, limits = uninterrupted_run(mixed_rows(40)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        message = run(*JOB, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in message and "the same command goes on" in message and output_size() == 5000
    run(*JOB, status=1)
    assert sorted_records() == expected


@pytest.mark.slow
def test_an_output_truncated_at_any_byte_resumes(uninterrupted_run, run):
    expected = uninterrupted_run(mixed_rows(36))
    run(*JOB, status=1)
    whole, row_digests, rng = OUT.read_bytes(), Path("out.jsonl.job.rows").read_bytes(), random.Random(0)
    ends = [offset for offset, byte in enumerate(whole) if byte == 10]
    for cut in [*rng.sample(range(len(whole)), 6), *rng.sample(ends, 3), *(x + 1 for x in rng.sample(ends, 6))]:
        OUT.write_bytes(whole[:cut] + b"\0" * (cut % 3 == 0) * 99)  # a crash may leave zeros
        Path("out.jsonl.job.rows").write_bytes(row_digests[: rng.randrange(len(row_digests))])
        run(*JOB, status=1)
        assert sorted_records() == expected


def test_samples_deleted_from_an_unseeded_job_come_back_the_same(run):
    write_rows([{"prompt": "A", "n": 3}])
    run(*JOB[:4])
    expected = sorted_records()
    OUT.write_text(OUT.read_text().splitlines()[1])
    run(*JOB[:4])
    assert sorted_records() == expected


def test_a_job_resumes_after_a_limit_and_appended_rows(uninterrupted_run, run):
    rows = mixed_rows(12)
    expected = uninterrupted_run(rows, "--ordered")
    write_rows(rows[:8])
    run(*JOB, "--limit", 2)
    assert {record["id"] for record in read_records()} == {0, "r1"}
    run(*JOB, status=1)
    write_rows(rows)
    assert "8 more were done before" in run(*JOB, "--ordered", status=1) and read_records() == read_records(
        "whole.jsonl"
    )
    assert [x["id"] for x in read_records()][:8] == [0, "r1", "r1", "r2", "r2", "r2", 3, "r3"]
    assert sorted_records() == expected
    before = OUT.read_bytes()
    run(*JOB, "--limit", 1, "--ordered", status=1)
    assert OUT.read_bytes() == before


def test_failed_rows_run_again_only_on_request(run):
    good = [{"prompt": "A"}, {"prompt": "B"}, {"id": "c", "prompt": "C"}, {"prompt": "D"}]
    write_rows([good[0], "{", good[2] | {"n": 0}, good[3] | {"n": -1}])
    run(*JOB, status=1)
    before = OUT.read_bytes()
    write_rows([*good[:3], good[3] | {"n": -1}])
    assert "--retry-failed" in run(*JOB, status=1) and OUT.read_bytes() == before
    run(*JOB, "--retry-failed", "--ordered", status=1)
    assert [(x["id"], "error" in x) for x in read_records()] == [(0, False), (1, False), ("c", False), (3, True)]
    write_rows(good)
    run(*JOB, "--retry-failed")
    run(*WHOLE)
    assert sorted_records() == sorted_records("whole.jsonl")


ROWS = [{"id": "a", "prompt": "A"}, {"id": "b", "prompt": "B", "controls": [{"type": "niwf", "corpus": "row.txt"}]}]


def save_other_model():
    tiny.model(n_inner=8).save_pretrained("model")


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (None, ["--temperature", 0.5], "temperature null, not 0.5"),
        (None, ["--seed", 2], "seed 1, not 2"),
        (None, ["--strength", 2], "controls"),
        (None, ["--weights", "int8"], 'weights null, not "int8"'),
        (save_other_model, [], 'not "model"'),
        (lambda: Path("notes.txt").write_text("Other notes."), [], "content differs"),
        (lambda: Path("row.txt").write_text("Other notes."), [], 'line 3 (id "b")'),
        (lambda: write_rows([{"id": "new", "prompt": "N"}, ROWS[0] | {"top_k": 3}, ROWS[1]]), [], 'line 2 (id "a")'),
        (lambda: write_rows(ROWS[1:]), [], 'the id "a", which the input lacks'),
        (lambda: Path("out.jsonl.job.json").unlink(), [], "says what made it"),
        (lambda: OUT.write_text("{\n" + OUT.read_text()), [], "line 1 of out.jsonl is not JSON"),
        (lambda: OUT.write_text('{"a": 1}\n'), [], "line 1 of out.jsonl is not a batch's record"),
    ],
)
def test_a_changed_job_is_refused_and_nothing_is_touched(run, model_folder, change, flags, cause):
    shutil.copytree(model_folder, "model")
    Path("row.txt").write_text(tiny.TEXT)
    write_rows(ROWS)
    run(*JOB, "--niwf-corpus", "notes.txt")
    job = [*JOB, "--niwf-corpus", "notes.txt", "--model", "model"]
    write_rows([{"id": "new", "prompt": "N"}, *ROWS])
    run(*job)  # neither the model's new path nor a new row is a change
    if change:
        change()
    if "--seed" in flags:
        del job[4:6]
    before = OUT.read_bytes()
    assert cause in run(*job, *flags, "--retry-failed", status=2) and OUT.read_bytes() == before
    assert "absent" in run(*job[:-1], "absent", "--overwrite", status=2) and OUT.read_bytes() == before
    run(*job, *flags, "--overwrite")
    assert len(read_records()) == len(read_records("in.jsonl"))


@pytest.mark.slow
def test_standard_input_resumes(run, model_folder):
    Path("in.csv").write_text("prompt\nA\nB\nC\n")
    run("batch", "in.csv", "-o", OUT, "--limit", 2)
    command = [sys.executable, "-m", "tiltlm", "batch", "-", "-o", OUT, "--model", model_folder, "--dtype", "float32"]
    subprocess.run(command, input=Path("in.csv").read_bytes(), check=True)
    assert sorted(record["prompt"] for record in read_records()) == ["A", "B", "C"]


def test_a_quantised_job_resumes_only_with_the_same_weights(run):
    write_rows(ROWS[:1])
    run(*JOB, "--weights", "int4")
    assert 'weights "int4", not null' in run(*JOB, status=2)
    assert "1 more were done before" in run(*JOB, "--weights", "int4", stream="err")


def test_a_stored_job_of_format_1_resumes(run, model_folder):
    """It has no row digests, so its finished rows are compared by their prompts."""
    shutil.copytree(model_folder, "model")
    shutil.copy(STORED / "batch-v1.jsonl", OUT)
    shutil.copy(STORED / "batch-v1.jsonl.job.json", "out.jsonl.job.json")
    write_rows([{"prompt": "Another"}])
    assert "line 1" in run(*JOB, "--model", "model", status=2)
    write_rows([{"prompt": "The lake"}, "{", {"prompt": "The road"}])
    run(*JOB, "--model", "model", status=1)
    assert read_records()[:-1] == read_records(STORED / "batch-v1.jsonl") and read_records()[-1]["prompt"] == "The road"


def test_out_of_memory_shrinks_the_batch(uninterrupted_run, run, monkeypatch):
    rows, execute = [*mixed_rows(30), {"id": "huge", "prompt": [7] * 99}], ModelRunner.execute

    def execute_or_run_out_of_memory(self, schedule, last_token_ids):
        if len(schedule.slots) > 3 or any(x.request.params.id == "huge" for x in self.batch.sequences.values()):
            torch.empty(1 << 60, dtype=torch.uint8)
        return execute(self, schedule, last_token_ids)

    expected = uninterrupted_run(rows[:-1])
    write_rows(rows)
    monkeypatch.setattr(ModelRunner, "execute", execute_or_run_out_of_memory)
    assert "memory ran out; going on with 2 rows" in run(*JOB, status=1)
    [huge] = (record for record in read_records() if record["id"] == "huge")
    assert huge["error"]["code"] == "out_of_memory"
    assert sorted_records() == sorted([*expected, json.dumps(huge, sort_keys=True)])


def test_progress_has_rows_speed_and_time_left(run, monkeypatch):
    append = OutputFile.append
    monkeypatch.setattr("tiltlm.cli.terminal.LOG_SECONDS", 0.01)
    monkeypatch.setattr(OutputFile, "append", lambda *arguments: [time.sleep(0.05), append(*arguments)])
    write_rows([{"prompt": "A", "max_tokens": 2, "ignore_eos": True}] * 4)
    *_, last, summary = run(*JOB, stream="err").splitlines()
    assert "tokens/s, 0:00:0" in last and last.endswith(" left") and summary.startswith("4 rows, 0 failed, 8 tokens")


@pytest.mark.slow
def test_a_table_survives_a_kill(run, start_process):
    Path("in.jsonl").write_text("name,size\n" + "".join(f"mug {k},{k}\n" for k in range(300)))
    flags = "--format", "csv", "--template", "Describe {name}", "--niwf-corpus", "notes.txt", "--table"
    run(*WHOLE, *flags, "whole.csv")
    process = start_process(*flags, "out.csv")
    while process.is_alive() and not (OUT.exists() and OUT.stat().st_size > 5000):
        time.sleep(0.001)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not Path("out.csv").exists()
    assert "more were done before" in " ".join(run(*JOB, *flags, "out.csv", stream="err").split())
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
