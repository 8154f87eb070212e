"""A row of a batch's input; and that row as a task, with its id and the job's defaults."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.outputs import Completion
from tiltlm_engine.requests.request import Request

Record = dict[str, Any]
SAMPLE, FAILED, BAD_ID, UNREADABLE = "sample", "failed", "bad id", "unreadable"


@dataclass(frozen=True)
class Route:
    """What a row of one of OpenAI's batch files asks of its answer."""

    chat: bool = False
    echo: bool = False


@dataclass(frozen=True)
class InputRow:
    line: int  # in a file that has no lines, the row's place from 1
    fields: dict[str, Any]
    fault: RequestError | None = None
    cells: dict[str, Any] = field(default_factory=dict)  # by column, as the file has them
    number: int = 0  # from 0; blank lines are not rows
    given_number: int = 0  # the same, before each row was repeated for each label
    label: str = ""  # that it is run toward, in a job of several
    unit: str = "line"
    separator: str = ","  # of its table
    guess: str | None = None  # what was taken for granted about its file
    route: Route | None = None

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"


@dataclass(frozen=True)
class Task:
    row: InputRow
    id: str | int
    fields: dict[str, Any]
    fault: RequestError | None  # where it is plain already that the row cannot run
    written: frozenset[int] = frozenset()  # samples that the output has from an earlier run

    def records(self, made: list[Record]) -> list[Record]:
        """Those to append."""
        if error := made and made[0].get("error"):
            return [{"id": self.id, "error": error | {"message": f"{self.row.place}: {error['message']}"}}]
        return [record for record in made if record["index"] not in self.written]


def given_id(row: InputRow) -> str | int:
    given = row.fields.get("id")
    return given if type(given) in (str, int) else row.given_number  # type: ignore[return-value]


def row_id(row: InputRow) -> str | int:
    return f"{given_id(row)}:{row.label}" if row.label else given_id(row)


def error_kind(error: Mapping[str, Any]) -> str:
    """Only a `FAILED` row owns its id. The other errors may stand beside another row's samples."""
    if error["field"] is None and error["code"] in ("invalid_json", "invalid_row", "too_long"):
        return UNREADABLE
    return BAD_ID if error["field"] == "id" else FAILED


def row_seed(seed: int, key: Any) -> int:
    """It follows from the job's seed and the row's key, so that a row's text does not depend on its place."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, key]).encode()).digest()[:6], "big")


def with_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any], key: Any) -> dict[str, Any]:
    merged = {**fields, **defaults}
    if defaults.get("seed") is not None:
        merged["seed"] = row_seed(defaults["seed"], key)
    return merged | {name: value for name, value in fields.items() if value is not None}


def as_request(fields: Mapping[str, Any], fault: RequestError | None = None) -> Request | Completion:
    """Or its failure."""
    try:
        return Completion(id=fields.get("id"), error=fault) if fault else Request.from_dict(fields)
    except RequestError as error:
        return Completion(id=fields.get("id"), error=error)
