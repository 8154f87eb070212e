"""Which rows are still to do."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tiltlm.batch.index import Index
from tiltlm.batch.progress import Tally
from tiltlm.batch.rows import InputRow
from tiltlm.batch.tasks import BAD_ID, FAILED, SAMPLE, UNREADABLE, Task, error_kind, given_id, row_id, with_defaults
from tiltlm.openai_api.bodies import with_route_defaults
from tiltlm_engine.base.errors import RequestError

Defaults = Mapping[str, Mapping[str, Any]]  # fields, for each of the job's labels


def plan(
    rows: Iterable[InputRow | None], defaults: Defaults, index: Index, resuming: bool, tally: Tally
) -> Iterator[Task | None]:
    """None means that the input has nothing yet, and passes through."""
    for row in rows:
        if row is None:
            yield None
            continue
        tally.read, tally.line = row.number + 1, row.line
        task = _task(row, defaults, index)
        if left := _left_of(task, index) if resuming else task:
            yield left
        else:
            tally.earlier += 1


def _task(row: InputRow, defaults: Defaults, index: Index) -> Task:
    own_id, fault = row_id(row), row.fault
    if type(row.fields.get("id")) not in (str, int, type(None)):
        fault = RequestError("id", "id must be text or a whole number")
    elif not (fault and _kind(fault) == UNREADABLE) and not index.is_new(own_id):
        fault = RequestError("id", f"the id {own_id!r} was used by an earlier row")
    fields = with_defaults(row.fields, defaults.get(row.label) or next(iter(defaults.values())), given_id(row)) | {
        "id": own_id
    }
    try:
        return Task(row, own_id, with_route_defaults(fields) if row.route and not fault else fields, fault)
    except RequestError as error:
        return Task(row, own_id, fields, error)


def _left_of(task: Task, index: Index) -> Task | None:
    def claim(kind: str) -> dict[int, int]:
        return index.claim(task.id, kind, task.row.number)

    if task.fault and (kind := _kind(task.fault)) in (BAD_ID, UNREADABLE):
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


def _kind(fault: RequestError) -> str:
    return error_kind(fault.field, fault.code)
