"""Every Triton kernel compiles for real GPUs within their registers and shared memory. No GPU is needed."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNELS = {"scan", "histogram", "shortlist", "sample", "penalty", "used_words", "decay"}
KERNELS |= {"attention", "reduce_splits", "attention_backward", "cache_update"}
KERNELS |= {"norm", "norm_backward", "activation", "rope", "rope_backward", "quantised_matmul"}
SHARED_MEMORY = 99 << 10  # the smallest limit for one program from sm_80 on
runs = pytest.mark.parametrize("run", [(80, "llama-8b"), (90, "llama-8b"), (80, "gpt2")], ids=str)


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
    assert {x["name"].removesuffix("_kernel") for x in kernels} == KERNELS - (
        {"rope_backward", "quantised_matmul"} if "gpt2" in run else set()
    )
    assert [x for x in kernels if x["stack"] or x["shared"] > SHARED_MEMORY] == []  # a spill would need a stack
    assert {x["name"] for x in kernels if not x["wide_loads"]} <= {"used_words_kernel", "decay_kernel"}
    assert all(x["tensor_cores"] == ("llama-8b" in run) for x in kernels if x["name"] == "attention_kernel")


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
    ],
)
def test_wide_heads_fit_the_shared_memory_of_a_consumer_card(capability, case):
    assert 0 < max(x["shared"] for x in report(capability, case)["kernels"]) <= SHARED_MEMORY


@pytest.mark.slow
def test_a_card_with_more_shared_memory_keeps_the_larger_tile():
    [kernel] = report(90, "attention,float32,256,2,prefill")["kernels"]
    assert kernel["shared"] > SHARED_MEMORY
