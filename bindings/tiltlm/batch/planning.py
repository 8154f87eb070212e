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
from tiltlm_engine.controls.base import defaults_key
from tiltlm_engine.requests.request import all_defaults

Defaults = Mapping[str, Mapping[str, Any]]  # fields, for each of the job's labels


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
