"""Times the engine's runs token by token, and times single calls."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tiltlm.engine import Engine, core_of
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.request import Request


@dataclass(frozen=True)
class Run:
    arrivals: np.ndarray  # [rows, tokens]: seconds from the start to each token
    seconds: float


def run_steps(engine: Engine, requests: Sequence[Request]) -> Generator[list[Chunk], None, None]:
    """Submits the requests, and yields each step's chunks. It raises a failure, and cancels the rest if closed."""
    handles = []
    core_of(engine).reset_prefix_cache()  # or a round would find the prompts of the round before
    try:
        for request in requests:
            handles.append(engine.submit(request))
        while engine.has_work:
            chunks = engine.step()
            if error := next((chunk.error for chunk in chunks if chunk.error), None):
                raise error
            yield chunks
    finally:
        for handle in handles:
            engine.cancel(handle)
        engine.step()


def run_engine(engine: Engine, requests: Sequence[Request]) -> Run:
    """Runs the requests to their end, and returns when each token arrived."""
    arrivals, started = defaultdict(list), time.perf_counter()
    for chunks in run_steps(engine, requests):
        now = time.perf_counter() - started
        for chunk in chunks:
            arrivals[chunk.handle].append(now)
    return Run(np.array(list(arrivals.values())), time.perf_counter() - started)


def latency_metrics(runs: Sequence[Run]) -> dict[str, float]:
    """Returns the median run's throughput, prefill included, and latency percentiles over all rows of all runs."""
    arrivals = np.concatenate([run.arrivals for run in runs]) * 1e3
    gaps = {f"between_tokens_p{rank}_ms": float(np.percentile(np.diff(arrivals), rank)) for rank in (50, 95, 99)}
    throughput = float(np.median([run.arrivals.size / run.seconds for run in runs]))
    return {"first_token_ms": float(np.median(arrivals[:, 0])), **gaps, "tokens_per_second": throughput}


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def median_seconds(work: Callable[[], object], device: torch.device, rounds: int = 5, calls: int = 1) -> float:
    """Returns the seconds that one call of `work` takes: the median over the rounds, after a warm-up call."""
    work()
    times = []
    for _ in range(rounds):
        synchronize(device)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize(device)
        times.append((time.perf_counter() - started) / calls)
    return float(np.median(times))
