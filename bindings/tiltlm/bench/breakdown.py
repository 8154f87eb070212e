"""Profiles a run: each phase's share of a decode step, and peak memory. It synchronises the GPU after each phase."""

import contextlib
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tiltlm.bench.timing import run_steps, synchronize
from tiltlm.engine import Engine, core_of
from tiltlm_engine.requests.request import Request

PHASES = "model", "controls", "draw", "other"


def profile_run(engine: Engine, requests: Sequence[Request]) -> dict[str, Any]:
    """Runs the requests, and returns each phase's share of the median decode step, and the peak memory."""
    core, end_times, step_seconds = core_of(engine), {}, []
    peak_cache_bytes, num_prefilled = 0, -1

    def end_phase(phase: str) -> None:
        synchronize(engine.device)
        end_times[phase] = time.perf_counter()

    reset_peak_memory(engine.device)
    control_seconds = core.sampler.step_controls.seconds
    control_seconds.clear()
    saved = core.on_phase_end, core.async_scheduling, core.captures_sampling
    # A step that is one graph has no phases to time.
    core.on_phase_end, core.async_scheduling, core.captures_sampling = end_phase, False, False
    try:
        for _ in run_steps(engine, requests):
            end_phase("other")
            stats = engine.stats()
            if stats.prompt_tokens == num_prefilled:  # a step that only decoded
                step_seconds.append(np.diff([end_times[phase] for phase in ("start", *PHASES)]))
            peak_cache_bytes, num_prefilled = max(peak_cache_bytes, stats.cache_bytes_used), stats.prompt_tokens
            end_phase("start")
    finally:
        core.on_phase_end, core.async_scheduling, core.captures_sampling = saved
    seconds = np.median(step_seconds, 0)  # a step that compiles a kernel or captures a graph should not count
    # Per-step controls' setup (`start`) and updates (`advance`, timed in "other") are moved to the "controls" phase.
    advance_seconds = min(control_seconds["advance"] / len(step_seconds), seconds[3])
    seconds += [0, control_seconds["start"] / len(step_seconds) + advance_seconds, 0, -advance_seconds]
    shares = dict(zip(PHASES, (seconds / seconds.sum()).tolist(), strict=True))
    return {"step_shares": shares, "peak_memory_bytes": peak_bytes(engine.device), "peak_cache_bytes": peak_cache_bytes}


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the process's peak RSS on Linux


def peak_bytes(device: torch.device) -> int | None:
    """Returns the peak allocated GPU memory, or on a CPU the process's peak RSS, which is None outside Linux."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    match = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return int(match[1]) * 1024 if match else None
