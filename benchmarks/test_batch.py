"""`tiltlm batch` beside the Python API, and as its input grows."""

import contextlib
import json
import re
import subprocess
import sys
import time

import pytest

import tiny
from prompts import TUNING_PROMPTS
from tiltlm import NIWF, Engine
from tiltlm.cli import main

# The child prints its peak RSS, since a child's `ru_maxrss` starts from its parent's.
PROGRAM = """
import atexit, pathlib, tiltlm.cli
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
tiltlm.cli.main()
"""


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def write_prompts(path, rows):
    prompts = [TUNING_PROMPTS[row % len(TUNING_PROMPTS)] for row in range(rows)]
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return prompts


def measure_command(*arguments):
    """Runs `tiltlm batch`, and returns its total seconds, its seconds after start-up, and its peak RSS in MB."""
    started = time.perf_counter()
    command = [sys.executable, "-c", PROGRAM, "batch", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    tokens, rate = (int(x.replace(",", "")) for x in re.findall(r"(\S+) tokens.*, (\S+) tokens/s", done.stderr)[-1])
    return time.perf_counter() - started, tokens / (rate or 1), int(re.search(r"VmHWM:\s+(\d+)", done.stdout)[1]) / 1e3


@pytest.mark.parametrize(("model", "rows"), [("openai-community/gpt2", 256), ("tiny", 3000)])
def test_beside_the_python_api(time_against, tmp_path, tiny_model, model, rows):
    """Both load the model. On the tiny one, nearly all the time is Python's."""
    model, prompts = tiny_model if model == "tiny" else model, write_prompts(tmp_path / "in.jsonl", rows)
    flags = ["--model", model, "--niwf", "--ignore-eos", "--seed", "0", "--overwrite"]

    def command():
        with contextlib.suppress(SystemExit):
            main(["batch", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl"), *flags])

    time_against(command, lambda: Engine(model).generate(prompts, controls=[NIWF()], ignore_eos=True), rounds=5)
    assert (tmp_path / "out.jsonl").read_text().count('"length"') == rows


def test_from_10000_rows_to_100000(note, tmp_path, tiny_model):
    """The small job runs before and after the large one, to meet the same noise."""
    results = []
    for rows in (10_000, 100_000, 10_000):
        write_prompts(tmp_path / "in.jsonl", rows)
        job = [tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--model", tiny_model]
        job += ["--max-tokens", 8, "--ordered"]
        results.append(measure_command(*job, "--overwrite"))
        resumed = measure_command(*job)
        cells = [f"{seconds:.1f} s, {peak:.0f} MB" for seconds, _, peak in (results[-1], resumed)]
        note(f"{rows:,} rows: {cells[0]}; resumed when done: {cells[1]}")
    growth = (2 * large / (before + after) for before, large, after in zip(*results, strict=True))
    note("time grows {:.2f} times ({:.2f} without start-up), and peak memory {:.3f}".format(*growth))


def test_a_line_of_100_mb(note, tmp_path, tiny_model):
    for name, first in (("a short line", "x"), ("a line of 100 MB", "x" * 100_000_000)):
        (tmp_path / "in.jsonl").write_text(first + '\n{"prompt": "A"}\n')
        job = [tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--model", tiny_model]
        seconds, _, peak = measure_command(*job, "--overwrite")
        note(f"{name}: {seconds:.1f} s with start-up, {peak:.0f} MB")
