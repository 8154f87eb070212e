"""Runs the GPU tests and benchmarks on models with random weights, and writes one JSON file.

    python benchmarks/gpu/gpu_check.py gpu.json [--toy]

It needs the core dependencies and pytest, and neither a network nor an installed tiltlm. The file is rewritten after
each part, so a run that is cut short keeps what it had.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [
    str(ROOT / folder) for folder in ("kernels", "engine", "bindings", "tests", "benchmarks", "benchmarks/gpu")
]
os.environ["HF_HUB_OFFLINE"] = "1"


def main():
    import torch

    import gpu_benchmarks
    import gpu_tests
    from tiltlm.bench.machine import describe_machine
    from tiltlm_engine.base.files import replacing
    from tiltlm_engine.models.loading import choose_device

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which a CPU can run")
    options, device, started = parser.parse_args(), choose_device(None), time.perf_counter()
    if device.type != "cuda" and not options.toy:
        parser.error("torch sees no CUDA GPU; --toy runs without one")
    sizes = gpu_benchmarks.TOY if options.toy else gpu_benchmarks.FULL
    report = {"format_version": 1, "toy": options.toy, **describe_machine(device), "errors": {}}

    def run(name, work):
        print(name, flush=True)
        try:
            report[name] = work()
        except Exception:  # the other parts may still tell something
            report["errors"][name] = traceback.format_exc()
            print(report["errors"][name], file=sys.stderr)
        report["targets"] = gpu_benchmarks.targets(report, judged=not options.toy)
        report["seconds"] = time.perf_counter() - started
        with replacing(options.output) as draft:
            draft.write_text(json.dumps(report, indent=1) + "\n")
        torch.cuda.empty_cache()

    # The tests' time goes to compiling kernels, so on a GPU each file has a process. All end before any timing.
    if device.type == "cuda":
        with ProcessPoolExecutor(len(gpu_tests.files()), multiprocessing.get_context("spawn")) as pool:
            run("tests", lambda: gpu_tests.joined(pool.map(gpu_tests.run, [[x] for x in gpu_tests.files()])))
    else:
        run("tests", lambda: gpu_tests.run(gpu_tests.files()))
    for name, benchmark in gpu_benchmarks.BENCHMARKS.items():
        run(name, lambda benchmark=benchmark: benchmark(sizes, device))
    for target in report["targets"]:
        print(f"{target['name']}: {target['measured']:.3g}, where an H100's target is {target['at_least']}")
    return bool(report["errors"] or report["tests"]["failed"])


if __name__ == "__main__":
    sys.exit(main())
