"""Steered decoding on quantised weights beside unsteered llama.cpp, and the memory that they save."""

import functools
import importlib.util

import pytest
import torch

import gguf_files
import llama_cpp_worker
import memory_worker
from tiltlm import NIWF, Engine
from tiltlm.bench.fixed_batches import Workload
from tiltlm.bench.random_models import random_model, synthetic_tokenizer
from tiltlm.bench.timing import run_engine
from tiltlm_engine.models.loader.pretrained import load_model

CPU = torch.device("cpu")
MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2", "llama-1b": None}
WORK = {"1": (1, 8, 32), "32": (32, 8, 32), "prefill": (1, 512, 1)}  # rows, prompt tokens and new tokens


@pytest.fixture(scope="session")
def random_folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("llama-1b"), random_model("llama-1b", torch.bfloat16, CPU)
    model.save_pretrained(folder)
    synthetic_tokenizer(model.config.vocab_size).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=MODELS)
def engines(request, tmp_path_factory):
    """Yields a function from a weight format to our engine and llama.cpp's `generate`, and the rounds to time."""
    if not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        pytest.skip("needs llama-cpp-python and gguf")
    name = MODELS[request.param] or request.getfixturevalue("random_folder")
    with gguf_files.spawn_worker() as pool:
        paths = gguf_files.quantised_files(load_model(name, torch.float32), tmp_path_factory.mktemp("gguf"), pool)

        @functools.cache
        def pair(weights):
            peer = functools.partial(pool.submit, llama_cpp_worker.generate, paths[weights], torch.get_num_threads())
            return Engine(name, device="cpu", weights=weights), lambda *args: peer(*args).result()

        yield pair, 2 if request.param == "llama-1b" else 9


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_beside_llama_cpp(time_against, note, benchmark, engines, weights, work):
    (pair, rounds), (rows, prompt_tokens, tokens) = engines, WORK[work]
    (engine, peer), workload = pair(weights), Workload(rows, prompt_tokens, tokens, [NIWF()])
    requests, prompts = workload.requests(engine), workload.prompts(engine)
    # The peer is timed with flash attention and without, and takes the faster.
    flash = min((False, True), key=lambda x: min(peer(x, prompts, min(tokens, 8)) for _ in range(min(rounds - 1, 3))))
    run_engine(engine, Workload(rows, 8, 2, [NIWF()]).requests(engine))
    time_against(lambda: run_engine(engine, requests), lambda: peer(flash, prompts, tokens), rounds, warm_up=False)
    count = rows * (prompt_tokens if work == "prefill" else tokens)
    note(f"{count / benchmark.stats['median']:.0f} tokens/s against {count / benchmark.extra_info['peer_seconds']:.0f}")


def test_peak_memory_while_loading_and_running(random_folder, note):
    peaks = []
    for options in ({"weights": "int4"}, {}):
        with gguf_files.spawn_worker() as pool:
            peaks.append(pool.submit(memory_worker.peak_after_loading, random_folder, options).result())
    note(f"{peaks[0] / 1e9:.2f} GB in int4 against {peaks[1] / 1e9:.2f} GB in float32: {peaks[0] / peaks[1]:.0%}")
