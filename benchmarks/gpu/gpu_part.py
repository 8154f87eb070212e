"""One part of gpu_check.py, in a process of its own. It appends each result to a file as soon as it has it."""

import contextlib
import functools
import importlib.util
import json
import logging
import os
import sys
import time
import traceback

NEEDED = "torch", "triton", "transformers", "pydantic", "pytest"


def append_record(path, **record):
    with open(path, "a") as file:  # in one write, since the tests' processes share the file
        file.write(json.dumps(record) + "\n")


class Log(logging.Handler):
    """Logs results, and every compilation, graph capture, fallback and warning with the stage that it came in."""

    def __init__(self, path):
        super().__init__(logging.WARNING)
        self.write = functools.partial(append_record, path)
        self._stage, self._events = "start", []
        self.write(compilations=[], captures=[], fallbacks=[], warnings=[])
        logging.getLogger("tiltlm").addHandler(self)
        importlib.import_module("triton").knobs.runtime.jit_post_compile_hook = self._on_compile

    def watch(self, core):
        """Follows this engine's graph events, and logs a fallback if on a GPU it lacks Triton or CUDA graphs."""
        model, backend = core.runner.model, core.config.backend
        self._events = core.runner.graphs.events if model else []
        graphs = bool(model and core.runner.graphs.enabled and self._events)
        if not model or (core.config.device.type == "cuda" and not (backend == "triton" and graphs)):
            self.write(fallbacks=[{"stage": self._stage, "failure": f"{backend=}, {graphs=}"}])

    @contextlib.contextmanager
    def stage(self, name):
        self._stage, started = name, time.perf_counter()
        try:
            yield
        finally:
            while self._events:
                event = vars(self._events.popleft()) | {"stage": name}
                self.write(**{"fallbacks" if event["failure"] else "captures": [event]})
            self.write(stages=[{"name": name, "seconds": time.perf_counter() - started}])

    def emit(self, record):
        self.write(warnings=[{"stage": self._stage, "message": record.getMessage()}])

    def _on_compile(self, *, fn, **details):
        self.write(compilations=[{"stage": self._stage, "kernel": fn.name}])


def main(name, path, toy=None):
    if missing := [name for name in NEEDED if not (sys.modules.get(name) or importlib.util.find_spec(name))]:
        return append_record(path, cannot_run=f"install {', '.join(missing)}, or put a folder with them on PYTHONPATH")
    import torch

    if not (torch.cuda.is_available() or toy):
        return append_record(path, cannot_run="torch sees no CUDA GPU; --toy runs without one")
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
    from tiltlm.bench.machine import describe_machine

    log, device = Log(path), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    log.write(machine=describe_machine(device))
    try:
        if name == "tests":
            import gpu_tests

            return gpu_tests.run_all(path, device)
        import gpu_benchmarks

        gpu_benchmarks.BENCHMARKS[name](gpu_benchmarks.TOY if toy else gpu_benchmarks.FULL, device, log)
    except Exception:
        log.write(error=traceback.format_exc())
        raise


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
