"""Where a job's records go: a file that can be resumed, or a pipe."""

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

from tiltlm.batch.identity import START_ANEW, Digests, check_same_job, job_file, read_job, short_digest, write_job
from tiltlm.batch.index import Index
from tiltlm.batch.openai_files import own_records
from tiltlm.batch.reading import Source
from tiltlm.batch.tasks import InputRow, Record, Task, row_id
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import MAX_LINE, STDIN, check_output, remove_stale_drafts, replacing

SYNC_SECONDS = 1.0


class Pipe:
    """It cannot be resumed, so in order a record waits in memory for those before it."""

    earlier, earlier_errors = None, 0

    def __init__(self, stream: IO[bytes], index: Index, ordered: bool) -> None:
        self.index, self._stream, self._ordered = index, stream, ordered
        self._held: dict[int, list[Record]] = {}
        self._next = 0

    def append(self, task: Task, records: list[Record]) -> None:
        self._held[task.row.number if self._ordered else self._next] = records
        while self._next in self._held:
            self._stream.write(b"".join(map(encoded, self._held.pop(self._next))))
            self._next += 1
        self._stream.flush()


def encoded(entry: Any) -> bytes:
    return json.dumps(entry).encode() + b"\n"


class Journal:
    """A JSON Lines file that is only appended to, and may have been cut off at any byte."""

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


class OutputFile:
    """Its records alone say what is done. The ledger beside it only tells whether a finished row has changed."""

    def __init__(self, path: Path, index: Index, ordered: bool, overwrite: bool) -> None:
        self.path, self.index, self.overwrite, self._ordered, self._digests = path, index, overwrite, ordered, Digests()
        self._records, self._ledger = Journal(path), Journal(path.with_name(path.name + ".job.rows"))
        self.earlier = read_job(path) if not overwrite and path.exists() and path.stat().st_size else None
        self.earlier_errors, self.tracks_rows = 0, ordered

    def begin(self, settings: Mapping[str, Any], rows: Iterator[InputRow], retry_failed: bool) -> None:
        """Changes nothing unless the job can go on. `rows` are read only to resume."""
        job = self._digests.job(settings)
        if self.earlier:
            check_same_job(self.path, self.earlier, job)
            self._read_records()
            self._read_ledger()
            self._check_rows(rows)
            if retry_failed and self.index.errors():
                self._records.keep(self.index.samples())
                self._read_records()
            self.earlier_errors = self.index.errors()
        remove_stale_drafts(self.path.parent)
        self._records.open()
        self._ledger.open()
        if not self.earlier:  # only now, so that no crash leaves old records under a new job's name
            write_job(self.path, job)

    def append(self, task: Task, records: list[Record]) -> None:
        lines, offset = list(map(encoded, records)), self._records.size
        if records and not records[0].get("error"):
            self._ledger.append(encoded([task.id, self._digests.of_row(task.row.fields)]))
        self._records.append(b"".join(lines))
        for record, line in zip(records, lines, strict=True) if self.tracks_rows else ():
            self.index.add(offset, len(line), record, task.row.number)
            offset += len(line)

    def by_row(self) -> Iterator[tuple[int, Record]]:
        """Each record with its row's number, in order. It needs `tracks_rows`, and must come before `finish`."""
        self._records.check()
        with self.path.open("rb") as file:
            for offset, length, row in self.index.in_order():
                if row is not None:
                    file.seek(offset)
                    yield from ((row, record) for record in own_records(json.loads(file.read(length))))

    def finish(self) -> None:
        """Sorting comes last, since a record that waited for its turn would be lost if the job were killed."""
        self._records.check()
        self.close()
        if self._ordered:
            self._records.keep((offset, length) for offset, length, _ in self.index.in_order())

    def close(self) -> None:
        self._ledger.close()
        self._records.close()

    def _read_records(self) -> None:
        self.index.forget_records()
        for number, offset, length, record in self._records.entries():
            try:
                self.index.add(offset, length, record, None)
            except (AttributeError, LookupError, TypeError, ValueError):
                raise TiltError(f"line {number} of {self.path} is not a batch's record; {START_ANEW}") from None

    def _read_ledger(self) -> None:
        with contextlib.suppress(TypeError, ValueError):  # past any damage, rows are known by their prompts
            for *_, (own_id, digest) in self._ledger.entries():
                self.index.note_digest(own_id, str(digest))

    def _check_rows(self, rows: Iterator[InputRow]) -> None:
        """Reads as far as the last finished row."""
        while missing := self.index.any_finished():
            if (row := next(rows, None)) is None:
                raise TiltError(f"{self.path} has results for the id {missing}, which the input lacks; {START_ANEW}")
            if not row.fields or not (finished := self.index.take_finished(row_id(row))):
                continue
            prompt, digest = finished
            given = row.fields.get("prompt")
            same_prompt = not isinstance(given, str) or prompt in (None, short_digest(given))
            if not same_prompt or digest not in (None, self._digests.of_row(row.fields)):
                raise TiltError(
                    f"{row.place} (id {json.dumps(row_id(row))}), or a file that it names, has changed since "
                    f"its results went to {self.path}; undo that, delete those results, {START_ANEW}"
                )


@contextlib.contextmanager
def opened(path: Path, source: Source, ordered: bool, overwrite: bool) -> Iterator[OutputFile | Pipe]:
    """Takes the lock at once, and writes nothing yet."""
    if path.is_file() and os.path.samestat(path.stat(), os.stat(0 if source.path == STDIN else source.path)):
        raise TiltError(f"{path} is the input; choose another output")
    if path.suffix.lower() in (".gz", ".xz", ".csv", ".tsv", ".parquet"):
        named = path.with_suffix(".jsonl").name
        raise TiltError(f"the output is plain JSON Lines; name it {named}, say, or ask for a table with --table")
    try:
        with contextlib.ExitStack() as stack:
            index = stack.enter_context(contextlib.closing(Index()))
            if path == STDIN or (path.exists() and not path.is_file()):
                yield Pipe(sys.stdout.buffer if path == STDIN else stack.enter_context(path.open("wb")), index, ordered)
            else:
                real = path.resolve() if path.is_symlink() else path
                check_output(real, "a batch's output", lambda old: not overwrite or _holds_records(old))
                stack.enter_context(_lock(real))
                yield stack.enter_context(contextlib.closing(OutputFile(real, index, ordered, overwrite)))
    except sqlite3.OperationalError as error:
        raise TiltError(f"the job's temporary index failed ({error}); make room in TMPDIR, and run it again") from None


def _holds_records(path: Path) -> bool:
    with path.open("rb") as file, contextlib.suppress(ValueError, TypeError):
        return job_file(path).exists() or bool({"token_ids", "error"} & {*json.loads(file.readline(MAX_LINE))})
    return False


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """The system lets go of it however the process ends. Only a killed job leaves its file."""
    file = path.with_name(f".{path.name}.lock")
    try:
        held = filelock.FileLock(file).acquire(timeout=0)
    except filelock.Timeout:
        raise TiltError(f"another job is writing to {path}") from None
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows deletes it as it is released
                file.unlink()
