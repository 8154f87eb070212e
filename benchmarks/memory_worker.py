"""The peak memory of a process that only loads a model and runs it."""

import torch

from tiltlm import Engine
from tiltlm.bench.memory import peak_bytes


def peak(folder, options):
    Engine(folder, device="cpu", dtype="float32", **options).generate("a b c", max_tokens=16, ignore_eos=True)
    return peak_bytes(torch.device("cpu"))
