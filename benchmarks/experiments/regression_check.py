"""How often `tiltlm bench --compare` reports a regression: between runs of one build, and with slower steps."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tiltlm import StepControl, register_control


@register_control("slower")
@dataclass(frozen=True)
class Slower(StepControl):
    """Waits for a fifth of the time since it last returned."""

    def start(self, scope):
        return []

    def adjust(self, logits, rows):
        ends, now = rows[0].state, time.perf_counter()
        while ends and time.perf_counter() < now + (now - ends[-1]) / 5:
            pass
        ends.append(time.perf_counter())
        return logits


def bench(*flags):
    command = [sys.executable, "-m", "tiltlm", "bench", "--random-weights", "--no-peer", "--json", *map(str, flags)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode in (0, 1), ran.stderr
    return ran.returncode, ran.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `tiltlm bench`.")
    parser.add_argument("--pairs", type=int, default=10)
    options, flags = parser.parse_known_args()
    slower, counts = ("--plugin", __file__, "--control", '{"type": "slower"}'), {"same": 0, "slower": 0}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(options.pairs):
            (old := Path(folder, "old.json")).write_text(bench(*flags)[1])
            for name, more in (("same", ()), ("slower", slower)):
                status, report = bench(*flags, *more, "--compare", old)
                counts[name] += status
                changes = [
                    x for x in json.loads(report)["comparison"]["changes"] if "p50" in x["figure"] or x["regressed"]
                ]
                print(name, status, *(f"{x['figure']} {x['ratio']:.2f} [{x['low']:.2f}]" for x in changes), flush=True)
    print(f"regressions reported, of {options.pairs}: {counts}")


if __name__ == "__main__":
    main()
