"""A job from end to end, on whichever runner."""

import contextlib
import functools
import itertools
import queue
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tiltlm.batch.index import Index
from tiltlm.batch.local import Controls, Fit, Local
from tiltlm.batch.openai_files import answer
from tiltlm.batch.output import OutputFile, Pipe
from tiltlm.batch.planning import Defaults, plan
from tiltlm.batch.progress import Tally
from tiltlm.batch.reading import Source
from tiltlm.batch.rows import InputRow
from tiltlm.batch.tasks import Record, Task
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.tables import tell_guess
from tiltlm_engine.models.loading import load_tokenizer
from tiltlm_engine.text.vocabulary import Vocabulary

READ_AHEAD = 16  # rows of a pipe


class Runner(Protocol):
    def settle(self, controls: Controls, fit: Fit) -> tuple[str, Controls]: ...

    def is_busy(self) -> bool:
        """Whether it has something better to do than wait for input."""

    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]: ...


@contextlib.contextmanager
def rereadable(source: Source) -> Iterator[Source]:
    """Resuming and a table read the input again, so a pipe is copied to disk first."""
    if source.is_file:
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        with (copy := Path(folder) / "input").open("wb") as written, source.open() as raw:
            shutil.copyfileobj(raw, written)
        yield replace(source, copy=copy)


def started(source: Source, limit: int | None) -> Iterator[InputRow]:
    """The rows, the first of which is read now: a wrong header should neither wait for the model nor cost an output."""
    rows = source.rows(limit)
    if (first := next(rows, None)) is None:
        raise TiltError(f"{source} has no rows")
    if first.guess:
        tell_guess(source, first.guess)
    return itertools.chain([first], rows)


def run_job(
    source: Source,
    rows: Iterator[InputRow],
    output: OutputFile | Pipe,
    runner: Runner,
    defaults: Defaults,
    tally: Tally,
    model: str,
    revision: str | None,
) -> None:
    """Everything but `output.finish`."""
    vocabulary = functools.cache(lambda: Vocabulary(load_tokenizer(model, revision)))
    faults: list[TiltError] = []
    rows = _until_fault(rows, faults)
    if source.is_file:
        threading.Thread(target=lambda: setattr(tally, "lines", source.count_lines()), daemon=True).start()
    ready = rows if source.is_file else _as_they_come(rows, runner.is_busy)
    for task, made in runner.run(plan(ready, defaults, output.index, output.earlier, tally)):
        records = task.records(made)
        output.append(task, [answer(task.row, records, model, vocabulary)] if task.row.route else records)
        tally.add(records)
    if faults:
        raise faults[0]


def check_rows(rows: Iterator[InputRow], runner: Local, defaults: Defaults, tally: Tally) -> Iterator[Record]:
    """The error records that a run would give before it generates."""
    with contextlib.closing(Index()) as index:
        for task in filter(None, plan(rows, defaults, index, None, tally)):
            records = task.records([{"error": fault.to_dict()}]) if (fault := runner.fault(task)) else []
            tally.add(records)
            yield from records


def _until_fault(rows: Iterator[InputRow], faults: list[TiltError]) -> Iterator[InputRow]:
    """Where a file breaks off, the rows before that still finish."""
    try:
        yield from rows
    except TiltError as error:
        faults.append(error)


def _as_they_come(rows: Iterator[InputRow], is_busy: Callable[[], bool]) -> Iterator[InputRow | None]:
    """None while a slow writer has nothing, so that the rows that are running need not wait for it."""
    ready: queue.Queue[InputRow | BaseException] = queue.Queue(READ_AHEAD)

    def read() -> None:
        try:
            while True:
                ready.put(next(rows))
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            item = ready.get(timeout=0.001 if is_busy() else None)
        except queue.Empty:
            yield None
            continue
        if isinstance(item, StopIteration):
            return
        if isinstance(item, BaseException):
            raise item
        yield item
