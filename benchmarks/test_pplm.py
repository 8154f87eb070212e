"""Batched PPLM-DT on gpt2-medium, beside the one-row autograd version in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from gguf_files import spawn_worker
from pplm_autograd import PPLMSettings, ReferencePPLM
from pplm_worker import DEVICE, MODEL, ROWS, matmul_seconds, peak_memory, peer_inputs, run_steps, submit
from tiltlm_engine.base.config import choose_dtype

STEPS = 5  # of ours after each token of the peer's. It generates only its first tokens, which are its cheapest


@pytest.mark.parametrize("dtype", dict.fromkeys([torch.float32, choose_dtype(None, DEVICE)]), ids=str)
def test_pplm_dt(time_against, benchmark, note, pytestconfig, dtype):
    rounds, samples = pytestconfig.getoption("--pplm-tokens") // STEPS, []
    with spawn_worker() as pool:

        def call(work, *arguments):
            return pool.submit(work, *arguments).result()

        prompt, weight, bias, label, valence = call(peer_inputs, dtype)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
        weight, bias, valence = (torch.tensor(values, device=DEVICE) for values in (weight, bias, valence))
        settings = PPLMSettings(10, 0.04, 1.0, 0.95, 0, threshold="dynamic", target="positive")
        peer = ReferencePPLM(model, prompt, settings, (weight, bias, label), valence=valence)
        peer.generate(1)
        call(submit, dtype, 1)
        call(run_steps, dtype, 1)

        call(submit, dtype, rounds * STEPS)
        options = {"warm_up": False, "peer_share": 1 / (ROWS * STEPS), "average": "mean"}
        time_against(lambda: samples.extend(call(run_steps, dtype, STEPS)), lambda: peer.generate(1), rounds, **options)
        peak, matmuls = call(peak_memory), call(matmul_seconds, dtype)
    assert [len(sample.token_ids) for sample in samples] == [rounds * STEPS] * ROWS
    step = benchmark.stats["mean"] / STEPS
    note(f"a step takes {step:.2f} s, and its matmuls alone {matmuls:.2f} s: {matmuls / step:.0%} of their speed")
    num_cached = sum(sample.prompt_tokens + len(sample.token_ids) for sample in samples)
    weights, cache = model.num_parameters(), num_cached * 2 * model.config.n_layer * model.config.n_embd
    allowed = (2 * weights + 4 * cache) * dtype.itemsize + 1e9
    note(f"peak memory {peak / 1e9:.2f} GB; twice the weights, four plain caches and 1 GB are {allowed / 1e9:.2f} GB")
    for sample in samples[:6]:
        note(f"{sample.label}: {sample.prompt + sample.text!r}")
