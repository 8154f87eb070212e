"""A JSON Lines file that is only appended to, and may have been cut off at any byte."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import replacing

SYNC_SECONDS = 1.0


def encoded(entry: Any) -> bytes:
    return json.dumps(entry).encode() + b"\n"


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0  # of its whole lines, as of the last reading or writing
        self._file: IO[bytes] | None = None
        self._unended = False  # the last line is whole, but for its line break
        self._synced = time.monotonic()

    def entries(self) -> Iterator[tuple[int, int, int, Any]]:
        """Each one's line number, offset, length and content. A torn last line is none, and the next write drops it."""
        self.size, self._unended, torn = 0, False, 0
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and torn:
                    raise TiltError(f"line {torn} of {self.path} is not JSON; delete that line, and its row runs again")
                try:
                    entry = json.loads(line) if line.strip() else None
                except ValueError:
                    torn = number
                if not torn:
                    self.size, self._unended = self.size + len(line), not line.endswith(b"\n")
                    if line.strip():
                        yield number, self.size - len(line), len(line), entry

    def open(self) -> None:
        """Keeps what `entries` has read, and nothing else."""
        self._file = self.path.open("ab")
        if self._file.tell() != self.size:
            self._file.truncate(self.size)
        self.append(b"\n" * self._unended)
        self._unended = False

    def append(self, lines: bytes) -> None:
        assert self._file
        self.check()
        self._file.write(lines)
        self._file.flush()
        self.size += len(lines)
        if time.monotonic() - self._synced > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def check(self) -> None:
        """Records would otherwise go on into a file that nobody can open."""
        assert self._file
        now = self.path.stat() if self.path.exists() else None
        if not (now and os.path.samestat(now, os.fstat(self._file.fileno())) and now.st_size == self.size):
            raise TiltError(f"{self.path} was {'changed or replaced' if now else 'deleted'} while the job wrote to it")

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError), file:  # what a full disk refused has been reported already
                file.flush()
                os.fsync(file.fileno())

    def keep(self, spans: Iterable[tuple[int, int]]) -> None:
        """Replace the closed file, in one step, with the lines at these offsets and of these lengths."""
        with replacing(self.path) as draft, self.path.open("rb") as old, draft.open("wb") as new:
            for offset, length in spans:
                old.seek(offset)
                new.write(old.read(length).rstrip(b"\r\n") + b"\n")
