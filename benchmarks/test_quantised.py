"""Steered decoding on quantised weights beside unsteered llama.cpp, and the memory that they save."""

import functools
import importlib.util
import os
from unittest import mock

import pytest
import torch

import gguf_files
import llama_cpp_worker
import memory_worker
import random_checkpoints
import tiny
from tiltlm import NIWF, Engine
from tiltlm.bench.fixed_batches import Workload
from tiltlm.bench.random_models import random_model
from tiltlm.bench.timing import run_engine
from tiltlm_engine.models.loader.pretrained import load_model

CHECKPOINTS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
MIXTURE = "qwen3-30b-a3b-4-layers"
SHAPES = "llama-1b", "qwen3.5-0.8b", MIXTURE  # with random weights
WORK = {"1": (1, 8, 32), "32": (32, 8, 32), "prefill": (1, 512, 1)}  # rows, prompt tokens and new tokens
NEEDS_LLAMA_CPP = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))), reason="needs llama-cpp-python and gguf"
)


@pytest.fixture(scope="session")
def shapes_folder(request, tmp_path_factory):
    """Yields the folder of the random checkpoints, which also takes the engine's cache of quantised weights."""
    folder = request.config.getoption("--shapes") or tmp_path_factory.mktemp("shapes")
    with mock.patch.dict(os.environ, TILTLM_CACHE=str(folder / "cache")):
        yield folder


@pytest.fixture(scope="module", params=[*CHECKPOINTS, *SHAPES])
def engines(request, tmp_path_factory, shapes_folder):
    """Yields a function from a weight format to our engine and llama.cpp's `generate`, and whether it is large."""
    with gguf_files.spawn_worker() as pool:
        if name := CHECKPOINTS.get(request.param):
            paths = gguf_files.quantised_files(load_model(name, torch.float32), tmp_path_factory.mktemp("gguf"), pool)
        else:
            name = random_checkpoints.checkpoint(request.param, shapes_folder)
            paths = random_checkpoints.gguf_paths(request.param, shapes_folder)

        @functools.lru_cache(1)
        def pair(weights):
            peer = functools.partial(pool.submit, llama_cpp_worker.generate, paths[weights], torch.get_num_threads())
            return Engine(name, device="cpu", weights=weights), lambda *args: peer(*args).result()

        yield pair, request.param in SHAPES


@NEEDS_LLAMA_CPP
@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_beside_llama_cpp(request, time_against, note, benchmark, engines, weights, work):
    (pair, is_large), (rows, prompt_tokens, tokens) = engines, WORK[work]
    (engine, peer), controls = pair(weights), [NIWF()]
    rounds = 9 if not is_large else 3 if rows == 1 else 2
    workload = Workload(rows, prompt_tokens, tokens, controls)
    requests, prompts = workload.requests(engine), workload.prompts(engine)

    def peer_seconds(settings):
        peer(settings, [prompt[:2] for prompt in prompts], 1)  # pages in the weights and the new context
        return min(peer(settings, prompts, min(tokens, 4 if is_large else 8)) for _ in range(1 if is_large else 3))

    settings = min(llama_cpp_worker.candidate_settings(rows), key=peer_seconds)
    peer(settings, prompts, 2)
    warm_up = engine.generate(Workload(rows, 8, min(tokens + 1, 8), controls).requests(engine))
    if MIXTURE in request.node.name:  # rows that the bias led to one token would share their experts
        assert len({completion.token_ids[-1] for completion in warm_up}) >= 0.9 * rows
    time_against(lambda: run_engine(engine, requests), lambda: peer(settings, prompts, tokens), rounds, warm_up=False)
    count = rows * (prompt_tokens if work == "prefill" else tokens)
    ours, theirs = count / benchmark.stats["median"], count / benchmark.extra_info["peer_seconds"]
    note(f"{ours:.1f} tokens/s against {theirs:.1f} with {settings}")


@NEEDS_LLAMA_CPP
@pytest.mark.parametrize("shape", ["tiny-hybrid", "tiny-moe"])
@torch.no_grad()
def test_llama_cpp_runs_the_same_model(shape, tmp_path):
    model, prompt = (
        tiny.add_weight_noise(random_model(shape, torch.float32, torch.device("cpu"))),
        tiny.random_prompt(80),
    )
    gguf_files.write(model, path := tmp_path / "model.gguf")
    with gguf_files.spawn_worker() as pool:
        logits = torch.from_numpy(pool.submit(llama_cpp_worker.logits, path, 1, prompt).result())
    torch.testing.assert_close(logits, model(torch.tensor([prompt])).logits[0], atol=0.02, rtol=0)


def test_peak_memory_while_loading_and_running(shapes_folder, note, monkeypatch, tmp_path):
    monkeypatch.setenv("TILTLM_CACHE", str(tmp_path))  # so that this is a first start, which quantises
    peaks, folder = [], random_checkpoints.checkpoint("llama-1b", shapes_folder)
    for options in ({"weights": "int4"}, {}):
        with gguf_files.spawn_worker() as pool:
            peaks.append(pool.submit(memory_worker.peak_after_loading, folder, options).result())
    note(f"{peaks[0] / 1e9:.2f} GB in int4 against {peaks[1] / 1e9:.2f} GB in float32: {peaks[0] / peaks[1]:.0%}")
