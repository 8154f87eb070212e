"""Latency under load, by the definitions and under the names of `vllm bench serve`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiltlm.bench.targets import Arrival, EngineTarget, Outcome, Round, ServerTarget
from tiltlm_engine.base.errors import TiltError

LATENCIES = "ttft", "tpot", "itl", "e2el"
RANKS = {"median": 50, "p90": 90, "p95": 95, "p99": 99}
ENOUGH = 0.9  # of the requests, for the goals to count as met
Fields = dict[str, Any]


@dataclass(frozen=True)
class Traffic:
    """Requests that arrive at random times, with lengths that vary and a mix of controls."""

    count: int
    prompt_tokens: int
    new_tokens: int
    range_ratio: float  # a length is drawn evenly from within this share of its mean
    mix: Sequence[tuple[float, Fields]]  # shares, which sum to 1, and the fields that each brings
    rows: Sequence[Fields] = ()  # from a file, in place of random prompts
    seed: int = 0

    def arrivals(self, rate: float, prompt_of: Callable[[int], Any]) -> list[Arrival]:
        """Every round has the same times, lengths and controls. `prompt_of` gives a fresh prompt of some length."""
        draw = np.random.default_rng(self.seed)
        gaps = draw.exponential(size=self.count)
        # Stretched to end when the mean says, so that the rate is the one asked for.
        times = np.zeros(self.count) if math.isinf(rate) else gaps.cumsum() / gaps.sum() * self.count / rate
        prompts, outputs = (self._lengths(draw, mean) for mean in (self.prompt_tokens, self.new_tokens))
        bounds = np.cumsum([share for share, _ in self.mix])[:-1]
        kinds = draw.permutation(bounds.searchsorted((np.arange(self.count) + 0.5) / self.count))
        arrivals = []
        for place, (due, kind) in enumerate(zip(times.tolist(), kinds.tolist(), strict=True)):
            own = self.rows[place % len(self.rows)] if self.rows else {"prompt": prompt_of(prompts[place])}
            usual = {"max_tokens": outputs[place], "ignore_eos": True, "seed": place}
            arrivals.append(Arrival(due, usual | self.mix[kind][1] | own | {"n": 1}))
        return arrivals

    def _lengths(self, draw: np.random.Generator, mean: int) -> list[int]:
        reach = math.floor(mean * self.range_ratio)
        return draw.integers(mean - reach, mean + reach, self.count, endpoint=True).tolist()


def measure_load(
    target: EngineTarget | ServerTarget,
    traffic: Traffic,
    rates: Sequence[float],
    rounds: int,
    goals: Mapping[str, float],
    advance: Callable[[float], object],
) -> list[dict[str, Any]]:
    for _, fields in traffic.mix:  # this also warms each kind up
        own = traffic.rows[0] if traffic.rows else {"prompt": target.prompt(traffic.prompt_tokens)}
        [first] = target.run([Arrival(0, fields | own | {"max_tokens": 2, "n": 1})]).outcomes
        if first.error:
            raise TiltError(f"a first request failed: {first.error}")
    runs: dict[float, list[Round]] = {rate: [] for rate in rates}
    for _ in range(rounds):  # in turns, so that a slow minute falls on no one rate
        for rate, own_rounds in runs.items():
            own_rounds.append(target.run(traffic.arrivals(rate, target.prompt)))
            advance(1 / rounds / len(runs))
    return [
        {"request_rate": rate if math.isfinite(rate) else "inf", **figures(own, goals)}
        | {"rounds": [figures([one], goals) for one in own]}
        for rate, own in runs.items()
    ]


def figures(rounds: Sequence[Round], goals: Mapping[str, float]) -> dict[str, Any]:
    """Over all their requests together. `goals` are in milliseconds."""
    outcomes, seconds = [outcome for own in rounds for outcome in own.outcomes], sum(own.seconds for own in rounds)
    done = [outcome for outcome in outcomes if not outcome.error]
    read, written = sum(own.prompt_tokens for own in done), sum(own.output_tokens for own in done)
    found: dict[str, Any] = {"completed": len(done), "failed": len(outcomes) - len(done), "duration": seconds}
    found |= {"total_input_tokens": read, "total_output_tokens": written, "request_throughput": len(done) / seconds}
    found |= {"output_throughput": written / seconds, "total_token_throughput": (read + written) / seconds}
    each = list(map(_latencies, done))
    for name in LATENCIES:
        values = [value for own in each for value in own[name]]
        found[f"mean_{name}_ms"] = float(np.mean(values)) if values else None
        found |= {f"{x}_{name}_ms": float(np.percentile(values, rank)) if values else None for x, rank in RANKS.items()}
    if goals:
        good = sum(all(value <= most for name, most in goals.items() for value in own[name]) for own in each)
        found |= {"request_goodput": good / seconds, "good_share": good / len(outcomes)}
    return found | {"errors": dict(Counter(own.error for own in outcomes if own.error).most_common(3))}


def highest_good_rate(results: Sequence[Mapping[str, Any]]) -> float | str | None:
    """At which the goals are met, as they are at every lower rate that was tried."""
    best = None
    for result in results:
        if result["good_share"] < ENOUGH:
            break
        best = result["request_rate"]
    return best


def _latencies(outcome: Outcome) -> dict[str, list[float]]:
    times, later = np.array(outcome.chunks) * 1e3, outcome.output_tokens - 1
    tpot = [(times[-1] - times[0]) / later] if later > 0 else []
    return {"ttft": [times[0]], "tpot": tpot, "itl": np.diff(times).tolist(), "e2el": [times[-1]]}
