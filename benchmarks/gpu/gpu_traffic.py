"""Requests of mixed lengths that arrive over time, for the engine and for transformers."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from transformers import GenerationConfig

from tiltlm import Request

TOP_P = 0.9  # with no top-k, as OpenAI's clients ask


@dataclass(frozen=True)
class Arrival:
    seconds: float
    prompt: list[int]
    tokens: int


def lengths(count, most, seed):
    """From a sixteenth of `most` to all of it, evenly in the logarithm."""
    return np.ceil(most / 16 ** np.random.default_rng(seed).random(count)).astype(int).tolist()


def prompts(count, most, vocab, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(1, vocab, length).tolist() for length in lengths(count, most, seed)]


def arrivals(sizes, vocab, seed):
    times = np.sort(np.random.default_rng(seed).random(sizes.requests)) * sizes.arrival_seconds
    parts = (
        times.tolist(),
        prompts(len(times), sizes.prompt_tokens, vocab, seed),
        lengths(len(times), sizes.new_tokens, 9),
    )
    return [Arrival(*part) for part in zip(*parts, strict=True)]


def figures(traffic, firsts, seconds):
    waits = 1e3 * (np.array(firsts) - [arrival.seconds for arrival in traffic])
    found = {f"first_token_p{rank}_ms": float(np.percentile(waits, rank)) for rank in (50, 99)}
    return found | {"tokens_per_second": sum(arrival.tokens for arrival in traffic) / seconds}


def through_the_engine(engine, traffic, controls):
    """Every token is streamed as text."""
    settings = {"controls": controls, "top_k": 0, "top_p": TOP_P, "ignore_eos": True, "seed": 0}
    handles, firsts, written, started = [], {}, 0, time.perf_counter()
    while len(handles) < len(traffic) or engine.has_work:
        while len(handles) < len(traffic) and (due := traffic[len(handles)]).seconds <= time.perf_counter() - started:
            handles.append(engine.submit(Request(due.prompt, max_tokens=due.tokens, **settings)))
        for chunk in engine.step():
            if chunk.error:
                raise chunk.error
            firsts.setdefault(chunk.handle, time.perf_counter() - started)
            written += len(chunk.token_ids)
    seconds = time.perf_counter() - started
    assert written == sum(arrival.tokens for arrival in traffic)
    return figures(traffic, [firsts[handle] for handle in handles], seconds)


class _FirstToken:
    """A streamer. It is given the prompts first, and then each step's tokens."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


@torch.no_grad()
def through_transformers(model, traffic, sizes, compiled, most_tokens=None):
    """In full batches, so that a compiled step has one shape. It pays for no control and no text."""
    model.generation_config = GenerationConfig(pad_token_id=0)
    settings = {"do_sample": True, "top_k": 0, "top_p": TOP_P}
    if compiled:  # transformers compiles the decode step of a static cache, on a GPU
        settings |= {"cache_implementation": "static", "max_cache_len": sizes.prompt_tokens + sizes.new_tokens}
    firsts, started = [], time.perf_counter()
    for first in range(0, len(traffic), sizes.peer_rows):
        batch, clock = traffic[first : first + sizes.peer_rows], _FirstToken()
        time.sleep(max(started + batch[-1].seconds - time.perf_counter(), 0))
        longest = max(len(arrival.prompt) for arrival in batch)
        ids = torch.tensor([[0] * (longest - len(x.prompt)) + x.prompt for x in batch], device=model.device)
        tokens = most_tokens or max(arrival.tokens for arrival in batch)
        model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=tokens, streamer=clock, **settings)
        assert len(clock.times) == 1 + tokens
        firsts += [clock.times[1] - started] * len(batch)
    return figures(traffic, firsts, time.perf_counter() - started)
