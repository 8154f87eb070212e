"""Runs a batch job: feeds its rows to a runner, local or on Ray, and appends the records to the output."""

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

from tiltlm.batch.digests import load_traits
from tiltlm.batch.duplicates import TextSet
from tiltlm.batch.openai_files import build_response
from tiltlm.batch.output import OutputFile, Pipe
from tiltlm.batch.planner import Defaults, JobStats, plan_tasks
from tiltlm.batch.reader import Source
from tiltlm.batch.tasks import InputRow, Record, Task, as_request
from tiltlm.batch.unique import UniqueRunner
from tiltlm.engine import Engine, core_of, iter_completions
from tiltlm.presets import Preset
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.tables import log_guess
from tiltlm_engine.controls.base import reads_prompt
from tiltlm_engine.models.loader.pretrained import load_tokenizer
from tiltlm_engine.outputs import Completion
from tiltlm_engine.requests.request import Request
from tiltlm_engine.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tiltlm.batch.cluster import RayRunner

READ_AHEAD = 16  # rows buffered from a pipe
Controls = list[dict[str, Any]]
AdaptControls = Callable[[Controls, Engine], Controls]  # adapts the flags' controls to the loaded model


class LocalRunner:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def resolve_defaults(self, controls: Controls, adapt: AdaptControls, preset: Preset) -> tuple[str, Controls]:
        """Returns the model's dtype and the default controls adapted to it. Raises if they or the preset fail."""
        preset, controls = preset.checked(self.engine), adapt(controls, self.engine)
        check_controls(self.engine, controls, preset)
        return str(self.engine.dtype).removeprefix("torch."), controls

    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]:
        """Yields each task with its records as it finishes. A None in `tasks` means that no row is ready yet."""
        pending: dict[int, Task] = {}
        indices = itertools.count()

        def requests() -> Iterator[Request | Completion | None]:
            for task in tasks:
                if task:
                    pending[next(indices)] = task
                yield as_request(task.fields, task.error) if task else None

        for index, completions in iter_completions(self.engine, requests()):
            yield pending.pop(index), [completion.to_dict() for completion in completions]


class DryRunner(LocalRunner):
    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]:
        """Validates each task without generating, and yields it with its error record or with no records."""
        for task in filter(None, tasks):
            try:
                if task.error:
                    raise task.error
                core_of(self.engine).prepare(Request.from_dict(task.fields))
            except RequestError as error:
                yield task, [{"error": error.to_dict()}]
            else:
                yield task, []


def check_controls(engine: Engine, controls: Controls, preset: Preset) -> None:
    """Raises if a control that does not depend on the prompt is invalid for this engine, after the checked preset's."""
    parsed = Request("", controls=controls and [*preset.controls, *controls]).controls  # type: ignore[arg-type]
    load_traits(parsed, core_of(engine).assets)
    if prompt_independent := [control for control in parsed if not reads_prompt(control)]:
        core_of(engine).prepare(Request([0], max_tokens=1, controls=prompt_independent))  # a dummy prompt


@contextlib.contextmanager
def spool_to_disk(source: Source) -> Iterator[Source]:
    """Copies a piped input to a temporary file, since resuming and --table read the input more than once."""
    if source.is_file:
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        with (copy := Path(folder) / "input").open("wb") as file, source.open() as raw:
            shutil.copyfileobj(raw, file)
        yield replace(source, copy=copy)


def open_rows(source: Source, limit: int | None) -> Iterator[InputRow]:
    """Returns the rows, reading the first at once so that a bad header fails before a model or output is touched."""
    rows = source.rows(limit)
    if (first := next(rows, None)) is None:
        raise TiltError(f"{source} has no rows")
    if first.header_guess:  # what the reader assumed about whether the file has a header
        log_guess(source, first.header_guess)
    return itertools.chain([first], rows)


def run_job(
    source: Source,
    rows: Iterator[InputRow],
    output: OutputFile | Pipe,
    runner: "LocalRunner | RayRunner",
    defaults: Defaults,
    preset: Preset,
    stats: JobStats,
    model: str,
    revision: str | None,
    unique: bool = False,
) -> None:
    """Runs the rows that are not done yet, and appends their records to `output`. The caller calls its `finish`."""
    vocabulary = functools.cache(lambda: Vocabulary(load_tokenizer(model, revision)))
    read_errors: list[Exception] = []
    rows = _rows_until_error(rows, read_errors)
    if source.is_file:
        threading.Thread(target=lambda: setattr(stats, "num_lines", source.count_lines()), daemon=True).start()
    ready = _poll_rows(rows, runner.engine) if isinstance(runner, LocalRunner) and not source.is_file else rows
    tasks = plan_tasks(ready, defaults, preset, output.index, output.previous_job, stats)
    with contextlib.closing(TextSet()) as texts:
        for text in output.previous_texts() if unique and isinstance(output, OutputFile) else ():
            texts.add(text)
        for task, results in (UniqueRunner(runner.run, texts) if unique else runner).run(tasks):
            records = task.records_to_write(results)
            is_openai = task.row.openai_route and not isinstance(runner, DryRunner)
            output.append(task, [build_response(task.row, records, model, vocabulary)] if is_openai else records)
            stats.add_row(records)
    if read_errors:
        raise read_errors[0]


def _rows_until_error(rows: Iterator[InputRow], read_errors: list[Exception]) -> Iterator[InputRow]:
    """Yields rows until reading fails, and stores that error, so that the rows already read can still finish."""
    try:
        yield from rows
    except Exception as error:
        read_errors.append(error)


def _poll_rows(rows: Iterator[InputRow], engine: Engine) -> Iterator[InputRow | None]:
    """Reads rows on a thread. Yields None when none is ready, so that a slow pipe does not stall running requests."""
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
