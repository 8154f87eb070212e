"""Benchmarks fixed batches: latency, throughput, a profile and lower bounds, with transformers as the peer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiltlm.bench.breakdown import profile_run
from tiltlm.bench.limits import logits_reader, record_step_matmuls
from tiltlm.bench.peer import transformers_timer
from tiltlm.bench.timing import latency_metrics, median_seconds, run_engine
from tiltlm.bench.workload import Workload
from tiltlm.engine import Engine
from tiltlm_engine.controls.builtin import BiasControl


def measure(
    engine: Engine,
    workloads: Sequence[Workload],
    load_peer: Callable[[], Any] | None,
    rounds: int,
    advance: Callable[[float], object] = lambda fraction: None,
) -> list[dict[str, Any]]:
    """Returns a report for each workload. `advance` is called with each further fraction of the work that is done."""
    batches = [workload.requests(engine) for workload in workloads]
    for requests in batches:  # one that cannot run is refused before any is timed
        engine.cancel(engine.submit(requests[0]))
    engine.step()
    fraction = 1 / (len(workloads) * (rounds + 1))

    # These runs also warm the engine up. The peer is loaded after them, so that the memory is the engine's.
    results = []
    for workload, requests in zip(workloads, batches, strict=True):
        sizes = {name: getattr(workload, name) for name in ("rows", "prompt_tokens", "new_tokens")}
        results.append(sizes | profile_run(engine, requests))
        advance(fraction)

    model = load_peer and load_peer()
    peers = [model and transformers_timer(model, engine, requests) for requests in batches]
    for warm_up in filter(None, peers):
        warm_up()
    probe, timed = _speed_probe(engine.device), []
    for _ in range(rounds):  # a round runs each batch once on either side, so that all of them meet the same noise
        for requests, peer in zip(batches, peers, strict=True):
            before, run, after = probe(), run_engine(engine, requests), probe()
            timed.append((run, {name: (before[name] + after[name]) / 2 for name in before}, peer and peer()))
            advance(fraction)

    for index, (result, requests) in enumerate(zip(results, batches, strict=True)):
        ours, paces, theirs = zip(*timed[index :: len(batches)], strict=True)
        by_round = [latency_metrics([run]) | {"pace_seconds": pace} for run, pace in zip(ours, paces, strict=True)]
        result |= {"tiltlm": latency_metrics(ours) | {"rounds": by_round}, "transformers": None, "speedup": None}
        if model:
            only_biases = all(isinstance(control, BiasControl) for control in requests[0].controls)
            result["transformers"] = latency_metrics(theirs) | {
                "has_all_controls": only_biases,
                "rounds": [latency_metrics([run]) for run in theirs],
            }
            result["speedup"] = result["tiltlm"]["tokens_per_second"] / result["transformers"]["tokens_per_second"]
        result["limit"] = {
            "products_ms": 1e3 * median_seconds(record_step_matmuls(engine, requests), engine.device, rounds),
            "logits_read_ms": 1e3 * median_seconds(logits_reader(engine, len(requests)), engine.device, calls=20),
        }
    return results


def _speed_probe(device: torch.device) -> Callable[[], dict[str, float]]:
    """Returns a function that times a fixed read and a fixed matmul. A shared machine's speed varies by the minute."""
    width = 4096 if device.type == "cuda" else 384
    uncached, square = torch.ones(1 << 26, device=device), torch.ones(width, width, device=device)
    return lambda: {
        "memory": median_seconds(uncached.sum, device, rounds=5),
        "arithmetic": median_seconds(lambda: square @ square, device, rounds=25),
    }
