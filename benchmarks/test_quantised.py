"""The memory that quantised weights save, and a check of the GGUF files that llama.cpp is timed on."""

import importlib.util

import pytest
import torch

import gguf_files
import llama_cpp_worker
import memory_worker
import random_checkpoints
import tiny
from tiltlm.bench.random_models import random_model


@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="needs llama-cpp-python")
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
