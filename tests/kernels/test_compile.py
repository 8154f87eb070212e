import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_once_for_any_request_with_wide_loads_and_no_spill(capability):
    pytest.importorskip("triton")
    # A process of its own, since this one may have Triton's interpreter switched on.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    names = ["scan", "finish"] * 2 + ["attention", "norm", "step"]
    assert [kernel["name"] for kernel in kernels] == [f"{name}_kernel" for name in names] * 2
    # A spill would need a stack. For sm_80, the finish and attention may keep a few words there.
    spilling = {kernel["name"] for kernel in kernels if kernel["stack"]}
    assert spilling <= (set() if capability == 90 else {"finish_kernel", "attention_kernel"})
    aligned = [kernel for kernel in kernels if kernel["vocab"] % 16 == 0]
    assert {kernel["name"] for kernel in aligned if not kernel["wide_loads"]} <= {"norm_kernel"}  # it reads no cache
