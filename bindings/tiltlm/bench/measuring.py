"""All the figures for some workloads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiltlm.bench.breakdown import breakdown
from tiltlm.bench.limits import logits_read, step_products
from tiltlm.bench.peer import transformers_run
from tiltlm.bench.timing import latencies, run_engine, seconds_each
from tiltlm.bench.workload import Workload
from tiltlm.engine import Engine
from tiltlm_engine.controls.builtin import BiasControl


def measure(
    engine: Engine,
    workloads: Sequence[Workload],
    load_peer: Callable[[], Any] | None,
    rounds: int,
    advance: Callable[[float], object] = lambda share: None,
) -> list[dict[str, Any]]:
    batches = [workload.requests(engine) for workload in workloads]
    for requests in batches:  # one that cannot run is refused before any is timed
        engine.cancel(engine.submit(requests[0]))
    engine.step()
    share = 1 / (len(workloads) * (rounds + 1))

    # These runs also warm the engine up. The peer is loaded after them, so that the memory is the engine's.
    results = []
    for workload, requests in zip(workloads, batches, strict=True):
        sizes = {name: getattr(workload, name) for name in ("rows", "prompt_tokens", "new_tokens")}
        results.append(sizes | breakdown(engine, requests))
        advance(share)

    model = load_peer and load_peer()
    peers = [model and transformers_run(model, engine, requests) for requests in batches]
    for warm_up in filter(None, peers):
        warm_up()
    gauge, timed = _pace_gauge(engine.device), []
    for _ in range(rounds):  # a round runs each batch once on either side, so that all of them meet the same noise
        for requests, peer in zip(batches, peers, strict=True):
            before, run, after = gauge(), run_engine(engine, requests), gauge()
            timed.append((run, {name: (before[name] + after[name]) / 2 for name in before}, peer and peer()))
            advance(share)

    for place, (result, requests) in enumerate(zip(results, batches, strict=True)):
        ours, paces, theirs = zip(*timed[place :: len(batches)], strict=True)
        each = [latencies([run]) | {"pace_seconds": pace} for run, pace in zip(ours, paces, strict=True)]
        result |= {"tiltlm": latencies(ours) | {"rounds": each}, "transformers": None, "speedup": None}
        if model:
            steered = all(isinstance(control, BiasControl) for control in requests[0].controls)
            result["transformers"] = latencies(theirs) | {
                "has_all_controls": steered,
                "rounds": [latencies([run]) for run in theirs],
            }
            result["speedup"] = result["tiltlm"]["tokens_per_second"] / result["transformers"]["tokens_per_second"]
        result["limit"] = {
            "products_ms": 1e3 * seconds_each(step_products(engine, requests), engine.device, rounds),
            "logits_read_ms": 1e3 * seconds_each(logits_read(engine, len(requests)), engine.device, calls=20),
        }
    return results


def _pace_gauge(device: torch.device) -> Callable[[], dict[str, float]]:
    """How fast the machine is right now, from fixed work in plain torch. A shared one varies from minute to minute."""
    width = 4096 if device.type == "cuda" else 384
    uncached, square = torch.ones(1 << 26, device=device), torch.ones(width, width, device=device)
    return lambda: {
        "memory": seconds_each(uncached.sum, device, rounds=5),
        "arithmetic": seconds_each(lambda: square @ square, device, rounds=25),
    }
