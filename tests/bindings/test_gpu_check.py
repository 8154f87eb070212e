"""The GPU check, at toy size on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu" / "gpu_check.py"
ABSENT = ["hypothesis", "scipy", "matplotlib", "wordfreq", "vaderSentiment", "sentencex", "pytest_benchmark"]
# Each part's process takes these in place of the real benchmarks.
TROUBLE = """
import os, subprocess, sys, time, types

def hangs(sizes, device, log):
    log.tell(child=subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)

def crashes(sizes, device, log):
    log.tell(by_rows=[{"eager_chain_ms": 6, "fused_ms": 2}])
    os.abort()

def falls_back(sizes, device, log):
    import collections, triton
    event = lambda failure: types.SimpleNamespace(name="a step", shape="8", failure=failure)
    log.watch(types.SimpleNamespace(events=collections.deque([event(None), event("out of memory")])))
    with log.stage("traffic"):
        triton.knobs.runtime.jit_post_compile_hook(fn=types.SimpleNamespace(name="scan_kernel"), key="")

parts = {"draw": crashes, "gpt2": falls_back, "llama": hangs}
sys.modules["gpu_benchmarks"] = types.SimpleNamespace(BENCHMARKS=parts, TOY=None)
"""


def check(folder, at_start, *arguments):
    (folder / "sitecustomize.py").write_text(at_start)
    command, environment = [sys.executable, SCRIPT, "gpu.json", *arguments], os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done, json.loads((folder / "gpu.json").read_text()) if (folder / "gpu.json").exists() else None


def test_it_runs_on_the_core_dependencies(tmp_path):
    """At this size Llama's parts are GPT-2's over again, so one of them is left out."""
    parts = ["tests", "llama", "draw", "gpt2", "pplm", "gpt2-peer"]
    done, report = check(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))", "--toy", *parts)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(name, part["status"]) for name, part in report["parts"].items()] == [(name, "done") for name in parts]
    tests = report["parts"]["tests"]
    assert tests["failed"] == [] and len(tests["passed"] + tests["skipped"]) > 200
    assert any("test_graphs" in name for name in tests["passed"] + tests["skipped"]) and report["hardware"]["cpu"]
    assert len(report["targets"]) == 8 and all(x["measured"] > 0 and x["met"] is None for x in report["targets"])


def test_a_part_that_crashes_or_falls_back_is_reported_and_the_others_run(tmp_path):
    pytest.importorskip("triton")
    done, report = check(tmp_path, TROUBLE, "--toy", "draw", "gpt2")
    draw, gpt2 = report["parts"].values()
    assert done.returncode == 1 and "draw: ended with status -6" in done.stderr and '1 under "fallbacks"' in done.stderr
    assert draw["by_rows"] and [target["measured"] for target in report["targets"]] == [3]
    assert gpt2["compilations"] == [{"stage": "traffic", "kernel": "scan_kernel"}]
    assert [x["failure"] for x in gpt2["captures"] + gpt2["fallbacks"]] == [None, "out of memory"]


def test_a_part_that_hangs_is_stopped_with_all_that_it_started(tmp_path):
    without_torch = "import sys, unittest.mock\nfor name in 'torch', 'triton', 'tiltlm.bench.machine':\n"
    without_torch += "    sys.modules[name] = unittest.mock.Mock(describe_machine=lambda device: {})\n"  # a quick start
    done, report = check(tmp_path, without_torch + TROUBLE, "--toy", "llama", "draw", "--minutes", "0.05")
    llama, draw = report["parts"].values()
    assert done.returncode == 1 and llama["status"].startswith("stopped at") and draw["status"].startswith("not run")
    assert not psutil.pid_exists(llama["child"]) or psutil.Process(llama["child"]).status() == psutil.STATUS_ZOMBIE


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(("part", "said"), [("draw", "no CUDA GPU"), ("gpt3", "choose among tests, llama")])
def test_it_says_what_is_wrong(tmp_path, part, said):
    done, _ = check(tmp_path, "", part)
    assert done.returncode == 2 and said in done.stderr
