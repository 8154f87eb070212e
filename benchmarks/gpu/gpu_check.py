"""Runs the GPU tests and benchmarks on models with random weights, and writes one JSON file.

    python benchmarks/gpu/gpu_check.py gpu.json [PART ...] [--minutes M] [--toy]

It needs torch, triton, transformers, pydantic and pytest, and no network or installed tiltlm. Each part has a process
of its own and a time limit. The file is rewritten as results come, so a run that is cut short keeps what it had.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_targets import targets

HERE = Path(__file__).resolve().parent
FOLDERS = "kernels", "engine", "bindings", "tests", "benchmarks"
MINUTES = 9
# The most important first, each with its share of the run's time. It gets less if the earlier ones have left less.
PARTS = {"tests": 0.3, "llama": 0.34, "hybrid": 0.18, "moe": 0.18}
PARTS |= {"draw": 0.1, "vllm": 0.5, "gpt2": 0.2, "pplm": 0.2, "tiles": 0.3, "gpt2-peer": 0.2, "llama-peer": 0.5}


def run_part(name, toy, seconds, on_records):
    """Runs a part in a subprocess, passes the records that it logs to `on_records`, and returns its final status."""
    paths = [str(HERE.parents[1] / folder) for folder in FOLDERS] + [os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "HF_HUB_OFFLINE": "1"}
    with tempfile.NamedTemporaryFile("r") as log_file:
        command = [sys.executable, HERE / "gpu_part.py", name, log_file.name, *["--toy"] * toy]
        process = subprocess.Popen(command, env=environment, process_group=0)
        deadline, unread = time.monotonic() + seconds, ""
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(1, max(deadline - time.monotonic(), 0)))
                *lines, unread = (unread + log_file.read()).split("\n")
                on_records([json.loads(line) for line in lines])
                if process.returncode is not None:
                    return "done" if process.returncode == 0 else f"ended with status {process.returncode}"
                if time.monotonic() >= deadline:
                    return f"stopped at its limit of {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):  # with all that it started, which would hold the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def merge_record(part, record):
    """Merges a logged record into the part's report. A list is appended to, and any other value is replaced."""
    for name, value in record.items():
        part[name] = part.get(name, []) + value if isinstance(value, list) else value


def find_problems(report):
    """Yields a line for each part that did not finish, and for its failures, fallbacks and warnings."""
    for name, part in report["parts"].items():
        if part["status"] != "done" and "absent" not in part:
            yield f"{name}: {part['status']}"
        if name == "tests" and len(passed := part.get("passed", [])) <= len(part.get("collected", [])) / 2:
            yield f"tests: only {len(passed)} of {len(part.get('collected', []))} passed"
        for kind in ("failed", "fallbacks", "warnings"):
            if part.get(kind):
                yield f'{name}: {len(part[kind])} under "{kind}"'


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the limit of the whole run")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which a CPU can run")
    options, started = parser.parse_intermixed_args(), time.monotonic()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose among {', '.join(PARTS)}")
    report = {"format_version": 3, "toy": options.toy}
    report["parts"] = {name: {"status": "not run, for lack of time"} for name in options.parts or PARTS}

    def write():
        report.update(targets=targets(report["parts"], judged=not options.toy), seconds=time.monotonic() - started)
        draft = options.output.with_name(options.output.name + ".part")
        draft.write_text(json.dumps(report, indent=1) + "\n")
        draft.replace(options.output)

    write()
    for name, part in report["parts"].items():
        began, limit = time.monotonic(), 60 * options.minutes
        if (seconds := min(limit * (1 if options.parts else PARTS[name]), started + limit - began)) <= 0:
            break
        print(name, flush=True)

        def on_records(lines, part=part):
            for record in lines:
                report.update(record.pop("machine", {}))
                merge_record(part, record)
            write()

        part["status"] = "running"
        part.update(status=run_part(name, options.toy, seconds, on_records), seconds=time.monotonic() - began)
        if "absent" in part:
            part["status"] = f"skipped, since {part['absent']} is not installed"
            print(f"{name}: {part['status']}")
        write()
        if "cannot_run" in part:
            parser.error(part["cannot_run"])
    for target in report["targets"]:
        goal = f", where an H100's target is {target['at_least']}" if target["at_least"] else ""
        print(f"{target['name']}: {target['measured']:.3g}{goal}")
    return "\n".join(find_problems(report)) or 0


if __name__ == "__main__":
    sys.exit(main())
