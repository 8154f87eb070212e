"""The GPU check, at toy size on a CPU."""

import copy
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

import tiny
from tiltlm import Engine
from tiltlm.bench.random_models import synthetic_tokenizer
from tiltlm.engine import core_of

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu" / "gpu_check.py"
ABSENT = ["hypothesis", "scipy", "matplotlib", "wordfreq", "vaderSentiment", "sentencex", "pytest_benchmark"]
ABSENT += ["gguf", "llguidance", "ijson"]
# Each part's process takes these in place of the real benchmarks.
FAILING_PARTS = """
import os, subprocess, sys, time, types

def hangs(sizes, device, log):
    log.write(child=subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)

def crashes(sizes, device, log):
    log.write(by_rows=[{"eager_chain_ms": 6, "fused_ms": 2}])
    os.abort()

def falls_back(sizes, device, log):
    import collections, triton, unittest.mock
    event = lambda failure: types.SimpleNamespace(name="a step", shape="8", failure=failure)
    core = unittest.mock.Mock()
    core.runner.graphs.events = collections.deque([event(None), event("out of memory")])
    log.watch(core)
    with log.stage("traffic"):
        triton.knobs.runtime.jit_post_compile_hook(fn=types.SimpleNamespace(name="scan_kernel"), key="")

parts = {"draw": crashes, "gpt2": falls_back, "llama": hangs}
sys.modules["gpu_benchmarks"] = types.SimpleNamespace(BENCHMARKS=parts, TOY=None)
"""


@pytest.fixture
def gpu(monkeypatch):
    """The check's modules."""
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return SimpleNamespace(
        **{x: importlib.import_module(f"gpu_{x}") for x in ("check", "part", "tests", "benchmarks", "accuracy")}
    )


def run_check(folder, sitecustomize, *arguments):
    """Runs gpu_check.py with this sitecustomize, and returns the finished process and its report, if any."""
    (folder / "sitecustomize.py").write_text(sitecustomize)
    command, environment = [sys.executable, SCRIPT, "gpu.json", *arguments], os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done, json.loads((folder / "gpu.json").read_text()) if (folder / "gpu.json").exists() else None


@pytest.mark.slow
def test_it_runs_with_only_the_packages_that_it_names(tmp_path):
    """At this size Llama's parts are GPT-2's over again, so one of them is left out."""
    parts = ["tests", "llama", "hybrid", "moe", "draw", "gpt2", "pplm", "gpt2-peer"]
    done, report = run_check(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))", "--toy", *parts)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(name, part["status"]) for name, part in report["parts"].items()] == [(name, "done") for name in parts]
    tests = report["parts"]["tests"]
    assert tests["failed"] == [] and tests["collected"]
    assert set(tests["passed"] + tests["skipped"]) >= {*tests["collected"]}
    assert any("test_graphs" in name for name in tests["passed"]) and report["hardware"]["cpu"]
    for name in ("hybrid", "moe"):
        assert [x["weights"] for x in report["parts"][name]["accuracy"]] == ["float32", "int8", "int4"]
    assert len(report["targets"]) == 8 + 2 * 12 and all(
        x["measured"] > 0 and x["met"] is None for x in report["targets"]
    )


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("def test_a(): assert True", None),
        ("def test_a(): assert False", '1 under "failed"'),
        ("def test_a(): pytest.skip('no reason')\ndef test_b(): pass\ndef test_c(): pass", '1 under "failed"'),
        ("def test_a(): pytest.importorskip('absent_package')", "only 0 of 1 passed"),
        ("pytest.importorskip('absent_package')", "only 0 of 0 passed"),
        ("", "only 0 of 0 passed"),
    ],
    ids=["passes", "fails", "skips", "lacks a package", "skips the file", "has no test"],
)
def test_the_tests_part_passes_only_if_tests_ran(tmp_path, gpu, body, problem):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{body}\n")
    log_file, part = tmp_path / "log_file", {"status": "done"}
    arguments = ["-p", "no:cacheprovider", "--import-mode=importlib", "--rootdir", str(tmp_path), str(tmp_path)]
    with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"), mock.patch.dict(sys.modules):
        pytest.main(arguments, [gpu.tests.Shard(log_file, 0, 1)])
    for line in log_file.read_text().splitlines():
        gpu.check.merge_record(part, json.loads(line))
    found = list(gpu.check.find_problems({"parts": {"tests": part}}))
    assert f"tests: {problem}" in found if problem else found == []


@pytest.mark.parametrize("weights", [None, pytest.param("int8", marks=pytest.mark.slow), "int4"])
@pytest.mark.parametrize(
    ("name", "parameter"), [("hybrid", "1.linear_attn.conv1d.weight"), ("moe", "1.mlp.experts.down_proj")]
)
def test_the_comparison_with_transformers_notices_one_wrong_layer(gpu, name, parameter, weights):
    model = tiny.add_weight_noise(gpu.benchmarks.build_model(name, gpu.benchmarks.TOY, torch.device("cpu")))
    wrong, prompts = copy.deepcopy(model), [tiny.random_prompt(5), tiny.random_prompt(70)]
    weight = wrong.model.layers.get_parameter(parameter)
    weight.data = weight.data.roll(1, 0)
    for engine_model in (model, wrong):
        engine = Engine.from_model(engine_model, synthetic_tokenizer(1000), weights=weights)
        result = gpu.accuracy.compare(model, weights, prompts, gpu.accuracy.generate(engine, prompts))
        assert (result["error"] <= result["limit"]) == (engine_model is model), result


@pytest.mark.slow
@pytest.mark.parametrize("device", [tiny.REPLAYED], indirect=True)
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
@pytest.mark.parametrize("name", ["hybrid", "moe"])
def test_the_comparison_and_the_steady_step_run_on_tritons_kernels_in_graphs(gpu, name, weights, device):
    model = tiny.add_weight_noise(gpu.benchmarks.build_model(name, gpu.benchmarks.TOY, torch.device("cpu")))
    engine = Engine.from_model(model, synthetic_tokenizer(1000), backend="triton", weights=weights, max_batch=2)
    prompts = [tiny.random_prompt(5), tiny.random_prompt(18)]
    result = gpu.accuracy.compare(model, weights, prompts, gpu.accuracy.generate(engine, prompts))
    assert result["error"] <= result["limit"]
    events = core_of(engine).runner.graphs.events
    assert events and not any(event.failure for event in events)
    assert gpu.benchmarks.steady_step(engine, 1, gpu.benchmarks.TOY)["bytes_per_second"] > 0


def test_its_engines_have_default_settings(gpu):
    log = mock.MagicMock()
    engine, *_ = gpu.benchmarks.start_engine("llama", gpu.benchmarks.TOY, torch.device("cpu"), log)
    model = gpu.benchmarks.build_model("llama", gpu.benchmarks.TOY, torch.device("cpu"))
    assert core_of(engine).config == core_of(Engine.from_model(model, engine.tokenizer)).config
    log.watch.assert_called_once_with(core_of(engine))


@pytest.mark.parametrize("missing", [None, "the fast path", "Triton", "graphs", "the warm-up"])
def test_an_engine_off_the_tuned_path_is_a_fallback(gpu, missing):
    core, log = mock.Mock(), gpu.part.Log.__new__(gpu.part.Log)
    log.write, log._stage, core.config.device.type = mock.Mock(), "start", "cuda"
    model = core.runner.model
    core.config.backend, core.runner.graphs.enabled = "torch" if missing == "Triton" else "triton", missing != "graphs"
    core.runner.graphs.events = [] if missing == "the warm-up" else ["a capture"]
    core.runner.model = None if missing == "the fast path" else model
    log.watch(core)
    assert [list(call.kwargs) for call in log.write.call_args_list] == [["fallbacks"]] * bool(missing)


def test_it_names_the_packages_that_it_lacks(tmp_path):
    done, _ = run_check(tmp_path, "import sys; sys.modules['pydantic'] = None", "--toy")
    assert done.returncode == 2 and "install pydantic, or" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_part_that_crashes_or_falls_back_is_reported_and_the_others_run(tmp_path):
    pytest.importorskip("triton")
    done, report = run_check(tmp_path, FAILING_PARTS, "--toy", "draw", "gpt2")
    draw, gpt2 = report["parts"].values()
    assert done.returncode == 1 and "draw: ended with status -6" in done.stderr and '1 under "fallbacks"' in done.stderr
    assert draw["by_rows"] and [target["measured"] for target in report["targets"]] == [3]
    assert gpt2["compilations"] == [{"stage": "traffic", "kernel": "scan_kernel"}]
    assert [x["failure"] for x in gpt2["captures"] + gpt2["fallbacks"]] == [None, "out of memory"]


@pytest.mark.slow
def test_a_part_that_hangs_is_stopped_with_all_that_it_started(tmp_path):
    without_torch = "import sys, unittest.mock\nfor name in 'torch', 'triton', 'tiltlm.bench.machine':\n"
    without_torch += "    sys.modules[name] = unittest.mock.Mock(describe_machine=lambda device: {})\n"  # a quick start
    done, report = run_check(tmp_path, without_torch + FAILING_PARTS, "--toy", "llama", "draw", "--minutes", "0.05")
    llama, draw = report["parts"].values()
    assert done.returncode == 1 and llama["status"].startswith("stopped at") and draw["status"].startswith("not run")
    assert not psutil.pid_exists(llama["child"]) or psutil.Process(llama["child"]).status() == psutil.STATUS_ZOMBIE


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(("part", "message"), [("draw", "no CUDA GPU"), ("gpt3", "choose among tests, llama")])
def test_it_says_what_is_wrong(tmp_path, part, message):
    done, _ = run_check(tmp_path, "", part)
    assert done.returncode == 2 and message in done.stderr
