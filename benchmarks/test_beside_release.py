"""This tree beside the release. Each has a process of its own, and they take turns."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import release_worker

ROOT, RELEASE = Path(__file__).parents[1], "4b806d3"


@contextlib.contextmanager
def worker(tree):
    folders = [*(tree / name for name in ("kernels", "engine", "bindings")), ROOT / "tests"]
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}, "text": True, "bufsize": 1}
    command = [sys.executable, release_worker.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as process:

        def run(name):
            print(name, file=process.stdin)
            return float(process.stdout.readline())

        yield run


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    release = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], input=subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT), cwd=release)
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=release, check=True)
    with worker(ROOT) as ours, worker(release) as theirs:
        yield ours, theirs


@pytest.mark.parametrize("name", release_worker.WORKLOADS)
def test_beside_the_release(beside, workers, name):
    ours, theirs = workers
    beside(lambda: ours(name), lambda: theirs(name), rounds=11 if name.startswith("tiny") else 5)
