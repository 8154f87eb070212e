"""Reads a server's registered files again on SIGHUP."""

import logging
import queue
import signal
import threading

from tiltlm_engine.assets.registry import Assets
from tiltlm_kernels.threads import work_alone


class Reloader:
    def __init__(self, paths: dict[str, dict[str, str]]) -> None:
        self._paths, self._signals = paths, queue.SimpleQueue[int]()
        if hasattr(signal, "SIGHUP"):
            # A handler may interrupt code that holds any lock, so it must take none. SimpleQueue is made for that.
            signal.signal(signal.SIGHUP, lambda number, _: self._signals.put(number))

    def start(self, registry: Assets) -> None:
        """Reads the files for the first time. Here a bad one is an error."""
        registry.register_all(self._paths)
        threading.Thread(target=self._run, args=[registry], name="tiltlm-reload", daemon=True).start()

    def _run(self, registry: Assets) -> None:
        work_alone()
        log = logging.getLogger("tiltlm")
        while self._signals.get():
            try:
                registry.register_all(self._paths)
            except Exception as error:  # whatever a file does to its reader, the server goes on
                log.error("the reload failed, and the old files stay in use: %s", error)
            else:
                log.info("reloaded %d files", sum(map(len, self._paths.values())))
