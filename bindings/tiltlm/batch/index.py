"""A temporary SQLite index of a batch job's row ids and output records, on disk so that memory stays flat."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from tiltlm.batch.digests import short_digest
from tiltlm.batch.openai_files import parse_output_line
from tiltlm.batch.tasks import SAMPLE, Record, error_kind

SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE records (offset INTEGER PRIMARY KEY, length, id TEXT, kind, sample, seed TEXT, row);
CREATE INDEX by_id ON records (id);
CREATE TABLE finished (id TEXT PRIMARY KEY, prompt TEXT, digest TEXT) WITHOUT ROWID;
BEGIN;
"""


class Index:
    """Ids are stored as JSON, which keeps 7 apart from "7"."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", isolation_level=None)
        self._db.executescript(SCHEMA)

    def close(self) -> None:
        self._db.close()

    def mark_seen(self, row_id: str | int) -> bool:
        """Records the id, and returns whether it is new."""
        return self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [json.dumps(row_id)]).rowcount == 1

    def add_record(self, offset: int, length: int, line: Record, row: int | None) -> None:
        """Indexes an output line by its byte span. `row` is its input row's number, or None if a past run wrote it."""
        record = parse_output_line(line)[0]  # the line itself, or its first choice if it is in OpenAI's batch format
        key, error = json.dumps(record["id"]), record.get("error")
        kind, sample = (error_kind(error), None) if error else (SAMPLE, int(record["index"]))
        values = offset, length, key, kind, sample, json.dumps(record.get("seed")), row
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        if row is None and not error:
            prompt = short_digest(record["prompt"]) if record is line else None  # OpenAI's format has no prompt
            self._db.execute("INSERT OR IGNORE INTO finished VALUES (?, ?, NULL)", [key, prompt])

    def set_row_digest(self, row_id: Any, digest: str) -> None:
        """Stores the digest that a finished row's input had in a previous run, to detect an edit on resuming."""
        self._db.execute("UPDATE finished SET digest = ? WHERE id = ?", [digest, json.dumps(row_id)])

    def pop_finished(self, row_id: str | int) -> tuple[str | None, str | None] | None:
        """Removes a row that a previous run finished, and returns its (prompt digest, row digest), where known."""
        key = [json.dumps(row_id)]
        if found := self._db.execute("SELECT prompt, digest FROM finished WHERE id = ?", key).fetchone():
            self._db.execute("DELETE FROM finished WHERE id = ?", key)
        return found

    def peek_finished_id(self) -> str | None:
        """Returns the JSON id of any row that a previous run finished and that is not yet matched to the input."""
        return next((key for (key,) in self._db.execute("SELECT id FROM finished LIMIT 1")), None)

    def claim_records(self, row_id: str | int, kind: str, row: int) -> dict[int, int]:
        """Links a past run's samples with this id, or one error, to input row `row`. Returns {sample index: seed}."""
        query = "SELECT offset, sample, seed FROM records WHERE id = ? AND kind = ? AND row IS NULL LIMIT ?"
        found = self._db.execute(query, [json.dumps(row_id), kind, -1 if kind == SAMPLE else 1]).fetchall()
        self._db.executemany("UPDATE records SET row = ? WHERE offset = ?", [(row, offset) for offset, *_ in found])
        return {sample: json.loads(seed) for _, sample, seed in found}

    def count_errors(self) -> int:
        return self._db.execute("SELECT count(*) FROM records WHERE kind != ?", [SAMPLE]).fetchone()[0]

    def sample_spans(self) -> Iterator[tuple[int, int]]:
        """Returns the (offset, length) of each output line that is not an error."""
        return self._db.execute("SELECT offset, length FROM records WHERE kind = ? ORDER BY offset", [SAMPLE])

    def spans_in_row_order(self) -> Iterator[tuple[int, int, int | None]]:
        """Returns each output line's (offset, length, row) in input order. Lines with no input row come last."""
        order = "row IS NULL, row, CASE WHEN row IS NULL THEN 0 ELSE sample END, offset"
        return self._db.execute(f"SELECT offset, length, row FROM records ORDER BY {order}")

    def clear_records(self) -> None:
        self._db.execute("DELETE FROM records")
