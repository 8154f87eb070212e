"""Times a workload for each name on standard input. It uses only released names, so that any commit can run it."""

import functools
import sys
import time

import numpy as np

import tiny
from tiltlm import NIWF, PPLM, Engine, Lookahead, Request, Valence

GPT2, SMOL, T5 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3}
DYNAMIC = PPLM(label="positive", threshold="dynamic")
# The model, each prompt's length, the new tokens, and the other fields.
WORKLOADS = {
    "tiny, 256 rows": ("tiny", [8] * 256, 64, {}),
    "tiny, 256 rows, valence": ("tiny", [8] * 256, 64, {"controls": [Valence("positive", lexicon=tiny.lexicon()[0])]}),
    "tiny, 256 rows, penalties": ("tiny", [8] * 256, 64, PENALTIES),
    "tiny, 256 rows, streamed": ("tiny", [8] * 256, 64, {}),
    "tiny, 1 row": ("tiny", [8], 256, {}),
    "gpt2, 1 row, NIWF": (GPT2, [8], 32, {"controls": [NIWF()]}),
    "gpt2, 32 rows, NIWF, streamed": (GPT2, [8] * 32, 16, {"controls": [NIWF()]}),
    "gpt2, 1 row, valence": (GPT2, [8], 32, {"controls": [Valence("positive")]}),
    "gpt2, 64 rows, penalties": (GPT2, [8] * 64, 8, PENALTIES),
    "gpt2, a long prompt among short": (GPT2, [500] + [10] * 31, 4, {}),
    "gpt2, 16 samples": (GPT2, [40], 16, {"n": 16}),
    "gpt2, 4 beams": (GPT2, [8, 8], 16, {"num_beams": 4}),
    "gpt2, 8 rows, look-ahead": (GPT2, [8] * 8, 12, {"controls": [Lookahead(label="positive")]}),
    "gpt2, 8 rows, PPLM-DT": (GPT2, [8] * 8, 2, {"controls": [DYNAMIC]}),
    "smol, 1 row, NIWF": (SMOL, [8], 32, {"controls": [NIWF()]}),
    "smol, 32 rows, NIWF": (SMOL, [8] * 32, 16, {"controls": [NIWF()]}),
    "t5, 8 rows": (T5, [30] * 8, 24, {}),
}


@functools.lru_cache(1)
def engine(model):
    return tiny.engine(max_batch=256) if model == "tiny" else Engine(model)


def seconds(name, seed):
    """Each seed has prompts of its own, so that no round finds them cached."""
    model, lengths, new_tokens, fields = WORKLOADS[name]
    loaded, draw = engine(model), np.random.default_rng(seed)
    prompts = [draw.integers(3, 400, length).tolist() for length in lengths]
    fields = {"max_tokens": new_tokens, "ignore_eos": True, "seed": seed, **fields}
    started = time.perf_counter()
    if name.endswith("streamed"):
        for prompt in prompts:
            loaded.submit(Request(prompt, **fields))
        done = [chunk.completion for chunk in tiny.drain(loaded) if chunk.completion]
    else:
        done = loaded.generate(prompts, **fields)
    assert {len(completion.token_ids) for completion in done} == {new_tokens}
    return time.perf_counter() - started


if __name__ == "__main__":
    for seed, line in enumerate(sys.stdin):
        print(seconds(line.strip(), seed), flush=True)
