"""Runs the tests that need a GPU and no download."""

import os
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[2] / "tests"


class Outcomes:
    def __init__(self):
        self.counts = {"passed": 0, "skipped": 0, "failed": []}

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.counts["failed"].append({"test": report.nodeid, "error": report.longreprtext[-2000:]})
        elif report.skipped or report.when == "call":
            self.counts[report.outcome] += 1

    pytest_collectreport = pytest_runtest_logreport


def files():
    """Only these are collected, since other files import more than the core dependencies."""
    marked = [path for path in TESTS.glob("*/test_*.py") if "mark.cuda" in path.read_text()]
    return sorted({*marked, *TESTS.glob("kernels/test_*.py")})


def run(paths):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    outcomes = Outcomes()
    arguments = ["-q", "-rf", "-p", "no:cacheprovider", "-m", "cuda and not checkpoint", *map(str, paths)]
    status = pytest.main(arguments, [outcomes])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not outcomes.counts["failed"]:
        raise RuntimeError(f"pytest ended with {status!r}")
    return outcomes.counts


def joined(parts):
    first, *others = parts
    return {name: sum((other[name] for other in others), first[name]) for name in first}
