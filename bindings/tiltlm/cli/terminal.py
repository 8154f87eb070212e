"""Progress, warnings and text for a person. All but results go to standard error."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from tiltlm.figures import legible

LOG_SECONDS = 30
errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
printable = legible  # control characters are spelled out, so that no text can drive the terminal
Piece = tuple[str, bool]  # text, and whether it is a word that PPLM changed


def show_sample(label: str, prompt: str, text: list[Piece]) -> None:
    """Where there is no colour, a changed word stands in brackets."""
    console = Console(soft_wrap=True)
    line = Text.assemble((label, "bold"))
    for part, style in [(prompt, "dim"), *((part, "bold underline" if changed else "") for part, changed in text)]:
        part = printable(part).replace("\n", "\n" + " " * len(label))
        line.append(f"[{part}]" if style.startswith("bold") and not console.color_system else part, style)
    console.print(line)


@contextlib.contextmanager
def watching(state: Callable[[], tuple[str, float, float | None]], *more: ProgressColumn) -> Iterator[None]:
    """Shows a text, and so much done of a total: as a bar on a terminal, and in a log as a line now and then."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), *more
    is_log, ended = not errors.is_terminal, threading.Event()
    bar = Progress(*columns, console=errors, auto_refresh=False, transient=True, redirect_stdout=False, disable=is_log)

    def watch() -> None:
        while not ended.wait(LOG_SECONDS if is_log else 0.5):
            text, done, total = state()
            bar.update(task, description=text, completed=done, total=total, refresh=True)
            if is_log:
                errors.print(f"{bar.tasks[0].percentage:.0f}%: {text}" if total else text)

    with bar:
        task, thread = bar.add_task("", total=None), threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


class Stages:
    """Work in named stages, each with a total of its own."""

    def __init__(self) -> None:
        self.now: tuple[str, float, float] = "starting", 0, 1

    def tell(self, stage: str, done: float, total: float) -> None:
        self.now = stage, done, total

    def advance(self, stage: str, amount: float = 1, total: float = 1) -> None:
        self.tell(stage, amount + (self.now[1] if stage == self.now[0] else 0), total)

    def counter(self, stage: str, total: float) -> Callable[..., None]:
        return functools.partial(self.advance, stage, total=total)


@contextlib.contextmanager
def staged() -> Iterator[Stages]:
    stages = Stages()
    with watching(lambda: stages.now, TimeRemainingColumn()):
        yield stages


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(printable(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()))


def start_logging() -> None:
    logger = logging.getLogger("tiltlm")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
