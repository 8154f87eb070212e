"""Which rows are still to do, and how far the job has come."""

import datetime
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tiltlm.batch import tasks
from tiltlm.batch.index import Index
from tiltlm.batch.tasks import BAD_ID, FAILED, SAMPLE, UNREADABLE, InputRow, Record, Task, error_kind
from tiltlm.openai_api.bodies import with_route_defaults
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import defaults_key
from tiltlm_engine.requests.request import all_defaults

Defaults = Mapping[str, Mapping[str, Any]]  # fields, for each of the job's labels


@dataclass
class Tally:
    limit: int | None = None  # of rows
    lines: int | None = None  # in the input, once they have been counted
    read: int = 0  # rows
    line: int = 0  # of the last row read
    earlier: int = 0  # rows that an earlier run had dealt with
    rows: int = 0  # of this run, as are the next three
    failed: int = 0
    cut_off: int = 0  # samples that ended at max_tokens
    tokens: int = 0
    started: float = field(default_factory=time.monotonic)

    def add(self, records: list[Record]) -> None:
        self.rows += 1
        self.failed += any("error" in record for record in records)
        self.cut_off += sum(record.get("finish_reason") == "length" for record in records)
        self.tokens += sum(len(record.get("token_ids", ())) for record in records)

    @property
    def total(self) -> int | None:
        """Rows, supposing that those to come take as many lines as those so far."""
        expected = self.lines and self.line and self.read + max(self.lines - self.line, 0) * self.read // self.line
        return min(filter(None, (expected, self.limit)), default=None)

    def summary(self) -> str:
        rate = self.tokens / self._seconds
        before = f" ({self.earlier:,} more were done before)" if self.earlier else ""
        cut = f" (max_tokens cut off {self.cut_off:,} of the texts)" if self.cut_off else ""
        return f"{self.rows:,} rows{before}, {self.failed:,} failed, {self.tokens:,} tokens{cut}, {rate:,.0f} tokens/s"

    def state(self) -> tuple[str, int, int | None]:
        """For the progress display: the summary with the time left, the rows done and their total."""
        text, done, total = self.summary(), self.earlier + self.rows, self.total
        if total and self.rows:
            text += f", {datetime.timedelta(seconds=round((total - done) * self._seconds / self.rows))} left"
        return text, done, total

    @property
    def _seconds(self) -> float:
        return max(time.monotonic() - self.started, 1e-9)


def plan(
    rows: Iterable[InputRow | None], defaults: Defaults, index: Index, earlier: Mapping[str, Any] | None, tally: Tally
) -> Iterator[Task | None]:
    """`earlier` is the job that is being resumed. A None in `rows`, which means none yet, passes through."""
    changed = _changed_defaults(earlier["field_defaults"]) if earlier else {}
    for row in rows:
        if row is None:
            yield None
            continue
        tally.read, tally.line = row.number + 1, row.line
        task = _task(row, defaults, index)
        if left := _left_of(task, index) if earlier else task:
            yield replace(left, fields=_as_begun(left.fields, changed)) if changed else left
        else:
            tally.earlier += 1


def _changed_defaults(recorded: Defaults) -> Defaults:
    """The recorded defaults that are no longer today's."""
    now = all_defaults()
    changed = {
        key: {name: value for name, value in values.items() if now.get(key, {}).get(name, value) != value}
        for key, values in recorded.items()
    }
    return {key: values for key, values in changed.items() if values}


def _as_begun(fields: dict[str, Any], changed: Defaults) -> dict[str, Any]:
    """With those defaults in place of what the request and its controls leave out."""

    def filled(key: str | None, given: dict[str, Any]) -> dict[str, Any]:
        return given | {name: value for name, value in changed.get(key or "", {}).items() if given.get(name) is None}

    if isinstance(controls := fields.get("controls"), list):
        fields = fields | {"controls": [filled(defaults_key(x), x) if isinstance(x, dict) else x for x in controls]}
    return filled("request", fields)


def _task(row: InputRow, defaults: Defaults, index: Index) -> Task:
    own_id, fault = tasks.row_id(row), row.fault
    if type(row.fields.get("id")) not in (str, int, type(None)):
        fault = RequestError("id", "id must be text or a whole number")
    elif not (fault and error_kind(fault.to_dict()) == UNREADABLE) and not index.is_new(own_id):
        fault = RequestError("id", f"the id {own_id!r} was used by an earlier row")
    own_defaults = defaults.get(row.label) or next(iter(defaults.values()))
    fields = tasks.with_defaults(row.fields, own_defaults, tasks.given_id(row)) | {"id": own_id}
    try:
        return Task(row, own_id, with_route_defaults(fields) if row.route and not fault else fields, fault)
    except RequestError as error:
        return Task(row, own_id, fields, error)


def _left_of(task: Task, index: Index) -> Task | None:
    def claim(kind: str) -> dict[int, int]:
        return index.claim(task.id, kind, task.row.number)

    if task.fault and (kind := error_kind(task.fault.to_dict())) in (BAD_ID, UNREADABLE):
        return None if claim(kind) else task
    seeds = claim(SAMPLE)
    if claim(FAILED) or (not seeds and task.row.fields.get("id") is None and claim(UNREADABLE)):
        return None
    if not seeds:
        return task
    # An answer in OpenAI's form has all its samples on one line.
    if task.row.route or not isinstance(wanted := task.fields.get("n"), int | float) or len(seeds) >= wanted:
        return None
    # It was cut off between two samples. Under the same seed, the others come out as they would have.
    return replace(task, fields=task.fields | {"seed": next(iter(seeds.values()))}, written=frozenset(seeds))
