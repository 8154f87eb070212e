"""pytest options and fixtures for timing tiltlm against a peer, and the summary of their ratios."""

import os
import statistics
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

RATIOS = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption("--corpus", type=Path, help="a large text file, one document a line (.xz too)")
    parser.addoption(
        "--shapes", type=Path, help="a folder that keeps random checkpoints, the peers' files and their trials"
    )
    parser.addoption(
        "--llama-cpp", type=Path, action="append", default=[], help="a CMake build of it or of ik_llama.cpp"
    )
    parser.addoption("--openvino", type=Path, help="a virtual environment with openvino-genai, optimum-intel and nncf")
    parser.addoption("--pplm-tokens", type=int, default=50, help="tokens a row in the PPLM benchmark")


def pytest_configure(config):
    config.stash[RATIOS] = []


def pytest_terminal_summary(terminalreporter, config):
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cpu = f"{torch.get_num_threads()} {torch.backends.cpu.get_cpu_capability()} threads"
    terminalreporter.section(f"beside the peers ({cpu}, {device}, torch {torch.__version__})")
    for line in config.stash[RATIOS]:
        terminalreporter.line(line)


@pytest.fixture(scope="session")
def shapes_folder(request, tmp_path_factory):
    """Yields the folder of the random checkpoints, which also takes the engine's cache of quantised weights."""
    folder = request.config.getoption("--shapes") or tmp_path_factory.mktemp("shapes")
    with mock.patch.dict(os.environ, TILTLM_CACHE=str(folder / "cache")):
        yield folder


@pytest.fixture
def note(request):
    """Returns a function that adds a line to the terminal summary."""
    return lambda text: request.config.stash[RATIOS].append(f"{request.node.name}: {text}")


@pytest.fixture
def time_against(benchmark, note):
    """Returns a function that times ours with pytest-benchmark, and the peer before each round, under equal noise."""

    def run(ours, peer, rounds, iterations=1, warm_up=True, peer_share=1.0, average="median"):
        """`peer_share` is the part of our work that one call of the peer does. Unequal rounds need the mean."""
        peer_times = []

        def repeat(work):
            for _ in range(iterations):
                work()
            if torch.cuda.is_available():
                torch.cuda.synchronize()

        def time_peer():
            started = time.perf_counter()
            repeat(peer)
            peer_times.append((time.perf_counter() - started) / iterations / peer_share)

        if warm_up:
            repeat(ours)
            repeat(peer)
        benchmark.pedantic(lambda: repeat(ours), setup=time_peer, rounds=rounds)
        seconds, peer_seconds = benchmark.stats[average] / iterations, getattr(statistics, average)(peer_times)
        speedup = peer_seconds / seconds
        benchmark.extra_info.update(calls_a_round=iterations, peer_seconds=peer_seconds, speedup=speedup)
        ratio = f"{speedup:.2f} times as fast" if speedup > 1 else f"{1 / speedup:.2f} times as long"
        note(f"{seconds * 1e3:,.2f} ms against {peer_seconds * 1e3:,.2f} ms: {ratio}")

    return run
