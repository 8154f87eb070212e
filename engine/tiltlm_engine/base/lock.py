"""The lock under which one thread at a time steps the engine and runs queued calls; and the deferral of SIGINT."""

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
        self.queued_calls: deque[Callable[[], object]] = deque()  # queued by any thread, such as "add a request"
        self._lock = threading.RLock()  # an RLock can be retaken by a thread that Ctrl-C kept from releasing it
        self._last_work_raised = False  # if so, the engine's state is rebuilt before the next work runs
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
                if self._last_work_raised:
                    recover()
                self._last_work_raised = True  # stays set if anything below raises
                self._run_queued_calls()
                work()
                self._run_queued_calls()
                self._last_work_raised = False
            finally:
                self._lock.release()
        finally:
            self._threads.discard(thread)
        if self._threads:
            time.sleep(HANDOVER_SECONDS)  # locks are not fair, so give a waiting thread its turn
        return True

    def _run_queued_calls(self) -> None:
        while self.queued_calls:
            self.queued_calls.popleft()()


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
