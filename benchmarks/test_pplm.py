"""Batched PPLM-DT on gpt2-medium, beside the one-row autograd version in float32."""

import functools
import multiprocessing
import resource

import pytest
import torch
from transformers import AutoModelForCausalLM

from pplm_autograd import OneRow, Settings
from prompts import TUNING_PROMPTS
from tiltlm import PPLM, Engine, Request
from tiltlm_engine.model.loading import choose_device, choose_dtype

MODEL, ROWS = "openai-community/gpt2-medium", 32
PEER_TOKENS = 10  # its first tokens are its cheapest
DEVICE = choose_device(None)


@functools.cache
def engine(dtype):
    return Engine(MODEL, dtype=dtype)


def generate(dtype, tokens):
    """In a process of its own, so that its peak memory is the engine's. Gives the tokens held, and that peak."""
    requests = [
        Request(prompt, controls=[PPLM(label=label, threshold="dynamic")], max_tokens=tokens, ignore_eos=True, seed=0)
        for prompt in TUNING_PROMPTS[: ROWS // 2]
        for label in ("positive", "negative")
    ]
    samples = engine(dtype).generate(requests)
    assert sum(len(sample.token_ids) for sample in samples) == ROWS * tokens
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = on_host if DEVICE.type == "cpu" else torch.cuda.max_memory_allocated()
    return sum(sample.prompt_tokens + tokens for sample in samples), peak


def peer_inputs(dtype):
    assets = engine(dtype)._loop.assets
    aim = assets.aim(None, "positive")
    prompt = engine(dtype)._loop.vocabulary.after_bos(engine(dtype).tokenizer.encode(TUNING_PROMPTS[0]))
    return prompt, aim.head.weight.tolist(), aim.head.bias.tolist(), aim.index, assets.valences(None).tolist()


@pytest.mark.parametrize("dtype", dict.fromkeys([torch.float32, choose_dtype(None, DEVICE)]), ids=str)
def test_pplm_dt(beside, note, pytestconfig, dtype):
    tokens, runs = pytestconfig.getoption("--pplm-tokens"), []
    with multiprocessing.get_context("spawn").Pool(1) as worker:
        worker.apply(generate, (dtype, 1))
        prompt, weight, bias, label, valence = worker.apply(peer_inputs, (dtype,))
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
        weight, bias, valence = (torch.tensor(values, device=DEVICE) for values in (weight, bias, valence))
        settings = Settings(10, 0.04, 1.0, 0.95, 0, threshold="dynamic", target="positive")

        def peer(count=PEER_TOKENS):
            OneRow(model, prompt, settings, (weight, bias, label), valence=valence).generate(count)

        peer(1)
        beside(
            lambda: runs.append(worker.apply(generate, (dtype, tokens))),
            peer,
            rounds=1,
            warm_up=False,
            peer_share=PEER_TOKENS / (ROWS * tokens),
        )
    [(held, peak)] = runs
    weights, cache = model.num_parameters(), held * 2 * model.config.n_layer * model.config.n_embd
    allowed = (2 * weights + 4 * cache) * dtype.itemsize + 1e9
    note(f"peak memory {peak / 1e9:.2f} GB; twice the weights, four plain caches and 1 GB are {allowed / 1e9:.2f} GB")
