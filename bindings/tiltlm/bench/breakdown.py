"""Where a run's time and memory go. On a GPU this waits after each part, so it has a run of its own."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tiltlm.bench.memory import forget_peak, peak_bytes
from tiltlm.bench.timing import steps, wait_for
from tiltlm.engine import Engine, core_of
from tiltlm_engine.requests.request import Request

PARTS = "model", "controls", "draw", "other"


def breakdown(engine: Engine, requests: Sequence[Request]) -> dict[str, Any]:
    core, marks, by_step, cache, prefilled = core_of(engine), {}, [], 0, -1

    def mark(part: str) -> None:
        wait_for(engine.device)
        marks[part] = time.perf_counter()

    forget_peak(engine.device)
    timed, usual = core.sampler.step_controls.seconds, (core.on_phase_end, core.async_scheduling)
    timed.clear()
    core.on_phase_end, core.async_scheduling = mark, False  # a step that is one graph has no parts to time
    try:
        for _ in steps(engine, requests):
            mark("other")
            stats = engine.stats()
            if stats.prompt_tokens == prefilled:  # a step that only decoded
                by_step.append(np.diff([marks[part] for part in ("start", *PARTS)]))
            cache, prefilled = max(cache, stats.cache_bytes_used), stats.prompt_tokens
            mark("start")
    finally:
        core.on_phase_end, core.async_scheduling = usual
    typical = np.median(by_step, 0)  # a step that compiles a kernel or captures a graph should not count
    # But a step control's `start` runs in the first step alone, and its `advance` among the other work.
    moved = min(timed["advance"] / len(by_step), typical[3])
    typical += [0, timed["start"] / len(by_step) + moved, 0, -moved]
    shares = dict(zip(PARTS, (typical / typical.sum()).tolist(), strict=True))
    return {"step_shares": shares, "peak_memory_bytes": peak_bytes(engine.device), "peak_cache_bytes": cache}
