"""All the figures for some workloads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tiltlm.bench.breakdown import breakdown
from tiltlm.bench.limits import logits_read, step_products
from tiltlm.bench.pace import pace_gauge
from tiltlm.bench.peer import transformers_run
from tiltlm.bench.timing import Run, latencies, run_engine, seconds_each
from tiltlm.bench.workload import Workload
from tiltlm.engine import Engine
from tiltlm_engine.controls.builtin import BiasControl
from tiltlm_engine.requests.request import Request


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
    timed = _take_turns(engine, batches, peers, rounds, lambda: advance(share))
    for result, requests, (ours, paces, theirs) in zip(results, batches, timed, strict=True):
        each = [latencies([run]) | {"pace_seconds": pace} for run, pace in zip(ours, paces, strict=True)]
        result |= {"tiltlm": latencies(ours) | {"rounds": each}, "transformers": None, "speedup": None}
        if theirs:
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


class _Timed(NamedTuple):
    ours: list[Run]
    paces: list[dict[str, float]]  # the machine's, around each of our runs
    theirs: list[Run]


def _take_turns(
    engine: Engine,
    batches: Sequence[Sequence[Request]],
    peers: Sequence[Callable[[], Run] | None],
    rounds: int,
    advance: Callable[[], object],
) -> list[_Timed]:
    """A round runs each batch once on either side, so that all of them meet the same noise."""
    gauge, timed = pace_gauge(engine.device), [_Timed([], [], []) for _ in batches]
    for warm_up in filter(None, peers):
        warm_up()
    for _ in range(rounds):
        for requests, peer, own in zip(batches, peers, timed, strict=True):
            before = gauge()
            own.ours.append(run_engine(engine, requests))
            own.paces.append({name: (before[name] + after) / 2 for name, after in gauge().items()})
            if peer:
                own.theirs.append(peer())
            advance()
    return timed
