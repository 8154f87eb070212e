"""Every Triton kernel compiles for real GPUs within their registers and shared memory. No GPU is needed."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
COMMON = {"scan", "histogram", "shortlist", "sample", "penalty", "used_words", "decay"}
COMMON |= {"attention", "reduce_splits", "norm", "rope"}
PPLM = {"attention_backward", "cache_update", "norm_backward"}
GATED_DELTA = {"delta_step", "delta_conv", "delta_solve", "delta_scan", "delta_norm"}
MOE = {"route", "sort_rows", "grouped_matmul", "expert_activation", "weighted_sum"}
KERNELS = {
    "gpt2": COMMON | PPLM | {"activation"},
    "llama-8b": COMMON | PPLM | {"activation", "rope_backward", "quantised_matmul"},
    "qwen3.5-moe": COMMON | GATED_DELTA | MOE | {"activation", "quantised_matmul"},
    "gemma4-moe": COMMON | PPLM | MOE | {"activation", "rope_backward"},
    "gpt-oss": COMMON | PPLM | MOE | {"rope_backward", "quantised_matmul"},
}
NARROW_LOADS = {
    "used_words_kernel",
    "decay_kernel",
    "route_kernel",
    "sort_rows_kernel",
}  # they read a few numbers a row
SHARED_MEMORY = 99 << 10  # the smallest limit for one program from sm_80 on
runs = pytest.mark.parametrize("run", [*((80, model) for model in KERNELS), (90, "llama-8b")], ids=str)


@functools.cache
def report(capability, model):
    """Runs compile_kernels.py in a subprocess, since this process may have Triton's interpreter switched on."""
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), *sys.path])
    command = [sys.executable, HERE / "compile_kernels.py", str(capability), model]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@runs
def test_every_kernel_compiles_with_no_spill(run):
    kernels = report(*run)["kernels"]
    assert {x["name"].removesuffix("_kernel") for x in kernels} == KERNELS[run[1]]
    # A spill would need a stack. Only attention's tiles are sized for the card.
    too_large = [x for x in kernels if x["shared"] > SHARED_MEMORY and x["name"] != "attention_kernel"]
    assert [x for x in kernels if x["stack"]] == too_large == [] and report(*run)["too_large"] == 0
    small_tiles = {"attention_backward_kernel"} if "gpt-oss" in run else set()  # 8 bytes a thread, with heads of 64
    assert {x["name"] for x in kernels if not x["wide_loads"]} <= NARROW_LOADS | small_tiles
    products = [x for x in kernels if x["name"] in ("attention_kernel", "grouped_matmul_kernel")]
    assert all(x["tensor_cores"] == ("gpt2" not in run) for x in products)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "heads"), [(90, "bfloat16", 16), (90, "float16", 48), (80, "float32", 64)]
)
def test_the_gated_delta_rule_compiles_with_no_spill(capability, dtype, heads):
    kernels = report(capability, f"gated_delta,{dtype},{heads}")["kernels"]
    assert {x["name"].removesuffix("_kernel") for x in kernels} == GATED_DELTA
    assert [x for x in kernels if x["stack"] or x["shared"] > SHARED_MEMORY or not x["wide_loads"]] == []
    on_tensor_cores = {x["name"] for x in kernels if x["tensor_cores"]}
    assert on_tensor_cores == (set() if dtype == "float32" else {"delta_solve_kernel", "delta_scan_kernel"})


@pytest.mark.slow
@runs
def test_after_the_warm_up_nothing_compiles_and_no_ordinary_step_is_captured(run):
    found = report(*run)
    assert found["ended"] >= 128 and found["later_kernels"] == []
    assert not any(x["failure"] for x in found["graphs"] + found["later_graphs"])
    unsteered = {x["name"] for x in found["later_graphs"] if "Steering" not in x["shape"]}
    assert unsteered <= {"PPLM's iteration", "PPLM's last pass", "look-ahead's pass", "a pass with auxiliary contexts"}


@pytest.mark.parametrize(
    ("capability", "case"),
    [
        (86, "attention,float32,256,2,prefill"),
        pytest.param(89, "attention,float32,256,8,pplm", marks=pytest.mark.slow),
        pytest.param(89, "attention,bfloat16,256,8,pplm", marks=pytest.mark.slow),
        pytest.param(86, "attention,bfloat16,512,8,prefill", marks=pytest.mark.slow),
        pytest.param(89, "attention,bfloat16,512,16,pplm", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_wide_heads_fit_the_shared_memory_of_a_consumer_card(capability, case):
    assert 0 < max(x["shared"] for x in report(capability, case)["kernels"]) <= SHARED_MEMORY


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 89, 90])
def test_attentions_tiles_fit_each_card_with_no_spill(capability):
    shapes = ["bfloat16,64,8,{},sinks", "bfloat16,128,4,{}", "float16,128,7,{}", "bfloat16,256,2,{},softcap"]
    cases = [f"attention,{shape.format(use)}" for shape in shapes for use in ("decode", "prefill", "candidates")]
    found = report(capability, "+".join(cases))
    kernels = [x for x in found["kernels"] if x["name"] == "attention_kernel"]
    assert len(kernels) == len(cases) and found["too_large"] == 0
    assert [x for x in found["kernels"] if x["stack"] or not x["wide_loads"]] == []
    assert all(x["tensor_cores"] for x in kernels)
    assert [x["wgmma"] for x in kernels] == [capability == 90 and "decode" not in case for case in cases]


@pytest.mark.slow
def test_a_card_with_more_shared_memory_keeps_the_larger_tile():
    kernel, _ = report(90, "attention,bfloat16,256,2,prefill")["kernels"]
    assert kernel["shared"] > SHARED_MEMORY
