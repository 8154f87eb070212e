"""Runs the tests that need a GPU and no download. Their time goes to compiling kernels, so each core takes a share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpu_part import tell

TESTS = Path(__file__).resolve().parents[2] / "tests"
MOST_PROCESSES = 12
ON_A_GPU = ["-m", "cuda and not checkpoint"]
ON_A_CPU = ["-k", "test_penalties or test_graphs_share or test_a_token_that_pads"]  # a few of their twins


class Share:
    def __init__(self, path, number, count):
        self.path, self.number, self.count = path, number, count

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self.number :: self.count]
        tell(self.path, collected=[item.nodeid for item in items])

    def pytest_runtest_logreport(self, report):
        """A test may skip only for want of a package."""
        if report.failed or (report.skipped and "could not import" not in report.longreprtext):
            tell(self.path, failed=[{"test": report.nodeid, "error": report.longreprtext[-2000:]}])
        elif report.skipped or report.when == "call":
            tell(self.path, **{report.outcome: [report.nodeid]})

    def pytest_collectreport(self, report):
        if not (report.passed or self.number):
            self.pytest_runtest_logreport(report)


def files():
    """The kernels' first. Only these are collected, since other files import more than the core dependencies."""
    marked = [x for x in TESTS.glob("engine/test_*.py") if any(y in x.read_text() for y in ("mark.cuda", "tiny.CUDA"))]
    return sorted(TESTS.glob("kernels/test_*.py")) + sorted(marked)


def run_all(path, device):
    tell(path, collected=[], passed=[], skipped=[], failed=[])
    if device.type != "cuda":
        return run_share(path, 0, 1)
    count = min(len(os.sched_getaffinity(0)), MOST_PROCESSES)
    commands = [[sys.executable, __file__, path, str(number), str(count)] for number in range(count)]
    processes = [subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) for command in commands]
    return max([abs(process.wait()) for process in processes])


def run_share(path, number, count):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = ["-q", "-rf", "--tb=short", "-p", "no:cacheprovider"]
    arguments += ON_A_GPU if torch.cuda.is_available() else ON_A_CPU
    return int(pytest.main([*arguments, *map(str, files())], [Share(path, number, count)]))


if __name__ == "__main__":
    sys.exit(run_share(sys.argv[1], *map(int, sys.argv[2:])))
