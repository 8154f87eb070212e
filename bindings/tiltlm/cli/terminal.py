"""Progress, warnings and text for a person. All but results go to standard error."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from tiltlm.figures import legible

LOG_SECONDS = 30
errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Control characters are spelled out, so that no text can drive the terminal."""
    return legible(text)


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(*columns, console=errors, transient=True, redirect_stdout=False, disable=not errors.is_terminal)


@contextlib.contextmanager
def watching(state: Callable[[], tuple[str, int, int | None]]) -> Iterator[None]:
    """Shows a text, and so much done of a total: as a bar on a terminal, and in a log as a line now and then."""
    columns, ended = (
        (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()),
        threading.Event(),
    )
    options = {"transient": True, "redirect_stdout": False, "auto_refresh": False, "disable": not errors.is_terminal}

    def watch() -> None:
        while not ended.wait(0.5 if errors.is_terminal else LOG_SECONDS):
            text, done, total = state()
            bar.update(task, description=text, completed=done, total=total, refresh=True)
            if not errors.is_terminal:
                errors.print(text)

    with Progress(*columns, console=errors, **options) as bar:  # type: ignore[arg-type]
        task, thread = bar.add_task("", total=None), threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


class Stages:
    """Work in stages, for `watching`."""

    def __init__(self) -> None:
        self._now = "starting", 0, 1

    def state(self) -> tuple[str, int, int]:
        stage, done, total = self._now
        return f"{stage}: {done:,} of {total:,}", done, total

    def tell(self, stage: str, done: int, total: int) -> None:
        self._now = stage, done, total

    def counter(self, stage: str, total: int) -> Callable[[], None]:
        counts = itertools.count(1)
        return lambda: self.tell(stage, next(counts), total)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(printable(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()))


def start_logging() -> None:
    logger = logging.getLogger("tiltlm")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
