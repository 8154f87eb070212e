"""Workloads whose peak memory is measured. Each runs in a process of its own."""

import functools

import torch

from tiltlm import Engine
from tiltlm.bench.breakdown import peak_bytes, reset_peak_memory
from tiltlm.bench.fixed_batches import Workload


@functools.cache
def engine():
    return Engine("openai-community/gpt2", max_batch=256, prefix_cache=False)


def run_mixed_lengths(together):
    """Generates from one prompt of 900 tokens and 255 of 10, in one batch or in two."""
    long, short = (Workload(rows, tokens, 16).requests(engine()) for rows, tokens in ((1, 900), (255, 10)))
    for requests in [long + short] if together else [long, short]:
        assert all(len(completion.token_ids) == 16 for completion in engine().generate(requests))


def memory_growth(together):
    engine().generate("The", max_tokens=2)
    reset_peak_memory(engine().device)
    idle = peak_bytes(engine().device)
    run_mixed_lengths(together)
    return peak_bytes(engine().device) - idle


def peak_after_loading(folder, options):
    Engine(folder, device="cpu", dtype="float32", **options).generate("a b c", max_tokens=16, ignore_eos=True)
    return peak_bytes(torch.device("cpu"))
