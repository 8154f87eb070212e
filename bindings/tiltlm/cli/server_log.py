"""The server's log, as text or JSON on standard error."""

import contextlib
import datetime
import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from typing import Literal

from tiltlm.cli.terminal import printable

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]
HELD_LINES = 10_000


class _Lines(logging.Handler):
    """A thread writes them, so that a reader who stalls holds up no request. Past its limit, lines are dropped."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json, self.lines = as_json, queue.Queue[str | None](HELD_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        level, text = record.levelname.lower(), self.format(record)
        said = getattr(record, "facts", {"message": text})
        line = (
            json.dumps({"time": when, "level": level, **said}) if self._as_json else printable(f"{when} {level} {text}")
        )
        with contextlib.suppress(queue.Full):
            self.lines.put_nowait(line)

    def write(self) -> None:
        for line in iter(self.lines.get, None):
            data = f"{line}\n".encode()
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


@contextlib.contextmanager
def logging_lines(level: Level, form: Format) -> Iterator[None]:
    """For the rest of the process. Leaving the block writes the lines that are waiting."""
    handler = _Lines(form == "json")
    for name, least in (("tiltlm", level), ("uvicorn", "error" if level == "error" else "warning")):
        logging.getLogger(name).handlers = [handler]
        logging.getLogger(name).setLevel(least.upper())
    (writer := threading.Thread(target=handler.write, name="tiltlm-log", daemon=True)).start()
    try:
        yield
    finally:
        with contextlib.suppress(queue.Full):
            handler.lines.put(None, timeout=1)
        writer.join(1)
