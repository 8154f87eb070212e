import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_once_for_any_request(capability):
    pytest.importorskip("triton")
    # A process of its own, since this one may have Triton's interpreter switched on.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    assert [kernel["name"] for kernel in kernels] == ["scan_kernel", "finish_kernel"] * 4
    scans = kernels[::2]
    assert all(scan["stack"] == 0 for scan in scans)
    assert all(scan["wide_loads"] for scan in scans if scan["vocab"] % 16 == 0)
