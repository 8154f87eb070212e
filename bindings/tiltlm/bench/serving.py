"""Benchmarks latency under load, with the metrics and the names of `vllm bench serve`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiltlm.bench.targets import Arrival, EngineTarget, Outcome, Round, ServerTarget
from tiltlm_engine.base.errors import TiltError

LATENCIES = "ttft", "tpot", "itl", "e2el"
PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99}
MIN_GOOD_SHARE = 0.9  # the fraction of requests that must meet the latency goals
Fields = dict[str, Any]


@dataclass(frozen=True)
class Traffic:
    """Requests that arrive at random times, with lengths that vary and a mix of controls."""

    count: int
    prompt_tokens: int
    new_tokens: int
    range_ratio: float  # a length is uniform within this fraction of its mean
    mix: Sequence[tuple[float, Fields]]  # each kind of request: its fraction of the traffic, and its fields
    rows: Sequence[Fields] = ()  # from a file, in place of random prompts
    seed: int = 0

    def arrivals(self, rate: float, make_prompt: Callable[[int], Any]) -> list[Arrival]:
        """Returns one round's requests. Each round has the same times, lengths and controls, but fresh prompts."""
        rng = np.random.default_rng(self.seed)
        gaps = rng.exponential(size=self.count)
        # A Poisson process, rescaled so that its mean rate is exactly `rate`.
        times = np.zeros(self.count) if math.isinf(rate) else gaps.cumsum() / gaps.sum() * self.count / rate
        prompt_lens, output_lens = (self._random_lengths(rng, mean) for mean in (self.prompt_tokens, self.new_tokens))
        bounds = np.cumsum([fraction for fraction, _ in self.mix])[:-1]
        kinds = rng.permutation(bounds.searchsorted((np.arange(self.count) + 0.5) / self.count))
        arrivals = []
        for i, (seconds, kind) in enumerate(zip(times.tolist(), kinds.tolist(), strict=True)):
            row = self.rows[i % len(self.rows)] if self.rows else {"prompt": make_prompt(prompt_lens[i])}
            defaults = {"max_tokens": output_lens[i], "ignore_eos": True, "seed": i}
            arrivals.append(Arrival(seconds, defaults | self.mix[kind][1] | row | {"n": 1}))
        return arrivals

    def _random_lengths(self, rng: np.random.Generator, mean: int) -> list[int]:
        spread = math.floor(mean * self.range_ratio)
        return rng.integers(mean - spread, mean + spread, self.count, endpoint=True).tolist()


def measure_load(
    target: EngineTarget | ServerTarget,
    traffic: Traffic,
    rates: Sequence[float],
    rounds: int,
    goals: Mapping[str, float],
    advance: Callable[[float], object],
) -> list[dict[str, Any]]:
    """Sends the traffic `rounds` times at each request rate, and returns each rate's metrics."""
    for _, fields in traffic.mix:  # check and warm up each kind of request
        row = traffic.rows[0] if traffic.rows else {"prompt": target.random_prompt(traffic.prompt_tokens)}
        [first] = target.run([Arrival(0, fields | row | {"max_tokens": 2, "n": 1})]).outcomes
        if first.error:
            raise TiltError(f"a first request failed: {first.error}")
    by_rate: dict[float, list[Round]] = {rate: [] for rate in rates}
    for _ in range(rounds):  # interleaved, so that a slow minute does not fall on one rate alone
        for rate, runs in by_rate.items():
            runs.append(target.run(traffic.arrivals(rate, target.random_prompt)))
            advance(1 / rounds / len(by_rate))
    return [
        {"request_rate": rate if math.isfinite(rate) else "inf", **load_metrics(runs, goals)}
        | {"rounds": [load_metrics([run], goals) for run in runs]}
        for rate, runs in by_rate.items()
    ]


def load_metrics(rounds: Sequence[Round], goals: Mapping[str, float]) -> dict[str, Any]:
    """Returns throughput, latency percentiles and goodput over all the rounds' requests. `goals` are in ms."""
    outcomes, seconds = [outcome for run in rounds for outcome in run.outcomes], sum(run.seconds for run in rounds)
    done = [outcome for outcome in outcomes if not outcome.error]
    num_in, num_out = sum(x.prompt_tokens for x in done), sum(x.output_tokens for x in done)
    report: dict[str, Any] = {"completed": len(done), "failed": len(outcomes) - len(done), "duration": seconds}
    report |= {"total_input_tokens": num_in, "total_output_tokens": num_out, "request_throughput": len(done) / seconds}
    report |= {"output_throughput": num_out / seconds, "total_token_throughput": (num_in + num_out) / seconds}
    by_request = list(map(_latencies_ms, done))
    for name in LATENCIES:
        values = [value for latencies in by_request for value in latencies[name]]
        report[f"mean_{name}_ms"] = float(np.mean(values)) if values else None
        for label, rank in PERCENTILES.items():
            report[f"{label}_{name}_ms"] = float(np.percentile(values, rank)) if values else None
    if goals:
        num_good = sum(all(ms <= limit for name, limit in goals.items() for ms in x[name]) for x in by_request)
        report |= {"request_goodput": num_good / seconds, "good_share": num_good / len(outcomes)}
    return report | {"errors": dict(Counter(x.error for x in outcomes if x.error).most_common(3))}


def highest_good_rate(results: Sequence[Mapping[str, Any]]) -> float | str | None:
    """Returns the highest request rate that meets the latency goals, as every lower rate that was tried does."""
    best = None
    for result in results:
        if result["good_share"] < MIN_GOOD_SHARE:  # the fraction of requests that met every goal
            break
        best = result["request_rate"]
    return best


def _latencies_ms(outcome: Outcome) -> dict[str, list[float]]:
    times, num_decoded = np.array(outcome.chunk_times) * 1e3, outcome.output_tokens - 1
    tpot = [(times[-1] - times[0]) / num_decoded] if num_decoded > 0 else []
    return {"ttft": [times[0]], "tpot": tpot, "itl": np.diff(times).tolist(), "e2el": [times[-1]]}
