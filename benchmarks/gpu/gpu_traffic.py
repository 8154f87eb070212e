"""Requests of mixed lengths that arrive over time, for the engine and for its peers."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from transformers import GenerationConfig

from tiltlm import Request
from tiltlm.bench.peer import TimingStreamer
from tiltlm.engine import core_of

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


def arrivals(sizes, vocab, seed, seconds=None):
    """Returns requests at uniformly random times, which makes a Poisson process. By default they come in a burst."""
    times = np.sort(np.random.default_rng(seed + 100).random(sizes.requests)) * (seconds or sizes.arrival_seconds)
    prompt_ids = prompts(len(times), sizes.prompt_tokens, vocab, seed)
    return list(map(Arrival, times.tolist(), prompt_ids, lengths(len(times), sizes.new_tokens, 9)))


def long_prompt(length, vocab):
    return np.random.default_rng(length).integers(1, vocab, length).tolist()


def one_long_row(sizes, vocab):
    """Returns the prompts of a batch with one very long row among short ones."""
    return [long_prompt(sizes.long_prompts[-1], vocab), *prompts(sizes.rows[1] - 1, sizes.prompt_tokens, vocab)]


def time_scenarios(sizes, vocab, run_traffic, log, long_prompts=True):
    """Logs the metrics of each kind of traffic, which `run_traffic` serves from an empty prefix cache."""
    scenarios = {"burst": arrivals(sizes, vocab, 0), "steady": arrivals(sizes, vocab, 0, sizes.steady_seconds)}
    if long_prompts:
        scenarios |= {f"prompt of {x}": [Arrival(0, long_prompt(x, vocab), sizes.steps)] for x in sizes.long_prompts}
        scenarios["one long row"] = [Arrival(0, x, 2 * sizes.steps) for x in one_long_row(sizes, vocab)]
    with log.stage("warming up on traffic"):
        run_traffic(arrivals(sizes, vocab, 1))
    for name, traffic in scenarios.items():
        with log.stage(name):
            log.write(traffic=[{"scenario": name, **run_traffic(traffic)}])


def traffic_metrics(traffic, first_token_times, seconds):
    ttft = 1e3 * (np.array(first_token_times) - [arrival.seconds for arrival in traffic])
    percentiles = {f"first_token_p{rank}_ms": float(np.percentile(ttft, rank)) for rank in (50, 99)}
    return percentiles | {"tokens_per_second": sum(arrival.tokens for arrival in traffic) / seconds}


def run(traffic, submit, step):
    """Submits each request when it is due, and returns the throughput, the TTFT and the time between tokens.

    `submit` returns a request's id, and `step` an id and a count of new tokens for each request that has any.
    """
    token_times, missing, started = {}, sum(arrival.tokens for arrival in traffic), time.perf_counter()
    while missing > 0:
        while (i := len(token_times)) < len(traffic) and traffic[i].seconds <= time.perf_counter() - started:
            token_times[submit(traffic[i])] = []
        outputs, now = step(), time.perf_counter() - started
        for request_id, count in outputs:
            token_times[request_id] += [now] * count
            missing -= count
    assert list(map(len, token_times.values())) == [arrival.tokens for arrival in traffic]
    gaps = 1e3 * np.concatenate([np.diff(times) for times in token_times.values()])
    metrics = traffic_metrics(traffic, [times[0] for times in token_times.values()], now)
    metrics |= {f"between_tokens_p{rank}_ms": float(np.percentile(gaps, rank)) for rank in (50, 99)}
    return metrics | {"between_tokens_mean_ms": float(gaps.mean())}


def through_the_engine(engine, controls, traffic):
    """Runs the traffic through the engine, which streams every token as text."""
    settings = {"controls": controls, "top_k": 0, "top_p": TOP_P, "ignore_eos": True, "seed": 0}

    def step():
        chunks = engine.step()
        if error := next((chunk.error for chunk in chunks if chunk.error), None):
            raise error
        return [(chunk.handle, len(chunk.token_ids)) for chunk in chunks]

    core_of(engine).reset_prefix_cache()
    return run(traffic, lambda x: engine.submit(Request(x.prompt, max_tokens=x.tokens, **settings)), step)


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
