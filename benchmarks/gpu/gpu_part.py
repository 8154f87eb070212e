"""One part of gpu_check.py, in a process of its own. It appends each result to a file as soon as it has it."""

import contextlib
import functools
import json
import logging
import sys
import time
import traceback

import torch


def tell(path, **news):
    with open(path, "a") as file:  # in one write, since the tests' processes share the file
        file.write(json.dumps(news) + "\n")


class Log(logging.Handler):
    """Tells of results, and of every compilation, capture, fallback and warning with the stage that it came in."""

    def __init__(self, path):
        super().__init__(logging.WARNING)
        self.path, self.tell, self._stage, self._events = path, functools.partial(tell, path), "start", []
        self.tell(compilations=[], captures=[], fallbacks=[], warnings=[])
        logging.getLogger("tiltlm").addHandler(self)
        with contextlib.suppress(ImportError):
            import triton

            triton.knobs.runtime.jit_post_compile_hook = self._compiled

    def watch(self, graphs):
        self._events = graphs.events

    @contextlib.contextmanager
    def stage(self, name):
        self._stage, started = name, time.perf_counter()
        try:
            yield
        finally:
            while self._events:
                event = vars(self._events.popleft()) | {"stage": name}
                self.tell(**{"fallbacks" if event["failure"] else "captures": [event]})
            self.tell(stages=[{"name": name, "seconds": time.perf_counter() - started}])

    def emit(self, record):
        self.tell(warnings=[{"stage": self._stage, "message": record.getMessage()}])

    def _compiled(self, *, fn, **details):
        self.tell(compilations=[{"stage": self._stage, "kernel": fn.name}])


def main(name, path, toy=None):
    if not (torch.cuda.is_available() or toy):
        return tell(path, no_gpu=True)
    from tiltlm.bench.machine import describe_machine

    log, device = Log(path), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    log.tell(machine=describe_machine(device))
    try:
        if name == "tests":
            import gpu_tests

            return gpu_tests.run_all(path, device)
        import gpu_benchmarks

        gpu_benchmarks.BENCHMARKS[name](gpu_benchmarks.TOY if toy else gpu_benchmarks.FULL, device, log)
    except Exception:
        log.tell(error=traceback.format_exc())
        raise


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
