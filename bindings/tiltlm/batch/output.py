"""Where a job's records go: a file that can be resumed, or a pipe."""

import contextlib
import json
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock

from tiltlm.batch.identity import START_ANEW, Digests, check_same_job, job_file, read_job, short_digest, write_job
from tiltlm.batch.index import Index
from tiltlm.batch.journal import Journal, encoded
from tiltlm.batch.openai_files import own_records
from tiltlm.batch.reading import Source
from tiltlm.batch.tasks import InputRow, Record, Task, row_id
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import MAX_LINE, STDIN, check_output, remove_stale_drafts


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


class OutputFile:
    """Its records alone say what is done. The ledger beside it only tells whether a finished row has changed."""

    def __init__(self, path: Path, index: Index, ordered: bool, overwrite: bool) -> None:
        self.path, self.index, self.overwrite, self._ordered, self._digests = path, index, overwrite, ordered, Digests()
        self._records, self._ledger = Journal(path), Journal(path.with_name(path.name + ".job.rows"))
        self.earlier = read_job(path) if not overwrite and path.exists() and path.stat().st_size else None
        self.earlier_errors, self.tracks_rows = 0, ordered

    def begin(self, settings: Mapping[str, Any], rows: Iterable[InputRow], retry_failed: bool) -> None:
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

    def _check_rows(self, rows: Iterable[InputRow]) -> None:
        for row in rows if self.index.any_finished() else ():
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
            if not self.index.any_finished():
                return
        if missing := self.index.any_finished():
            raise TiltError(f"{self.path} has results for the id {missing}, which the input lacks; {START_ANEW}")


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
