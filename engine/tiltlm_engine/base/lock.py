"""The lock under which one thread at a time steps the engine and runs queued commands; and the deferral of SIGINT."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

HANDOVER_SECONDS = 1e-4


class EngineLock:
    def __init__(self) -> None:
        self.commands: deque[Callable[[], object]] = deque()  # queued by any thread, such as "add a request"
        self._lock = threading.RLock()  # reentrant, in case a signal handler raises just after `acquire`
        self._needs_recovery = False
        self._threads: set[int] = set()  # that hold the lock or wait for it

    def run(self, work: Callable[[], object], recover: Callable[[], object], wait: bool) -> bool:
        """Runs `work` under the lock, after `recover` if the previous work raised.

        Returns False without running it if this thread is already inside, or if the lock is busy and `wait` is off.
        """
        if (thread := threading.get_ident()) in self._threads:  # called from a finaliser or from a control
            return False
        try:
            self._threads.add(thread)
            if not self._lock.acquire(wait):
                return False
            try:
                if self._needs_recovery:
                    recover()
                self._needs_recovery = True  # stays set if anything below raises
                self._run_commands()
                work()
                self._run_commands()
                self._needs_recovery = False
            finally:
                self._lock.release()
        finally:
            self._threads.discard(thread)
        if self._threads:
            time.sleep(HANDOVER_SECONDS)  # locks are not fair, so give a waiting thread its turn
        return True

    def _run_commands(self) -> None:
        while self.commands:
            self.commands.popleft()()


@contextlib.contextmanager
def deferring_sigint() -> Iterator[None]:
    """Delays Ctrl-C until the `with` block ends. A second one is not delayed, so that it can end a block that hangs."""
    handler = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT)
    if not callable(handler):  # no Python handler would run on this thread
        yield
        return
    caught = []

    def defer(*arguments: Any) -> None:
        caught.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
