"""A batch job's output: a resumable JSON Lines file, or a pipe."""

import contextlib
import json
import os
import sqlite3
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock

from tiltlm.batch.digests import RESTART_HINT, Digests, check_same_job, job_file_path, read_job, short_digest, write_job
from tiltlm.batch.index import Index
from tiltlm.batch.openai_files import parse_output_line
from tiltlm.batch.reader import Source
from tiltlm.batch.tasks import InputRow, Record, Task
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import MAX_LINE, STDIN, atomic_write, check_output, remove_stale_temp_folders

SYNC_SECONDS = 1.0


class Pipe:
    """An output that cannot be resumed. When ordered, a row's records wait in memory for the rows before it."""

    resumes_version_1, previous_job, num_previous_errors = False, None, 0

    def __init__(self, stream: IO[bytes], index: Index, ordered: bool) -> None:
        """Wraps a stream as the output. If `ordered`, rows that finish early wait in `_pending` for their turn."""
        self.index, self._stream, self._ordered = index, stream, ordered
        self._pending: dict[int, list[Record]] = {}
        self._next_row = 0

    def append(self, task: Task, records: list[Record]) -> None:
        """Writes a row's records: at once, or if ordered, when all earlier input rows have been written."""
        self._pending[task.row.number if self._ordered else self._next_row] = records
        while self._next_row in self._pending:
            self._stream.write(b"".join(map(json_line, self._pending.pop(self._next_row))))
            self._next_row += 1
        self._stream.flush()


def json_line(entry: Any) -> bytes:
    return json.dumps(entry).encode() + b"\n"


class Journal:
    """An append-only JSON Lines file, which a crash may have truncated at any byte."""

    def __init__(self, path: Path) -> None:
        """Tracks an append-only JSON Lines file, without opening it yet."""
        self.path = path
        self.size = 0  # bytes of complete lines, as of the last read or write
        self._file: IO[bytes] | None = None
        self._lacks_newline = False  # the last line is otherwise complete
        self._last_sync = time.monotonic()

    def read_entries(self) -> Iterator[tuple[int, int, int, Any]]:
        """Yields (line number, offset, length, parsed JSON), and skips a last line that a crash cut short."""
        self.size, self._lacks_newline, torn = 0, False, 0  # `torn` is the number of the first line that is not JSON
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
                    self.size, self._lacks_newline = self.size + len(line), not line.endswith(b"\n")
                    if line.strip():
                        yield number, self.size - len(line), len(line), entry

    def open(self) -> None:
        """Opens the file to append, truncated to the lines that `read_entries` has read."""
        self._file = self.path.open("ab")
        if self._file.tell() != self.size:
            self._file.truncate(self.size)
        self.append(b"\n" * self._lacks_newline)
        self._lacks_newline = False

    def append(self, lines: bytes) -> None:
        assert self._file
        self.check_unchanged()
        self._file.write(lines)
        self._file.flush()
        self.size += len(lines)
        if time.monotonic() - self._last_sync > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._last_sync = time.monotonic()

    def check_unchanged(self) -> None:
        """Raises if the file was deleted, replaced or resized by someone else, since new records would be lost."""
        assert self._file
        stat = self.path.stat() if self.path.exists() else None
        if not (stat and os.path.samestat(stat, os.fstat(self._file.fileno())) and stat.st_size == self.size):
            raise TiltError(f"{self.path} was {'changed or replaced' if stat else 'deleted'} while the job wrote to it")

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError), file:  # `append` has already reported a full disk
                file.flush()
                os.fsync(file.fileno())

    def rewrite_with(self, spans: Iterable[tuple[int, int]]) -> None:
        """Atomically replaces the closed file with only the lines at these (offset, length) spans."""
        with atomic_write(self.path) as temp_path, self.path.open("rb") as old, temp_path.open("wb") as new:
            for offset, length in spans:
                old.seek(offset)
                new.write(old.read(length).rstrip(b"\r\n") + b"\n")


class OutputFile:
    """A resumable output. Its records alone say what is done; the row digests beside it only detect changed rows."""

    def __init__(self, path: Path, index: Index, ordered: bool, overwrite: bool) -> None:
        """Sets up the output and its side file of input row digests, and reads the job to resume, if any."""
        self.path, self.index, self.overwrite, self._ordered, self._digests = path, index, overwrite, ordered, Digests()
        self._records, self._row_digests = Journal(path), Journal(path.with_name(path.name + ".job.rows"))
        self.previous_job = read_job(path) if not overwrite and path.exists() and path.stat().st_size else None
        self.resumes_version_1 = self.previous_job is not None and self.previous_job["format_version"] == 1
        self.num_previous_errors, self.tracks_rows = 0, ordered  # `tracks_rows`: index each new line by its row

    def begin(self, settings: Mapping[str, Any], rows: Iterator[InputRow], retry_failed: bool) -> None:
        """Opens the output, after checking that a previous job can be resumed. `rows` are read only for that check."""
        job = self._digests.describe_job(settings)
        if self.previous_job:
            check_same_job(self.path, self.previous_job, job)
            self._read_records()
            self._read_row_digests()
            self._check_finished_rows(rows)
            if retry_failed and self.index.count_errors():
                self._records.rewrite_with(self.index.sample_spans())
                self._read_records()
            self.num_previous_errors = self.index.count_errors()
        remove_stale_temp_folders(self.path.parent)
        self._records.open()
        self._row_digests.open()
        if not self.previous_job:  # after truncating, so that no crash leaves old records under a new job file
            write_job(self.path, job)

    def append(self, task: Task, records: list[Record]) -> None:
        """Writes a finished task's row digest and records, and indexes them if they will be sorted or tabulated."""
        lines, offset = list(map(json_line, records)), self._records.size
        if records and not records[0].get("error"):
            self._row_digests.append(json_line([task.id, self._digests.for_row(task.row.fields)]))
        self._records.append(b"".join(lines))
        for record, line in zip(records, lines, strict=True) if self.tracks_rows else ():
            self.index.add_record(offset, len(line), record, task.row.number)
            offset += len(line)

    def previous_texts(self) -> Iterator[str]:
        """Yields the text of each sample that is in the output already."""
        for *_, line in Journal(self.path).read_entries():
            yield from (record["text"] for record in parse_output_line(line) if record.get("text"))

    def records_by_row(self) -> Iterator[tuple[int, Record]]:
        """Yields (row number, record) in input order. It needs `tracks_rows`, and must be called before `finish`."""
        self._records.check_unchanged()
        with self.path.open("rb") as file:
            for offset, length, row in self.index.spans_in_row_order():
                if row is not None:
                    file.seek(offset)
                    yield from ((row, record) for record in parse_output_line(json.loads(file.read(length))))

    def finish(self) -> None:
        """Closes the output, and sorts it if ordered. Rows were written as they finished, so that a kill loses none."""
        self._records.check_unchanged()
        self.close()
        if self._ordered:
            self._records.rewrite_with((offset, length) for offset, length, _ in self.index.spans_in_row_order())

    def close(self) -> None:
        self._row_digests.close()
        self._records.close()

    def _read_records(self) -> None:
        """Rebuilds the index from the records that are already in the output file."""
        self.index.clear_records()
        for number, offset, length, record in self._records.read_entries():
            try:
                self.index.add_record(offset, length, record, None)
            except (AttributeError, LookupError, TypeError, ValueError):
                raise TiltError(f"line {number} of {self.path} is not a batch's record; {RESTART_HINT}") from None

    def _read_row_digests(self) -> None:
        """Loads the previous run's digest of each finished input row into the index, to detect edited rows."""
        with contextlib.suppress(TypeError, ValueError):  # after a damaged line, only prompts are compared
            for *_, (record_id, digest) in self._row_digests.read_entries():
                self.index.set_row_digest(record_id, str(digest))

    def _check_finished_rows(self, rows: Iterator[InputRow]) -> None:
        """Raises if a row that has results was changed or removed. Reads `rows` only up to the last such row."""
        while missing := self.index.peek_finished_id():
            if (row := next(rows, None)) is None:
                raise TiltError(f"{self.path} has results for the id {missing}, which the input lacks; {RESTART_HINT}")
            if not row.fields or not (finished := self.index.pop_finished(row.id)):
                continue
            prompt_digest, row_digest = finished
            prompt = row.fields.get("prompt")
            same_prompt = not isinstance(prompt, str) or prompt_digest in (None, short_digest(prompt))
            if not same_prompt or row_digest not in (None, self._digests.for_row(row.fields)):
                raise TiltError(
                    f"{row.location} (id {json.dumps(row.id)}), or a file that it names, has changed since "
                    f"its results went to {self.path}; undo that, delete those results, {RESTART_HINT}"
                )


@contextlib.contextmanager
def open_output(path: Path, source: Source, ordered: bool, overwrite: bool) -> Iterator[OutputFile | Pipe]:
    """Validates the output path and yields it as a locked `OutputFile` or a `Pipe`. Nothing is written yet."""
    if path.is_file() and os.path.samestat(path.stat(), os.stat(0 if source.path == STDIN else source.path)):
        raise TiltError(f"{path} is the input; choose another output")
    if path.suffix.lower() in (".gz", ".xz", ".csv", ".tsv", ".parquet"):
        suggestion = path.with_suffix(".jsonl").name
        raise TiltError(f"the output is plain JSON Lines; name it {suggestion}, say, or ask for a table with --table")
    try:
        with contextlib.ExitStack() as stack:
            index = stack.enter_context(contextlib.closing(Index()))
            if path == STDIN or (path.exists() and not path.is_file()):
                yield Pipe(sys.stdout.buffer if path == STDIN else stack.enter_context(path.open("wb")), index, ordered)
            else:
                target = path.resolve() if path.is_symlink() else path
                check_output(target, "a batch's output", lambda old: not overwrite or _is_batch_output(old))
                stack.enter_context(_lock_output(target))
                yield stack.enter_context(contextlib.closing(OutputFile(target, index, ordered, overwrite)))
    except sqlite3.OperationalError as error:
        raise TiltError(f"the job's temporary index failed ({error}); make room in TMPDIR, and run it again") from None


def _is_batch_output(path: Path) -> bool:
    with path.open("rb") as file, contextlib.suppress(ValueError, TypeError):
        return job_file_path(path).exists() or bool({"token_ids", "error"} & {*json.loads(file.readline(MAX_LINE))})
    return False


@contextlib.contextmanager
def _lock_output(path: Path) -> Iterator[None]:
    """Holds an OS lock on the output, released however the process ends. Only a killed job leaves the lock file."""
    file = path.with_name(f".{path.name}.lock")
    try:
        lock = filelock.FileLock(file).acquire(timeout=0)
    except filelock.Timeout:
        raise TiltError(f"another job is writing to {path}") from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows deletes it as it is released
                file.unlink()
