"""A batch job's input row, and the task made from it by adding an id and the job's defaults."""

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
VERIFY_FIELDS = "verified", "verify_score", "attempts"


@dataclass(frozen=True)
class Route:
    """The endpoint and reply options of a line in an OpenAI batch file."""

    chat: bool = False
    echo: bool = False


@dataclass(frozen=True)
class InputRow:
    line: int  # from 1; in a file that has no lines, the row's position
    fields: dict[str, Any]
    error: RequestError | None = None
    cells: dict[str, Any] = field(default_factory=dict)  # by column, as the file has them
    number: int = 0  # from 0; blank lines are not rows
    input_index: int = 0  # `number` before the rows were repeated for each label
    label: str = ""  # the label to steer toward, in a job that has several
    unit: str = "line"
    separator: str = ","  # of the CSV that it came from
    header_guess: str | None = None  # an assumption about the file's header, to report to the user
    openai_route: Route | None = None

    @property
    def location(self) -> str:
        """Where the row is in the input, for error messages: "line 7" or "row 7"."""
        return f"{self.unit} {self.line}"

    @property
    def id_without_label(self) -> str | int:
        """The row's `id` field if that is valid, or else its index in the input."""
        return self.fields["id"] if type(self.fields.get("id")) in (str, int) else self.input_index

    @property
    def id(self) -> str | int:
        """The id in the output. A row that is repeated for each label to steer toward gets the label as a suffix."""
        return f"{self.id_without_label}:{self.label}" if self.label else self.id_without_label


@dataclass(frozen=True)
class Task:
    row: InputRow
    id: str | int
    fields: dict[str, Any]
    error: RequestError | None  # set if the row is already known to be invalid
    written_samples: frozenset[int] = frozenset()  # the sample indices that a previous run wrote
    redraw: tuple[int, int] | None = None  # if it replaces a near-duplicate: that sample's index, and its draws so far

    def records_to_write(self, results: list[Record]) -> list[Record]:
        """Returns the samples that are not in the output yet, or the error prefixed with the row's location."""
        if error := results and results[0].get("error"):
            return [{"id": self.id, "error": error | {"message": f"{self.row.location}: {error['message']}"}}]
        return [record for record in results if record["index"] not in self.written_samples]


def error_kind(error: Mapping[str, Any]) -> str:
    """Classifies an error record for resuming: the row could not be parsed, its id was bad, or its request failed."""
    if error["field"] is None and error["code"] in ("invalid_json", "invalid_row", "too_long"):
        return UNREADABLE
    return BAD_ID if error["field"] == "id" else FAILED  # only a FAILED row is sure to have its id to itself


def row_seed(seed: int, key: Any) -> int:
    """Derives a row's seed from the job's seed and the row's key, so that its text does not depend on its position."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, key]).encode()).digest()[:6], "big")


def with_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any], key: Any) -> dict[str, Any]:
    """Fills the fields that a row leaves unset from `defaults`. A default seed is mixed with the row's `key`."""
    merged = {**fields, **defaults}
    if defaults.get("seed") is not None:
        merged["seed"] = row_seed(defaults["seed"], key)
    return merged | {name: value for name, value in fields.items() if value is not None}


def check_defaults(fields: Mapping[str, Any]) -> None:
    """Raises if no row could have these fields. Without tools here, `tool_choice` is about each row's own."""
    row = (
        {"messages": [{"role": "user", "content": ""}]} if fields.get("tools") else {"prompt": "", "tool_choice": None}
    )
    Request.from_dict({**fields, **row})


def as_request(fields: Mapping[str, Any], error: RequestError | None = None) -> Request | Completion:
    """Returns the request with these fields, or a failed completion if they are invalid or `error` is set."""
    try:
        return Completion(id=fields.get("id"), error=error) if error else Request.from_dict(fields)
    except RequestError as field_error:
        return Completion(id=fields.get("id"), error=field_error)
