"""Compares a report with an older one, and tells a regression from the noise between rounds."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import text_lines

FORMAT_VERSION = 1
LOAD_FORMAT = "tiltlm-load"
# Each figure with the confidence of its interval. Those that rest on few events get wider ones, or one of so many
# would often seem to have moved.
OF_BATCHES = {"tokens_per_second": 0.95, "between_tokens_p50_ms": 0.95}
OF_BATCHES |= dict.fromkeys(("first_token_ms", "between_tokens_p95_ms", "between_tokens_p99_ms"), 0.999)
OF_LOAD = {"output_throughput": 0.95, "median_tpot_ms": 0.95}
OF_LOAD |= dict.fromkeys(("median_ttft_ms", "median_e2el_ms", "p99_ttft_ms", "p99_itl_ms", "p99_e2el_ms"), 0.999)
HARDWARE, SETTINGS = (
    ("cpu", "cpu_threads", "gpu"),
    ("model", "device", "dtype", "weights", "controls", "top_k", "traffic"),
)
Report = Mapping[str, Any]


def read_report(path: Path, is_load: bool) -> Report:
    _scipy()
    with text_lines(path) as lines:
        try:
            report = json.loads("".join(lines))
            if report["format_version"] != FORMAT_VERSION:
                raise TiltError(f"it has format version {report['format_version']}; upgrade tiltlm to read it")
            if (report.get("format") == LOAD_FORMAT) != is_load:
                raise TiltError(f"it was made {'without' if is_load else 'with'} --rate")
            if not (cases(report) and isinstance(report["hardware"], dict)):
                raise KeyError
        except TiltError:
            raise
        except (ValueError, LookupError, TypeError):
            raise TiltError("it is not a report of `tiltlm bench --json`") from None
    return report


def cases(report: Report) -> dict[str, Sequence[Report]]:
    """Each size or rate, with its rounds' figures. The first release kept only their summary."""
    if report.get("format") == LOAD_FORMAT:
        return {load_case(own["request_rate"]): own["rounds"] for own in report["results"]}
    return {
        batch_case(own["rows"], own["prompt_tokens"], own["new_tokens"]): own["tiltlm"].get("rounds", [own["tiltlm"]])
        for own in report["results"]
    }


def load_case(rate: float | str) -> str:
    return f"{float(rate):g} a second"


def batch_case(rows: int, prompt_tokens: int, new_tokens: int) -> str:
    return f"{rows} x {prompt_tokens}+{new_tokens}"


def compare(old: Report, new: Report, tolerance: float) -> dict[str, Any]:
    pairs = [(name, old["hardware"].get(name), new["hardware"].get(name)) for name in HARDWARE]
    warnings = [f"the hardware differs: {name} was {was}, and is {now}" for name, was, now in pairs if was != now]
    # Other hardware or another torch would change the pace for good, and the user wants to see that change.
    alike = not warnings and old.get("versions", {}).get("torch") == new.get("versions", {}).get("torch")
    before, changes = cases(old), []
    for case, rounds in cases(new).items():
        for name, confidence in (OF_LOAD if new.get("format") == LOAD_FORMAT else OF_BATCHES).items():
            sides = [[own for own in side if own.get(name)] for side in (before.get(case, []), rounds)]
            if sides[0] and sides[1][1:]:
                change = _change([[own[name] for own in side] for side in sides], confidence)
                if alike and all("pace_seconds" in own for side in sides for own in side):
                    change |= _at_one_pace(sides, name, confidence)
                worse_by = change["low"] if name.endswith("_ms") else 1 / change["high"]
                changes.append({"case": case, "figure": name, **change, "regressed": worse_by > 1 + tolerance})
    failing = [
        case
        for case, rounds in cases(new).items()
        if case in before and _failed(rounds) > _failed(before[case]) + tolerance
    ]
    warnings += [f"the setting {name} differs" for name in SETTINGS if old.get(name) != new.get(name)]
    warnings += [f"more requests fail at {case}" for case in failing]
    regressed = bool(failing) or any(change["regressed"] for change in changes)
    return {"tolerance": tolerance, "regressed": regressed, "changes": changes, "warnings": warnings}


def _at_one_pace(sides: Sequence[Sequence[Report]], name: str, confidence: float) -> dict[str, Any]:
    """The interval without the machine's own change. It holds whether memory or arithmetic bounds the step."""
    power = -1 if name.endswith("_ms") else 1
    changes = [
        _change([[own[name] * own["pace_seconds"][kind] ** power for own in side] for side in sides], confidence)
        for kind in ("memory", "arithmetic")
    ]
    return {"low": min(own["low"] for own in changes), "high": max(own["high"] for own in changes), "paced": True}


def _change(sides: Sequence[Sequence[float]], confidence: float) -> dict[str, Any]:
    """The ratio of the geometric means, with Student's interval. Both runs are taken to be as noisy."""
    logs = old, new = [np.log(side) for side in sides]
    freedom = len(old) + len(new) - 2
    spread = math.sqrt(sum(len(own) * own.var() for own in logs) / freedom * (1 / len(old) + 1 / len(new)))
    margin, (was, now) = _scipy().t.ppf((1 + confidence) / 2, freedom) * spread, (own.mean() for own in logs)
    found = {"old": was, "new": now, "ratio": now - was, "low": now - was - margin, "high": now - was + margin}
    return {name: math.exp(value) for name, value in found.items()} | {"confidence": confidence, "paced": False}


def _failed(rounds: Sequence[Report]) -> float:
    failed = sum(own.get("failed", 0) for own in rounds)
    return failed and failed / (failed + sum(own["completed"] for own in rounds))


def _scipy() -> Any:
    try:
        from scipy import stats
    except ImportError:
        raise TiltError("--compare needs scipy; install tiltlm with its `eval` extra") from None
    return stats
