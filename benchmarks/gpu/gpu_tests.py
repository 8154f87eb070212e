"""Runs the tests that need a GPU and no download. Their time goes to compiling kernels, so each core takes a shard."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpu_part import append_record

TESTS = Path(__file__).resolve().parents[2] / "tests"
MAX_PROCESSES = 12
GPU_SIGNS = "mark.cuda", "tiny.CUDA", "graph_helpers"  # a test file with one of these has GPU tests
ON_A_GPU = ["-m", "cuda and not checkpoint"]
ON_A_CPU = ["-k", "test_penalties or test_graphs_share or test_a_padding_token"]  # a few of their CPU versions


class Shard:
    """A pytest plugin that keeps every `count`-th test, and logs the outcomes."""

    def __init__(self, path, number, count):
        self.path, self.number, self.count = path, number, count

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self.number :: self.count]
        append_record(self.path, collected=[item.nodeid for item in items])

    def pytest_runtest_logreport(self, report):
        """A test may skip only for want of a package."""
        if report.failed or (report.skipped and "could not import" not in report.longreprtext):
            append_record(self.path, failed=[{"test": report.nodeid, "error": report.longreprtext[-2000:]}])
        elif report.skipped or report.when == "call":
            append_record(self.path, **{report.outcome: [report.nodeid]})

    def pytest_collectreport(self, report):
        if not (report.passed or self.number):
            self.pytest_runtest_logreport(report)


def files():
    """Returns the kernels' tests and then the engine's GPU tests. Other files import more than the core packages."""
    marked = [path for path in TESTS.glob("engine/test_*.py") if any(sign in path.read_text() for sign in GPU_SIGNS)]
    return sorted(TESTS.glob("kernels/test_*.py")) + sorted(marked)


def run_all(path, device):
    append_record(path, collected=[], passed=[], skipped=[], failed=[])
    if device.type != "cuda":
        return run_shard(path, 0, 1)
    count = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
    commands = [[sys.executable, __file__, path, str(number), str(count)] for number in range(count)]
    processes = [subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) for command in commands]
    return max([abs(process.wait()) for process in processes])


def run_shard(path, number, count):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = ["-q", "-rf", "--tb=short", "-p", "no:cacheprovider"]
    arguments += ON_A_GPU if torch.cuda.is_available() else ON_A_CPU
    return int(pytest.main([*arguments, *map(str, files())], [Shard(path, number, count)]))


if __name__ == "__main__":
    sys.exit(run_shard(sys.argv[1], *map(int, sys.argv[2:])))
