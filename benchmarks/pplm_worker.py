"""Our side of the PPLM benchmark. It runs in a process of its own, so that the peak memory is the engine's."""

import functools
import resource

import torch

from prompts import TUNING_PROMPTS
from tiltlm import PPLM, Engine, Request
from tiltlm.bench.lower_bounds import record_step_matmuls
from tiltlm.bench.timing import median_seconds
from tiltlm.engine import core_of
from tiltlm_engine.base.config import choose_device

MODEL, ROWS = "openai-community/gpt2-medium", 32
DEVICE = choose_device(None)


@functools.cache
def engine(dtype):
    return Engine(MODEL, dtype=dtype)


def requests(tokens):
    return [
        Request(prompt, controls=[PPLM(label=label, threshold="dynamic")], max_tokens=tokens, ignore_eos=True, seed=0)
        for prompt in TUNING_PROMPTS[: ROWS // 2]
        for label in ("positive", "negative")
    ]


def submit(dtype, tokens):
    for request in requests(tokens):
        engine(dtype).submit(request)


def matmul_seconds(dtype):
    """Returns the seconds of one step's weight matmuls."""
    return median_seconds(record_step_matmuls(engine(dtype), requests(2)).replay, DEVICE, rounds=3)


def run_steps(dtype, steps):
    """Runs this many steps, and returns the completions that finished."""
    return [chunk.completion for _ in range(steps) for chunk in engine(dtype).step() if chunk.completion]


def peak_memory():
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return on_host if DEVICE.type == "cpu" else torch.cuda.max_memory_allocated()


def peer_inputs(dtype):
    assets = core_of(engine(dtype)).assets
    target = assets.head_target(None, "positive")
    prompt = core_of(engine(dtype)).vocabulary.with_bos(engine(dtype).tokenizer.encode(TUNING_PROMPTS[0]))
    return prompt, target.head.weight.tolist(), target.head.bias.tolist(), target.index, assets.valences(None).tolist()
