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
from typing import TYPE_CHECKING, Any

from tiltlm.batch.openai_files import answer
from tiltlm.batch.output import OutputFile, Pipe
from tiltlm.batch.planning import Defaults, Tally, plan
from tiltlm.batch.reading import Source
from tiltlm.batch.tasks import InputRow, Record, Task, as_request
from tiltlm.engine import Engine, completed, core_of
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.tables import tell_guess
from tiltlm_engine.controls.base import reads_prompt
from tiltlm_engine.models.loader.pretrained import load_tokenizer
from tiltlm_engine.outputs import Completion
from tiltlm_engine.requests.request import Request
from tiltlm_engine.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tiltlm.batch.cluster import Cluster

READ_AHEAD = 16  # rows of a pipe
Controls = list[dict[str, Any]]
Fit = Callable[[Controls, Engine], Controls]  # the flags' controls, as this model can run them


class Local:
    """Runs tasks on this machine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def settle(self, controls: Controls, fit: Fit) -> tuple[str, Controls]:
        """The dtype and the default controls. Raises what those would raise for every row."""
        controls = fit(controls, self.engine)
        check_controls(self.engine, controls)
        return str(self.engine.dtype).removeprefix("torch."), controls

    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]:
        pending: dict[int, Task] = {}
        places = itertools.count()

        def requests() -> Iterator[Request | Completion | None]:
            for task in tasks:
                if task:
                    pending[next(places)] = task
                yield as_request(task.fields, task.fault) if task else None

        for place, completions in completed(self.engine, requests()):
            yield pending.pop(place), [completion.to_dict() for completion in completions]


class DryRun(Local):
    """Gives the error records that a run would give before it generates, and no others."""

    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]:
        for task in filter(None, tasks):
            try:
                if task.fault:
                    raise task.fault
                core_of(self.engine).prepare(Request.from_dict(task.fields))
            except RequestError as error:
                yield task, [{"error": error.to_dict()}]
            else:
                yield task, []


def check_controls(engine: Engine, controls: Controls) -> None:
    made = Request("", controls=controls).controls  # type: ignore[arg-type]
    fixed = [control for control in made if not reads_prompt(control)]
    if fixed:
        core_of(engine).prepare(Request([0], max_tokens=1, controls=fixed))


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
    runner: "Local | Cluster",
    defaults: Defaults,
    tally: Tally,
    model: str,
    revision: str | None,
) -> None:
    """Everything but `output.finish`."""
    vocabulary = functools.cache(lambda: Vocabulary(load_tokenizer(model, revision)))
    faults: list[Exception] = []
    rows = _until_fault(rows, faults)
    if source.is_file:
        threading.Thread(target=lambda: setattr(tally, "lines", source.count_lines()), daemon=True).start()
    ready = _as_they_come(rows, runner.engine) if isinstance(runner, Local) and not source.is_file else rows
    for task, made in runner.run(plan(ready, defaults, output.index, output.earlier, tally)):
        records = task.records(made)
        in_openais_form = task.row.route and not isinstance(runner, DryRun)
        output.append(task, [answer(task.row, records, model, vocabulary)] if in_openais_form else records)
        tally.add(records)
    if faults:
        raise faults[0]


def _until_fault(rows: Iterator[InputRow], faults: list[Exception]) -> Iterator[InputRow]:
    """Where a file breaks off, the rows before that still finish."""
    try:
        yield from rows
    except Exception as error:
        faults.append(error)


def _as_they_come(rows: Iterator[InputRow], engine: Engine) -> Iterator[InputRow | None]:
    """None while a slow writer has nothing, so that the rows that are running need not wait for it."""
    ready: queue.Queue[InputRow | None] = queue.Queue(READ_AHEAD)

    def read() -> None:
        for row in itertools.chain(rows, [None]):  # in the queue, None marks the end
            ready.put(row)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            if (row := ready.get(timeout=0.001 if engine.has_work else None)) is None:
                return
            yield row
        except queue.Empty:
            yield None
