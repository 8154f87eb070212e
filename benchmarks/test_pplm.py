"""Batched PPLM-DT on gpt2-medium, beside the one-row autograd version in float32."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from pplm_autograd import OneRow, Settings
from pplm_worker import DEVICE, MODEL, ROWS, advance, peak_memory, peer_inputs, products_seconds, submit
from tiltlm_engine.base.config import choose_dtype

STEPS = 5  # of ours after each token of the peer's. It writes only its first tokens, which are its cheapest


@pytest.mark.parametrize("dtype", dict.fromkeys([torch.float32, choose_dtype(None, DEVICE)]), ids=str)
def test_pplm_dt(beside, benchmark, note, pytestconfig, dtype):
    rounds, samples = pytestconfig.getoption("--pplm-tokens") // STEPS, []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def call(work, *arguments):
            return pool.submit(work, *arguments).result()

        prompt, weight, bias, label, valence = call(peer_inputs, dtype)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
        weight, bias, valence = (torch.tensor(values, device=DEVICE) for values in (weight, bias, valence))
        settings = Settings(10, 0.04, 1.0, 0.95, 0, threshold="dynamic", target="positive")
        peer = OneRow(model, prompt, settings, (weight, bias, label), valence=valence)
        peer.generate(1)
        call(submit, dtype, 1)
        call(advance, dtype, 1)

        call(submit, dtype, rounds * STEPS)
        options = {"warm_up": False, "peer_share": 1 / (ROWS * STEPS), "average": "mean"}
        beside(lambda: samples.extend(call(advance, dtype, STEPS)), lambda: peer.generate(1), rounds, **options)
        peak, products = call(peak_memory), call(products_seconds, dtype)
    assert [len(sample.token_ids) for sample in samples] == [rounds * STEPS] * ROWS
    step = benchmark.stats["mean"] / STEPS
    note(f"a step takes {step:.2f} s, and its products alone {products:.2f} s: {products / step:.0%} of their speed")
    held = sum(sample.prompt_tokens + len(sample.token_ids) for sample in samples)
    weights, cache = model.num_parameters(), held * 2 * model.config.n_layer * model.config.n_embd
    allowed = (2 * weights + 4 * cache) * dtype.itemsize + 1e9
    note(f"peak memory {peak / 1e9:.2f} GB; twice the weights, four plain caches and 1 GB are {allowed / 1e9:.2f} GB")
    for sample in samples[:6]:
        note(f"{sample.label}: {sample.prompt + sample.text!r}")
