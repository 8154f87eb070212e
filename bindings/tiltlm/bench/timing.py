"""Times whole runs, token by token."""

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


def steps(engine: Engine, requests: Sequence[Request]) -> Generator[list[Chunk], None, None]:
    """The chunks of each step. A failure is raised, and leaving early cancels what is left."""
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
    arrivals, started = defaultdict(list), time.perf_counter()
    for chunks in steps(engine, requests):
        now = time.perf_counter() - started
        for chunk in chunks:
            arrivals[chunk.handle].append(now)
    return Run(np.array(list(arrivals.values())), time.perf_counter() - started)


def latencies(runs: Sequence[Run]) -> dict[str, float]:
    """Throughput is the median run's, with its prefill. The others are over every row of every run."""
    arrivals = np.concatenate([run.arrivals for run in runs]) * 1e3
    gaps = {f"between_tokens_p{rank}_ms": float(np.percentile(np.diff(arrivals), rank)) for rank in (50, 95, 99)}
    speed = float(np.median([run.arrivals.size / run.seconds for run in runs]))
    return {"first_token_ms": float(np.median(arrivals[:, 0])), **gaps, "tokens_per_second": speed}


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_each(work: Callable[[], object], device: torch.device, rounds: int = 5, calls: int = 1) -> float:
    """The median round's seconds a call, after one call to warm up."""
    work()
    times = []
    for _ in range(rounds):
        wait_for(device)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        wait_for(device)
        times.append((time.perf_counter() - started) / calls)
    return float(np.median(times))
