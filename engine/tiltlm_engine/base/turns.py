"""Lets threads take turns at some state, and mends the state if a turn was cut short."""

import inspect
import threading
import time
from collections import deque
from collections.abc import Callable

HANDOVER_SECONDS = 1e-4  # a lock has no queue, so a thread that takes turn after turn must pause for the others


class Turns:
    """Ctrl-C can end a turn at any point. The next turn then begins with `mend`."""

    def __init__(self) -> None:
        self.commands: deque[Callable[[], object]] = deque()  # for the next turn; one that is cut short runs again
        self._lock = threading.RLock()
        self._callers: set[int] = set()
        self._unfinished = False

    def take(self, work: Callable[[], object], mend: Callable[[], object]) -> bool:
        """Do the commands and the work. A call from within a turn, such as a finaliser's, does nothing: False."""
        caller = threading.get_ident()
        try:
            self._callers.add(caller)
            with self._lock:
                if self._unfinished and self._is_within_a_turn():
                    return False
                if self._unfinished:
                    mend()
                self._unfinished = True
                while self.commands:
                    self.commands[0]()
                    self.commands.popleft()
                work()
                self._unfinished = False
        finally:
            self._callers.discard(caller)
        if self._callers:
            time.sleep(HANDOVER_SECONDS)
        return True

    def _is_within_a_turn(self) -> bool:
        """The stack knows this for sure, where a flag could outlive an interrupt."""
        frame, turns = inspect.currentframe(), 0
        while frame:
            turns += frame.f_code is Turns.take.__code__ and frame.f_locals["self"] is self
            frame = frame.f_back
        return turns > 1
