"""A row as work to do: its id, and its fields with the job's defaults."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tiltlm.batch.rows import InputRow
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.results import Completion

Record = dict[str, Any]
SAMPLE, FAILED, BAD_ID, UNREADABLE = "sample", "failed", "bad id", "unreadable"


@dataclass(frozen=True)
class Task:
    row: InputRow
    id: str | int
    fields: dict[str, Any]
    fault: RequestError | None  # where it is plain already that the row cannot run
    written: frozenset[int] = frozenset()  # samples that the output has from an earlier run

    def records(self, made: list[Record]) -> list[Record]:
        """Those to append."""
        if error := made[0].get("error"):
            return [{"id": self.id, "error": error | {"message": f"{self.row.place}: {error['message']}"}}]
        return [record for record in made if record["index"] not in self.written]


def given_id(row: InputRow) -> str | int:
    given = row.fields.get("id")
    return given if type(given) in (str, int) else row.given_number  # type: ignore[return-value]


def row_id(row: InputRow) -> str | int:
    return f"{given_id(row)}:{row.label}" if row.label else given_id(row)


def error_kind(field: str | None, code: str) -> str:
    """Only a `FAILED` row owns its id. The other errors may stand beside another row's samples."""
    unreadable = field is None and code in ("invalid_json", "invalid_row", "too_long")
    return UNREADABLE if unreadable else BAD_ID if field == "id" else FAILED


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
