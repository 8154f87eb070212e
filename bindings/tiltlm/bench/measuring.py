"""All the figures for some workloads."""

from collections.abc import Callable, Sequence
from typing import Any

from tiltlm.bench.breakdown import breakdown
from tiltlm.bench.limits import logits_read, step_products
from tiltlm.bench.peer import transformers_run
from tiltlm.bench.timing import latencies, run_engine, seconds_each
from tiltlm.bench.workload import Workload
from tiltlm.engine import Engine
from tiltlm_engine.controls import BiasControl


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
    for result, requests in zip(results, batches, strict=True):
        peer = model and transformers_run(model, engine, requests)
        ours, theirs = [], [peer()] if peer else []
        for _ in range(rounds):  # in turns, so that both meet the same noise
            ours.append(run_engine(engine, requests))
            theirs += [peer()] if peer else []
            advance(share)
        result |= {
            "tiltlm": latencies(ours) | {"rounds": [latencies([run]) for run in ours]},
            "transformers": None,
            "speedup": None,
        }
        if peer:
            steered = all(isinstance(control, BiasControl) for control in requests[0].controls)
            result["transformers"] = latencies(theirs[1:]) | {
                "has_all_controls": steered,
                "rounds": [latencies([run]) for run in theirs[1:]],
            }
            result["speedup"] = result["tiltlm"]["tokens_per_second"] / result["transformers"]["tokens_per_second"]
        result["limit"] = {
            "products_ms": 1e3 * seconds_each(step_products(engine, requests), engine.device, rounds),
            "logits_read_ms": 1e3 * seconds_each(logits_read(engine, len(requests)), engine.device, calls=20),
        }
    return results
