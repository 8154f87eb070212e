"""A GGUF vector that we write, applied by llama.cpp to the same weights."""

import importlib.util

import gguf
import numpy as np
import pytest
import torch

import gguf_files
import llama_cpp_worker
import tiny
from tiltlm import Engine, Steer


@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="needs llama-cpp-python")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_it_shifts_the_logits_as_we_do(family, tmp_path):
    model, prompt = tiny.model(family, num_hidden_layers=3, head_dim=8), tiny.random_prompt(9)
    gguf_files.write(model, path := tmp_path / "model.gguf")
    tiny.vector(0, [1, 2]).save(vector := tmp_path / "vector.gguf")
    tensors = {own.name: own.data for own in gguf.GGUFReader(vector).tensors}
    with gguf_files.own_process() as pool:
        plain = pool.submit(llama_cpp_worker.logits, path, 1, prompt).result()
        pool.submit(llama_cpp_worker.steer, path, 1, np.stack([tensors[f"direction.{x}"] for x in (1, 2)])).result()
        steered = pool.submit(llama_cpp_worker.logits, path, 1, prompt).result()
    engine, theirs = Engine.from_model(model, tiny.tokenizer()), torch.tensor(np.stack([plain, steered])[:, -1])
    for controls, right in zip(([], [Steer(vector, positions="all")]), theirs.log_softmax(1), strict=True):
        ids, values = zip(*engine.generate(prompt, controls=controls, logprobs=20)[0].logprobs[0], strict=True)
        assert values == pytest.approx(right[list(ids)].tolist(), abs=0.01)
    assert (theirs[0] - theirs[1]).std() > 0.3
