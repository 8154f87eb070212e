"""Terminal output: samples on standard output, and progress bars and warnings on standard error."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from tiltlm.figures import escape_unprintable

LOG_SECONDS = 30
errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
printable = escape_unprintable  # control characters are spelled out, so that no text can drive the terminal
Piece = tuple[str, bool]  # text, and whether it is a word that PPLM changed


def print_sample(label: str, prompt: str, text: list[Piece]) -> None:
    """Prints a labelled sample. Words that PPLM changed are underlined, or bracketed where there is no colour."""
    console = Console(soft_wrap=True)
    line = Text.assemble((label, "bold"))
    for part, style in [(prompt, "dim"), *((part, "bold underline" if changed else "") for part, changed in text)]:
        part = printable(part).replace("\n", "\n" + " " * len(label))
        line.append(f"[{part}]" if style.startswith("bold") and not console.color_system else part, style)
    console.print(line)


@contextlib.contextmanager
def show_progress(state: Callable[[], tuple[str, float, float | None]], *extra: ProgressColumn) -> Iterator[None]:
    """Polls `state` for (text, done, total), and shows it as a bar on a terminal or as periodic lines in a log."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), *extra
    is_log, stopped = not errors.is_terminal, threading.Event()
    bar = Progress(*columns, console=errors, auto_refresh=False, transient=True, redirect_stdout=False, disable=is_log)

    def refresh() -> None:
        while not stopped.wait(LOG_SECONDS if is_log else 0.5):
            text, done, total = state()
            bar.update(task, description=text, completed=done, total=total, refresh=True)
            if is_log:
                errors.print(f"{bar.tasks[0].percentage:.0f}%: {text}" if total else text)

    with bar:
        task, thread = bar.add_task("", total=None), threading.Thread(target=refresh, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()


class Stages:
    """The progress of work that has named stages, each counted from zero."""

    state: tuple[str, float, float] = "starting", 0, 1  # the stage's name, the amount done, and its total

    def update(self, stage: str, done: float, total: float) -> None:
        self.state = stage, done, total  # the progress bar polls this

    def advance(self, stage: str, amount: float = 1, total: float = 1) -> None:
        """Adds `amount` to the progress bar's count, which restarts from zero when the stage's name changes."""
        self.update(stage, amount + (self.state[1] if stage == self.state[0] else 0), total)

    def counter(self, stage: str, total: float) -> Callable[..., None]:
        """Returns a callback that advances this stage by an amount, 1 by default."""
        return functools.partial(self.advance, stage, total=total)


@contextlib.contextmanager
def show_stages() -> Iterator[Stages]:
    stages = Stages()
    with show_progress(lambda: stages.state, TimeRemainingColumn()):
        yield stages


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        errors.print(printable(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()))


def start_logging() -> None:
    logger = logging.getLogger("tiltlm")
    logger.handlers = [_ConsoleHandler()]
    logger.setLevel(logging.INFO)
