"""Benchmarks fixed batches of random prompts: latency, throughput, a profile, lower bounds and transformers' speed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tiltlm.bench.breakdown import profile_run
from tiltlm.bench.lower_bounds import as_cuda_graph, logits_reader, record_step_matmuls, state_bytes, state_updater
from tiltlm.bench.peer import transformers_timer
from tiltlm.bench.timing import latency_metrics, median_seconds, run_engine
from tiltlm.engine import Engine, core_of
from tiltlm_engine.controls.builtin import BiasControl
from tiltlm_engine.requests.request import Request


@dataclass(frozen=True)
class Workload:
    """Prompts of random tokens, all of one length, so that a peer pays for no padding."""

    rows: int
    prompt_tokens: int = 8
    new_tokens: int = 32
    controls: Sequence[Any] = ()
    top_k: int | None = None

    def prompts(self, engine: Engine) -> list[list[int]]:
        token_ids = np.setdiff1d(np.arange(core_of(engine).vocabulary.size), engine.tokenizer.all_special_ids)
        return np.random.default_rng(0).choice(token_ids, (self.rows, self.prompt_tokens)).tolist()

    def requests(self, engine: Engine) -> list[Request]:
        shared = {"controls": self.controls, "top_k": self.top_k, "max_tokens": self.new_tokens, "ignore_eos": True}
        prompts = enumerate(self.prompts(engine))
        return [Request.from_dict({"prompt": prompt, "seed": seed, **shared}) for seed, prompt in prompts]


def measure_batches(
    engine: Engine,
    workloads: Sequence[Workload],
    load_peer: Callable[[], Any] | None,
    rounds: int,
    advance: Callable[[float], object] = lambda fraction: None,
) -> list[dict[str, Any]]:
    """Times each workload on the engine and on transformers (the peer). `advance` gets each step of progress."""
    batches = [workload.requests(engine) for workload in workloads]
    for requests in batches:  # one that cannot run is refused before any is timed
        engine.cancel(engine.submit(requests[0]))
    engine.step()
    fraction = 1 / (len(workloads) * (rounds + 1))

    # These runs also warm the engine up. The peer loads after them, or it would count in their peak memory.
    results = []
    for workload, requests in zip(workloads, batches, strict=True):
        sizes = {name: getattr(workload, name) for name in ("rows", "prompt_tokens", "new_tokens")}
        results.append(sizes | profile_run(engine, requests))
        advance(fraction)

    model = load_peer and load_peer()
    peers = [model and transformers_timer(model, engine, requests) for requests in batches]
    for warm_up in filter(None, peers):
        warm_up()
    calibrate, timed = _machine_speed_timer(engine.device), []
    for _ in range(rounds):  # a round runs each batch once on either side, so that all of them meet the same noise
        for requests, peer in zip(batches, peers, strict=True):
            before, run, after = calibrate(), run_engine(engine, requests), calibrate()
            timed.append((run, {name: (before[name] + after[name]) / 2 for name in before}, peer and peer()))
            advance(fraction)

    for index, (result, requests) in enumerate(zip(results, batches, strict=True)):
        ours, calibrations, theirs = zip(*timed[index :: len(batches)], strict=True)
        # "pace_seconds" has the times of a fixed read and matmul, which show how fast the machine was in that round.
        by_round = [latency_metrics([run]) | {"pace_seconds": x} for run, x in zip(ours, calibrations, strict=True)]
        result |= {"tiltlm": latency_metrics(ours) | {"rounds": by_round}, "transformers": None, "speedup": None}
        if model:
            only_biases = all(isinstance(control, BiasControl) for control in requests[0].controls)
            result["transformers"] = latency_metrics(theirs) | {
                "has_all_controls": only_biases,
                "rounds": [latency_metrics([run]) for run in theirs],
            }
            result["speedup"] = result["tiltlm"]["tokens_per_second"] / result["transformers"]["tokens_per_second"]
        result["limit"] = _lower_bounds(engine, requests, rounds)
    return results


def _lower_bounds(engine: Engine, requests: Sequence[Request], rounds: int) -> dict[str, float]:
    """Times the parts of a decode step that no engine can avoid, each alone."""
    device, rows = engine.device, len(requests)
    products = as_cuda_graph(record_step_matmuls(engine, requests).replay, device)
    bounds = {
        "products_ms": 1e3 * median_seconds(products, device, rounds),
        "logits_read_ms": 1e3 * median_seconds(logits_reader(engine, rows), device, calls=20),
    }
    if state_bytes(engine):
        bounds["states_ms"] = 1e3 * median_seconds(state_updater(engine, rows), device, rounds)
    return bounds


def _machine_speed_timer(device: torch.device) -> Callable[[], dict[str, float]]:
    """Returns a function that times a fixed read and a fixed matmul. A shared machine's speed varies by the minute."""
    width = 4096 if device.type == "cuda" else 384
    uncached, square = torch.ones(1 << 26, device=device), torch.ones(width, width, device=device)
    return lambda: {
        "memory": median_seconds(uncached.sum, device, rounds=5),
        "arithmetic": median_seconds(lambda: square @ square, device, rounds=25),
    }
