"""Finds the fastest peer, and its fastest settings, for a model and a workload."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tiltlm.bench.machine import cpu_name

HOPELESS = 1.5  # a peer that takes this many times the best time, in both phases, tries no further settings
CLEARLY_SLOWER = 1.25  # than the best, in the search
LONG_CONTEXT = 2048  # from which a trial takes so long that only the cache's type is varied


@dataclass(frozen=True)
class Model:
    checkpoint: str
    folder: Path  # which has the peers' files of the same weights
    weights: str
    steps: int  # of one timed decode

    @property
    def gguf(self):
        return self.folder / "gguf" / f"{self.weights}.gguf"


class Trial(NamedTuple):
    peer: object
    settings: tuple
    seconds: dict  # by phase


def start(peer, model, rows, context, settings):
    """Returns a context manager of the peer's process, after a short run that pages its weights in."""
    process = peer.start(model, rows, context + 2 * model.steps, settings)
    try:
        process.seconds("prefill", 8)
        process.seconds("decode", 2)
    except ChildProcessError:
        process.close()
        raise
    return contextlib.closing(process)


def search(peers, model, rows, context):
    """Returns the trials of each peer, whose settings are changed one at a time, keeping what helps."""
    if context < LONG_CONTEXT:
        firsts = [peer.defaults for peer in peers]
    else:
        shorter = search(peers, model, rows, 512)
        firsts = [fastest([x for x in shorter if x.peer is peer], "prefill").settings for peer in peers]
    trials = [_trial(peer, model, rows, context, settings) for peer, settings in zip(peers, firsts, strict=True)]
    phases = ["decode"] if context < 512 else ["prefill", "decode"]
    for best in list(trials):
        is_behind = all(best.seconds[x] > HOPELESS * fastest(trials, x).seconds[x] for x in phases)
        if is_behind and best.seconds["decode"] < float("inf"):
            continue
        for change in best.peer.changes(rows):
            if context < LONG_CONTEXT or list(change) == ["kv_type"]:
                trials.append(_trial(best.peer, model, rows, context, best.settings._replace(**change)))
                best = fastest([best, trials[-1]], phases[0])
    return trials


def fastest(trials, phase):
    return min(trials, key=lambda trial: trial.seconds[phase])


def finalists(trials, phase, count):
    """Returns each peer's best trial and the best `count` of all, less the clearly slower, since times are noisy."""
    ranked = sorted(trials, key=lambda trial: trial.seconds[phase])
    peers, limit = [trial.peer for trial in ranked], CLEARLY_SLOWER * ranked[0].seconds[phase]
    return [x for i, x in enumerate(ranked) if (i < count or x.peer not in peers[:i]) and x.seconds[phase] < limit]


def _trial(peer, model, rows, context, settings):
    """Times both phases, or takes an earlier run's times on this CPU. Settings that the peer dies of take forever."""
    path, key = model.folder / "trials.json", f"{cpu_name()} {peer.name} {model.weights} {rows} {context} {settings}"
    known = json.loads(path.read_text()) if path.exists() else {}
    if key not in known:
        try:
            with start(peer, model, rows, context, settings) as process:
                prefill = min(process.seconds("prefill", context) for _ in range(2 if context == 512 else 1))
                known[key] = {
                    "prefill": prefill,
                    "decode": min(process.seconds("decode", model.steps) for _ in range(2)),
                }
        except ChildProcessError:
            known[key] = {"prefill": float("inf"), "decode": float("inf")}
        path.write_text(json.dumps(known, indent=1))
    return Trial(peer, settings, known[key])
