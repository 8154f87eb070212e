"""Requests of mixed lengths that arrive over time, for the engine and for transformers."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from transformers import GenerationConfig

from tiltlm import Request
from tiltlm.bench.peer import TimingStreamer

TOP_P = 0.9  # with no top-k, as OpenAI's clients ask


@dataclass(frozen=True)
class Arrival:
    seconds: float
    prompt: list[int]
    tokens: int


def lengths(count, longest, seed):
    """Returns random lengths, log-uniform from a sixteenth of `longest` to all of it."""
    return np.ceil(longest / 16 ** np.random.default_rng(seed).random(count)).astype(int).tolist()


def prompts(count, longest, vocab, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, vocab, length).tolist() for length in lengths(count, longest, seed)]


def arrivals(sizes, vocab, seed):
    times = np.sort(np.random.default_rng(seed).random(sizes.requests)) * sizes.arrival_seconds
    prompt_ids = prompts(len(times), sizes.prompt_tokens, vocab, seed)
    return list(map(Arrival, times.tolist(), prompt_ids, lengths(len(times), sizes.new_tokens, 9)))


def traffic_metrics(traffic, first_token_times, seconds):
    ttft = 1e3 * (np.array(first_token_times) - [arrival.seconds for arrival in traffic])
    percentiles = {f"first_token_p{rank}_ms": float(np.percentile(ttft, rank)) for rank in (50, 99)}
    return percentiles | {"tokens_per_second": sum(arrival.tokens for arrival in traffic) / seconds}


def through_the_engine(engine, traffic, controls):
    """Sends the traffic to the engine, streaming every token as text, and returns its TTFT and throughput."""
    settings = {"controls": controls, "top_k": 0, "top_p": TOP_P, "ignore_eos": True, "seed": 0}
    handles, first_token_at, num_generated, started = [], {}, 0, time.perf_counter()
    while len(handles) < len(traffic) or engine.has_work:
        while len(handles) < len(traffic) and (x := traffic[len(handles)]).seconds <= time.perf_counter() - started:
            handles.append(engine.submit(Request(x.prompt, max_tokens=x.tokens, **settings)))
        for chunk in engine.step():
            if chunk.error:
                raise chunk.error
            first_token_at.setdefault(chunk.handle, time.perf_counter() - started)
            num_generated += len(chunk.token_ids)
    seconds = time.perf_counter() - started
    assert num_generated == sum(arrival.tokens for arrival in traffic)
    return traffic_metrics(traffic, [first_token_at[handle] for handle in handles], seconds)


@torch.no_grad()
def through_transformers(model, traffic, sizes, compiled, max_tokens=None):
    """Runs the traffic through `generate` in full batches, so a compiled step has one shape. It has no control."""
    model.generation_config = GenerationConfig(pad_token_id=0)
    settings = {"do_sample": True, "top_k": 0, "top_p": TOP_P}
    if compiled:  # transformers compiles the decode step of a static cache, on a GPU
        settings |= {"cache_implementation": "static", "max_cache_len": sizes.prompt_tokens + sizes.new_tokens}
    first_token_at, started = [], time.perf_counter()
    for first in range(0, len(traffic), sizes.peer_rows):
        batch, streamer = traffic[first : first + sizes.peer_rows], TimingStreamer()
        time.sleep(max(started + batch[-1].seconds - time.perf_counter(), 0))
        longest = max(len(arrival.prompt) for arrival in batch)
        ids = torch.tensor([[0] * (longest - len(x.prompt)) + x.prompt for x in batch], device=model.device)
        tokens = max_tokens or max(arrival.tokens for arrival in batch)
        model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=tokens, streamer=streamer, **settings)
        assert len(streamer.times) == 1 + tokens
        first_token_at += [streamer.started + streamer.times[1] - started] * len(batch)
    return traffic_metrics(traffic, first_token_at, time.perf_counter() - started)
