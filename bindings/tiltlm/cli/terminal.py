"""Progress, warnings and text for a person. All but results go to standard error."""

import logging
import re

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Control characters are spelled out, so that no text can drive the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(*columns, console=errors, transient=True, redirect_stdout=False, disable=not errors.is_terminal)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(printable(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()))


def start_logging() -> None:
    logger = logging.getLogger("tiltlm")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
