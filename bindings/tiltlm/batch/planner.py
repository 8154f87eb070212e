"""Works out which rows of a batch job remain to be run, and tracks the job's progress."""

import datetime
import functools
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tiltlm.batch.index import Index
from tiltlm.batch.tasks import BAD_ID, FAILED, SAMPLE, UNREADABLE, InputRow, Record, Task, error_kind, with_defaults
from tiltlm.openai_api.parser import with_openai_defaults
from tiltlm.presets import Preset
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import defaults_key
from tiltlm_engine.requests.request import all_defaults

Defaults = Mapping[str, Mapping[str, Any]]  # default request fields, by label


@dataclass
class JobStats:
    row_limit: int | None = None
    num_lines: int | None = None  # in the input, once they have been counted
    num_rows_read: int = 0
    last_line_read: int = 0
    num_skipped: int = 0  # rows that a previous run finished
    num_finished: int = 0  # rows in this run, including the failed ones
    num_failed: int = 0
    num_truncated: int = 0  # samples that ended at max_tokens
    num_unverified: int = 0  # samples of which no attempt passed
    num_duplicates: int = 0  # samples that stayed near-duplicates
    num_tokens: int = 0
    start_time: float = field(default_factory=time.monotonic)

    def add_row(self, records: list[Record]) -> None:
        self.num_finished += 1
        self.num_failed += any("error" in record for record in records)
        self.num_truncated += sum(record.get("finish_reason") == "length" for record in records)
        self.num_unverified += sum(record.get("verified") is False for record in records)
        self.num_duplicates += sum("duplicate" in record for record in records)
        self.num_tokens += sum(len(record.get("token_ids", ())) for record in records)

    def estimate_total_rows(self) -> int | None:
        """Extrapolates the input's row count from the rows per line read so far, up to the job's row limit."""
        lines, line, rows = self.num_lines, self.last_line_read, self.num_rows_read
        estimate = lines and line and rows + max(lines - line, 0) * rows // line
        return min(filter(None, (estimate, self.row_limit)), default=None)

    def summary(self) -> str:
        skipped = f" ({self.num_skipped:,} more were done before)" if self.num_skipped else ""
        truncated = f" (max_tokens cut off {self.num_truncated:,} of the texts)" if self.num_truncated else ""
        tokens = f"{self.num_tokens:,} tokens{truncated}, {self.num_tokens / self._elapsed_seconds():,.0f} tokens/s"
        flawed = {"not verified": self.num_unverified, "near-duplicate": self.num_duplicates}
        flaws = "".join(f", {count:,} text{'s' * (count > 1)} {flaw}" for flaw, count in flawed.items() if count)
        return f"{self.num_finished:,} rows{skipped}, {self.num_failed:,} failed{flaws}, {tokens}"

    def progress(self) -> tuple[str, int, int | None]:
        """Returns the summary with the time left, the number of rows done, and the estimated total."""
        text, done, total = self.summary(), self.num_skipped + self.num_finished, self.estimate_total_rows()
        if total and self.num_finished:
            seconds_left = (total - done) * self._elapsed_seconds() / self.num_finished
            text += f", {datetime.timedelta(seconds=round(seconds_left))} left"
        return text, done, total

    def _elapsed_seconds(self) -> float:
        return max(time.monotonic() - self.start_time, 1e-9)


def plan_tasks(
    rows: Iterable[InputRow | None],
    defaults: Defaults,
    preset: Preset,
    index: Index,
    resumed: Mapping | None,
    stats: JobStats,
) -> Iterator[Task | None]:
    """Yields a task for each row that the `resumed` job has not finished. None (no row ready yet) passes through."""
    changed = _changed_defaults(resumed["field_defaults"]) if resumed else {}
    for row in rows:
        if row is None:
            yield None
            continue
        stats.num_rows_read, stats.last_line_read = row.number + 1, row.line
        task = _build_task(row, defaults, preset, index)
        if remaining := _remaining_work(task, index) if resumed else task:
            yield replace(remaining, fields=_pin_defaults(remaining.fields, changed)) if changed else remaining
        else:
            stats.num_skipped += 1


def _changed_defaults(recorded: Defaults) -> Defaults:
    """Returns the field defaults in a job file that differ from this release's."""
    current = all_defaults()
    changed = {
        key: {name: value for name, value in values.items() if current.get(key, {}).get(name, value) != value}
        for key, values in recorded.items()
    }
    return {key: values for key, values in changed.items() if values}


def _pin_defaults(fields: dict[str, Any], defaults: Defaults) -> dict[str, Any]:
    """Fills the unset fields of a request and of its controls with the defaults that the job began with."""

    def fill(key: str | None, values: dict[str, Any]) -> dict[str, Any]:
        return values | {name: value for name, value in defaults.get(key or "", {}).items() if values.get(name) is None}

    if isinstance(controls := fields.get("controls"), list):
        controls = [fill(defaults_key(entry), entry) if isinstance(entry, dict) else entry for entry in controls]
        fields = fields | {"controls": controls}
    return fill("request", fields)


def _build_task(row: InputRow, defaults: Defaults, preset: Preset, index: Index) -> Task:
    """Merges the job's defaults and then its preset into a row, and checks that its id is valid and unused."""
    error = row.error
    if type(row.fields.get("id")) not in (str, int, type(None)):
        error = RequestError("id", "id must be text or a whole number")
    elif not (error and error_kind(error.to_dict()) == UNREADABLE) and not index.mark_seen(row.id):
        error = RequestError("id", f"the id {row.id!r} was used by an earlier row")
    label_defaults = defaults.get(row.label) or next(iter(defaults.values()))  # a label is a class to steer toward
    fields = with_defaults(row.fields, label_defaults, key=row.id_without_label) | {"id": row.id}  # `key` seeds the row
    fields = preset.apply(fields) if preset.fields else fields
    try:  # a line of an OpenAI batch file has an `openai_route`, and gets that API's defaults too
        return Task(row, row.id, with_openai_defaults(fields) if row.openai_route and not error else fields, error)
    except RequestError as route_error:
        return Task(row, row.id, fields, route_error)


def _remaining_work(task: Task, index: Index) -> Task | None:
    """Looks the task up in a previous run's output. Returns what is left to run, or None if it finished or failed."""
    claim_old_records = functools.partial(index.claim_records, task.id, row=task.row.number)
    if task.error and (kind := error_kind(task.error.to_dict())) in (BAD_ID, UNREADABLE):
        return None if claim_old_records(kind) else task
    seeds = claim_old_records(SAMPLE)  # of the samples already written, by sample index
    if claim_old_records(FAILED) or (not seeds and task.row.fields.get("id") is None and claim_old_records(UNREADABLE)):
        return None
    if not seeds:
        return task
    # A response in OpenAI's format has all its samples on one line.
    if task.row.openai_route or not isinstance(n := task.fields.get("n"), int | float) or len(seeds) >= n:
        return None
    # The previous run stopped between two samples. Its seed reproduces the missing ones.
    return replace(task, fields=task.fields | {"seed": next(iter(seeds.values()))}, written_samples=frozenset(seeds))
