"""The engine lock: threads take turns at the core's state, and SIGINT waits for the end of a turn."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

HANDOVER_SECONDS = 1e-4  # a lock has no queue, so a thread that takes turn after turn must pause for the others


class Turns:
    """The turn after one that raised begins with `recover`."""

    def __init__(self) -> None:
        self.commands: deque[Callable[[], object]] = deque()  # thread-safe; run as a turn begins and as it ends
        self._lock = threading.RLock()  # so that a handler that raises just after `acquire` cannot lock its thread out
        self._raised = False
        self._callers: set[int] = set()  # the threads that hold the lock or wait for it

    def take(self, work: Callable[[], object], recover: Callable[[], object], wait: bool) -> bool:
        """False, with nothing done, from within a turn, or during another thread's unless it is to `wait`."""
        if (caller := threading.get_ident()) in self._callers:  # as from a finaliser or a control
            return False
        try:
            self._callers.add(caller)
            if not self._lock.acquire(wait):
                return False
            try:
                if self._raised:
                    recover()
                self._raised = True
                self._run_commands()
                work()
                self._run_commands()
                self._raised = False
            finally:
                self._lock.release()
        finally:
            self._callers.discard(caller)
        if self._callers:
            time.sleep(HANDOVER_SECONDS)
        return True

    def _run_commands(self) -> None:
        while self.commands:
            self.commands.popleft()()


@contextlib.contextmanager
def deferring_sigint() -> Iterator[None]:
    """The handler runs after the block. A second SIGINT is not deferred, so that it can end a block that hangs."""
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
