"""The GPU check, at toy size on a CPU."""

import contextlib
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
import transformers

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
    pytest.importorskip("triton")
    names = "check", "part", "tests", "benchmarks", "accuracy", "targets", "traffic", "tiles"
    return SimpleNamespace(**{x: importlib.import_module(f"gpu_{x}") for x in names})


def run_here(gpu, name):
    """Runs a part at toy size in this process, and returns its report."""
    part = {}
    log = mock.MagicMock(write=lambda **record: gpu.check.merge_record(part, record))
    log.stage = lambda name: contextlib.nullcontext()
    gpu.benchmarks.BENCHMARKS[name](gpu.benchmarks.TOY, torch.device("cpu"), log)
    return part


def run_check(folder, sitecustomize, *arguments):
    """Runs gpu_check.py with this sitecustomize, and returns the finished process and its report, if any."""
    (folder / "sitecustomize.py").write_text(sitecustomize)
    command, environment = [sys.executable, SCRIPT, "gpu.json", *arguments], os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done, json.loads((folder / "gpu.json").read_text()) if (folder / "gpu.json").exists() else None


@pytest.mark.slow
def test_it_runs_with_only_the_packages_that_it_names(tmp_path):
    """At this size Llama's parts are GPT-2's over again, so one of them is left out."""
    parts = ["tests", "llama", "hybrid", "moe", "draw", "gpt2", "pplm", "tiles", "gpt2-peer"]
    done, report = run_check(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))", "--toy", *parts)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(name, part["status"]) for name, part in report["parts"].items()] == [(name, "done") for name in parts]
    tests = report["parts"]["tests"]
    assert tests["failed"] == [] and tests["collected"]
    assert set(tests["passed"] + tests["skipped"]) >= {*tests["collected"]}
    assert any("test_graphs" in name for name in tests["passed"]) and report["hardware"]["cpu"]
    for name in ("hybrid", "moe"):
        assert [x["weights"] for x in report["parts"][name]["accuracy"]][1:] == ["int8", "int4"]
    assert len(report["targets"]) == 13 + 2 * 12 and all(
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
    model = gpu.benchmarks.build_model(name, gpu.benchmarks.TOY, torch.device("cpu"))
    tiny.add_weight_noise(model, 0.1)  # with more, 4 bits alone would change the hybrid's logits beyond recognition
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
    model.float()  # the interpreter's bfloat16 arithmetic is wrong
    engine = Engine.from_model(model, synthetic_tokenizer(1000), backend="triton", weights=weights, max_batch=2)
    prompts = [tiny.random_prompt(5), tiny.random_prompt(18)]
    result = gpu.accuracy.compare(model, weights, prompts, gpu.accuracy.generate(engine, prompts))
    assert result["error"] <= result["limit"]
    events = core_of(engine).runner.graphs.events
    assert events and not any(event.failure for event in events)
    assert gpu.benchmarks.steady_step(engine, 1, gpu.benchmarks.TOY)["bytes_per_second"] > 0


class FakeVllm:
    """The part of vLLM's documented interface that the check uses. Each step gives each request one token."""

    def __init__(self, model, *, dtype, load_format, skip_tokenizer_init, enable_prefix_caching):
        self.config, self.llm_engine, self.left = transformers.AutoConfig.from_pretrained(model), self, {}
        assert load_format == "dummy" and self.config.architectures and isinstance(getattr(torch, dtype), torch.dtype)
        assert os.environ["VLLM_NO_USAGE_STATS"] == "1"

    def add_request(self, request_id, prompt, params):
        assert isinstance(request_id, str) and params.output_kind == "delta" and params.ignore_eos
        assert len(prompt["prompt_token_ids"]) + params.max_tokens <= self.config.max_position_embeddings
        self.left[request_id] = params.max_tokens

    def has_unfinished_requests(self):
        return bool(self.left)

    def step(self):
        assert self.left, "vLLM would wait for ever"
        outputs = [SimpleNamespace(request_id=x, outputs=[SimpleNamespace(token_ids=[1])]) for x in self.left]
        self.left = {x: count - 1 for x, count in self.left.items() if count > 1}
        return outputs


def test_vllm_gets_the_same_traffic_and_each_kind_has_a_target(gpu, monkeypatch):
    vllm = SimpleNamespace(LLM=FakeVllm, SamplingParams=SimpleNamespace, __version__="0")
    kinds = SimpleNamespace(RequestOutputKind=SimpleNamespace(DELTA="delta"))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", kinds)
    monkeypatch.setitem(gpu.benchmarks.TOY.models, "llama", "tiny-moe")  # it has RoPE, so its positions are raised
    with mock.patch.dict(os.environ), mock.patch.object(gpu.traffic, "run", wraps=gpu.traffic.run) as run:
        parts = {name: run_here(gpu, name) for name in ("llama", "vllm")}
    traffic = [call.args[0] for call in run.call_args_list]
    assert len(traffic) == 12 and traffic[:6] == traffic[6:]
    targets = gpu.targets.targets(parts, judged=True)
    assert len(targets) == 7 + 8 and all(x["measured"] > 0 and x["met"] is not None for x in targets)


@pytest.mark.slow
def test_vllm_is_skipped_where_it_is_absent(tmp_path):
    done, report = run_check(tmp_path, "import sys; sys.modules['vllm'] = None", "--toy", "vllm")
    assert done.returncode == 0 and "vllm: skipped, since vLLM is not installed" in done.stdout
    assert report["parts"]["vllm"]["status"].startswith("skipped") and report["targets"] == []


def test_the_time_between_tokens_is_taken_within_each_request(gpu, monkeypatch):
    """A step takes a second. The second request is due after two, and gets two tokens in its second step."""
    clock, steps = [0], iter([[("a", 1)], [("a", 1)], [("b", 1)], [("b", 2)], [("a", 1)]])
    monkeypatch.setattr(gpu.traffic, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    traffic, ids = [gpu.traffic.Arrival(0, [1], 3), gpu.traffic.Arrival(1.5, [1], 3)], iter("ab")
    metrics = gpu.traffic.run(traffic, lambda arrival: next(ids), lambda: clock.append(len(clock)) or next(steps))
    assert metrics["between_tokens_mean_ms"] == (1000 + 3000 + 1000 + 0) / 4
    assert metrics["first_token_p50_ms"] == (1000 + 1500) / 2 and metrics["tokens_per_second"] == 6 / 5


@pytest.mark.slow
@pytest.mark.parametrize("fault", [pytest.param(x, marks=tiny.NEEDS_INTERPRETER) for x in ("too_large", "failed")])
def test_the_sweep_reports_a_tile_that_does_not_fit_or_is_wrong(gpu, monkeypatch, fault):
    launch = gpu.tiles.launch

    def faulty_launch(kernel, grid, *arguments, **options):
        if options.get("BLOCK_M") == 128 and fault == "too_large":
            raise gpu.tiles.OutOfResources(2, 1, "shared memory")
        launch(kernel, grid, *arguments, **options | ({"SOFTCAP": 0.1} if options.get("BLOCK_M") == 128 else {}))

    monkeypatch.setattr(gpu.tiles, "launch", faulty_launch)
    part = run_here(gpu, "tiles")
    assert [x["block_m"] for x in part[fault]] == [128] and part["tiles"][0]["is_default"]
    assert len(part["tiles"]) == 1 + (fault == "failed")


def test_its_engines_have_default_settings_but_do_not_speculate(gpu):
    log = mock.MagicMock()
    engine, *_ = gpu.benchmarks.start_engine("llama", gpu.benchmarks.TOY, torch.device("cpu"), log)
    model = gpu.benchmarks.build_model("llama", gpu.benchmarks.TOY, torch.device("cpu"))
    assert core_of(engine).config == core_of(Engine.from_model(model, engine.tokenizer, speculate=False)).config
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
