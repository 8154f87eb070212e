"""Compares a benchmark report with an older one, and tells a regression from the noise between rounds."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import open_lines

FORMAT_VERSION = 1
LOAD_FORMAT = "tiltlm-load"
# Each metric with the confidence level of its interval. Those that rest on few events get a higher one, since with so
# many comparisons one would often be a false positive.
BATCH_METRICS = {"tokens_per_second": 0.95, "between_tokens_p50_ms": 0.95}
BATCH_METRICS |= dict.fromkeys(("first_token_ms", "between_tokens_p95_ms", "between_tokens_p99_ms"), 0.999)
LOAD_METRICS = {"output_throughput": 0.95, "median_tpot_ms": 0.95}
LOAD_METRICS |= dict.fromkeys(("median_ttft_ms", "median_e2el_ms", "p99_ttft_ms", "p99_itl_ms", "p99_e2el_ms"), 0.999)
HARDWARE = "cpu", "cpu_threads", "gpu"
SETTINGS = "model", "device", "dtype", "weights", "kv_cache_dtype", "controls", "top_k", "traffic"
Report = Mapping[str, Any]


def read_report(path: Path, is_load: bool) -> Report:
    """Reads an older `tiltlm bench --json` report. It must be of a load test (--rate) exactly if `is_load`."""
    _import_scipy_stats()  # fail before the benchmark runs, if it is missing
    with open_lines(path) as lines:
        try:
            report = json.loads("".join(lines))
            if report["format_version"] != FORMAT_VERSION:
                raise TiltError(f"it has format version {report['format_version']}; upgrade tiltlm to read it")
            if (report.get("format") == LOAD_FORMAT) != is_load:
                raise TiltError(f"it was made {'without' if is_load else 'with'} --rate")
            if not (rounds_by_case(report) and isinstance(report["hardware"], dict)):
                raise KeyError
        except TiltError:
            raise
        except (ValueError, LookupError, TypeError):
            raise TiltError("it is not a report of `tiltlm bench --json`") from None
    return report


def rounds_by_case(report: Report) -> dict[str, Sequence[Report]]:
    """Returns the rounds' metrics for each batch size or request rate. The first release stored only their summary."""
    if report.get("format") == LOAD_FORMAT:
        return {load_case_name(result["request_rate"]): result["rounds"] for result in report["results"]}
    return {
        batch_case_name(x["rows"], x["prompt_tokens"], x["new_tokens"]): x["tiltlm"].get("rounds", [x["tiltlm"]])
        for x in report["results"]
    }


def load_case_name(rate: float | str) -> str:
    """Returns the label of a load test's request rate, by which two reports' results are matched."""
    return f"{float(rate):g} a second"


def batch_case_name(rows: int, prompt_tokens: int, new_tokens: int) -> str:
    return f"{rows} x {prompt_tokens}+{new_tokens}"


def compare(old: Report, new: Report, tolerance: float) -> dict[str, Any]:
    """Returns each metric's change. It has regressed if its whole interval is worse by more than `tolerance`."""
    pairs = [(name, old["hardware"].get(name), new["hardware"].get(name)) for name in HARDWARE]
    warnings = [f"the hardware differs: {name} was {was}, and is {now}" for name, was, now in pairs if was != now]
    # Other hardware or another torch changes the machine's speed for good, so that change is not normalised away.
    same_setup = not warnings and old.get("versions", {}).get("torch") == new.get("versions", {}).get("torch")
    old_cases, changes, failing = rounds_by_case(old), [], []
    for case, rounds in rounds_by_case(new).items():
        for name, confidence in (LOAD_METRICS if new.get("format") == LOAD_FORMAT else BATCH_METRICS).items():
            sides = [[metrics for metrics in side if metrics.get(name)] for side in (old_cases.get(case, []), rounds)]
            if sides[0] and len(sides[1]) > 1:
                change = _ratio_interval([[metrics[name] for metrics in side] for side in sides], confidence)
                if same_setup and all("pace_seconds" in metrics for side in sides for metrics in side):
                    change |= _normalised_interval(sides, name, confidence)
                worse_by = change["low"] if name.endswith("_ms") else 1 / change["high"]
                changes.append({"case": case, "figure": name, **change, "regressed": worse_by > 1 + tolerance})
        if case in old_cases and _failure_rate(rounds) > _failure_rate(old_cases[case]) + tolerance:
            failing.append(case)
    warnings += [f"the setting {name} differs" for name in SETTINGS if old.get(name) != new.get(name)]
    warnings += [f"more requests fail at {case}" for case in failing]
    regressed = bool(failing) or any(change["regressed"] for change in changes)
    return {"tolerance": tolerance, "regressed": regressed, "changes": changes, "warnings": warnings}


def _normalised_interval(sides: Sequence[Sequence[Report]], name: str, confidence: float) -> dict[str, Any]:
    """Returns the new/old ratio's interval, corrected for the machine's speed in each round (`pace_seconds`)."""
    power = -1 if name.endswith("_ms") else 1
    changes = [
        _ratio_interval([[x[name] * x["pace_seconds"][kind] ** power for x in side] for side in sides], confidence)
        for kind in ("memory", "arithmetic")  # the step may be bound by either, so the interval covers both
    ]
    return {"low": min(x["low"] for x in changes), "high": max(x["high"] for x in changes), "paced": True}


def _ratio_interval(sides: Sequence[Sequence[float]], confidence: float) -> dict[str, Any]:
    """Returns the ratio of the new geometric mean to the old, with Student's t interval on the pooled variance."""
    old, new = map(np.log, sides)
    dof = len(old) + len(new) - 2
    std_error = math.sqrt((len(old) * old.var() + len(new) * new.var()) / dof * (1 / len(old) + 1 / len(new)))
    margin = _import_scipy_stats().t.ppf((1 + confidence) / 2, dof) * std_error
    change = new.mean() - old.mean()
    logs = {"old": old.mean(), "new": new.mean(), "ratio": change, "low": change - margin, "high": change + margin}
    # "paced" says whether the interval was corrected for changes in the machine's own speed.
    return {name: math.exp(value) for name, value in logs.items()} | {"confidence": confidence, "paced": False}


def _failure_rate(rounds: Sequence[Report]) -> float:
    failed = sum(metrics.get("failed", 0) for metrics in rounds)
    return failed and failed / (failed + sum(metrics["completed"] for metrics in rounds))


def _import_scipy_stats() -> Any:
    try:
        from scipy import stats
    except ImportError:
        raise TiltError("--compare needs scipy; install tiltlm with its `eval` extra") from None
    return stats
