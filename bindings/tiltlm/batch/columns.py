"""A table's cells as a request's fields: by their columns' names, or through a template."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tiltlm.batch.tasks import InputRow
from tiltlm_engine.base.errors import RequestError, TiltError, few
from tiltlm_engine.base.fields import refuse
from tiltlm_engine.base.tables import cell_text, places_named, value_at
from tiltlm_engine.requests.request import Request

FIELDS = {field.name for field in dataclasses.fields(Request)} - {"metadata"}
WHOLE_FIELDS = ("max_tokens", "min_tokens", "n", "seed", "top_k")
LIST_FIELDS = ("controls", "messages", "stop_token_ids")
JSON_FIELDS = (*LIST_FIELDS, "chat_template_kwargs", "response_format")
PLACE = re.compile(r"\{\{|\}\}|\{([^{}]*?)(?::-([^{}]*))?\}")  # {column}, or {column:-text for an empty cell}


class Columns:
    """Those that name a field give it, and the others become `metadata`."""

    def __init__(self, header: list[str], prompt_column: str | None, place: str) -> None:
        prompt = _plain(prompt_column or "prompt")
        known = {name: name for name in FIELDS if name != "prompt"} | {prompt: "prompt"}
        self._fields = {name: known.get(_plain(name)) for name in header}
        keys = [self._fields[name] or (name,) for name in header]
        if twice := next((name for key, name in zip(keys, header, strict=True) if keys.count(key) > 1), None):
            raise TiltError(f"{place} has more than one column named {twice!r}")

    def fields(self, cells: Mapping[str, Any]) -> tuple[dict[str, Any], RequestError | None]:
        """With the first cell's fault, if one cannot be read. An empty cell is a field left out."""
        fields: dict[str, Any] = {}
        fault = None
        for name, cell in cells.items():
            value = cell if isinstance(cell, str) else _as_json(cell)
            if not (field := self._fields.get(name)):
                fields.setdefault("metadata", {})[name] = value
            elif value is not None and (not isinstance(value, str) or value.strip()):
                try:
                    fields[field] = _value(field, value) if isinstance(value, str) else value
                except RequestError as error:
                    fault = fault or error
        return fields, fault


def object_row(row: InputRow, prompt_column: str | None) -> InputRow:
    """A JSON object as a table's row: the keys that name no field join its `metadata`."""
    taken = [list(row.cells)[place] for place in places_named(row.cells, [prompt_column] if prompt_column else [])]
    known = FIELDS - {"prompt"} if prompt_column else FIELDS
    fields = {name: value for name, value in row.cells.items() if name in known and name not in taken}
    others = {name: value for name, value in row.cells.items() if name not in known and name not in taken}
    own = others.pop("metadata") if others.keys() == {"metadata"} or isinstance(others.get("metadata"), dict) else {}
    fields |= {"metadata": others | own} if others else {"metadata": own} if "metadata" in row.cells else {}
    row = replace(row, fields=fields)
    return with_prompt(row, prompt_column) if prompt_column else row


def with_prompt(row: InputRow, column: str) -> InputRow:
    try:
        return replace(row, fields=row.fields | {"prompt": value_at(row.cells, column)})
    except KeyError:
        if isinstance(row.cells.get("prompt"), str | list) or "messages" in row.cells:  # a whole request
            return replace(row, fields=row.cells)
        return replace(row, fault=RequestError("prompt", f"it has no {column!r}, only {few(list(row.cells))}"))


@dataclass(frozen=True)
class Prompting:
    """Makes a row's prompt from its columns, and a chat from its prompt."""

    template: str | None = None
    chat: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if self.template is not None and not (self.columns and all(self.columns)):
            raise TiltError('--template must name columns, as in "Describe {name}"; write {{ and }} for plain braces')

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(x[1].strip() for x in PLACE.finditer(self.template or "") if x[1] is not None))

    @property
    def is_chat(self) -> bool:
        return self.chat or self.system is not None

    def applied(self, row: InputRow) -> InputRow:
        if row.fault or not (self.template or self.is_chat):
            return row
        fields = dict(row.fields)
        if self.template:
            try:
                fields["prompt"] = PLACE.sub(lambda found: _filling(found, row.cells), self.template)
            except RequestError as error:
                return replace(row, fault=error)
        if self.is_chat and not row.route and fields.get("messages") is None and fields.get("prompt") is not None:
            fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
        if self.system is not None and _lacks_system(turns := fields.get("messages")):
            fields["messages"] = [{"role": "system", "content": self.system}, *(turns or ())]
        return replace(row, fields=fields)

    def checked(self, row: InputRow) -> InputRow:
        """With a fault if the template met an empty cell. The row keeps its fields, by which a stored job knows it."""
        for found in PLACE.finditer(self.template) if self.template and not row.fault else ():
            if found[1] and found[2] is None and not _filling(found, row.cells).strip():
                message = f"the template's column {found[1].strip()!r} is empty; {{{found[1]}:-}} would allow that"
                return replace(row, fault=RequestError("prompt", message))
        return row


def _filling(found: re.Match[str], cells: dict[str, Any]) -> str:
    if found[1] is None:
        return found[0][0]
    try:
        text = cell_text(value_at(cells, found[1].strip()))
    except KeyError:
        if found[2] is None:
            raise RequestError(
                "prompt", f"the template names {found[1]!r}, and the row has no one such column"
            ) from None
        text = ""
    return text if text.strip() or found[2] is None else found[2]


def _lacks_system(turns: Any) -> bool:
    return isinstance(turns, list) and bool(turns) and isinstance(turns[0], dict) and turns[0].get("role") != "system"


def without_gaps(value: Any) -> Any:
    """Python's own types. A table fills the gaps in its columns and structs with None or NaN; those are left out."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        plain = {name: without_gaps(item) for name, item in value.items()}
        return {name: item for name, item in plain.items() if item is not None and item == item}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return [without_gaps(item) for item in value] if isinstance(value, list) else value


def _as_json(cell: Any) -> Any:
    """A date or a decimal becomes its text."""
    return json.loads(json.dumps(without_gaps(cell), default=str), parse_constant=lambda _: None)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _value(field: str, cell: str) -> Any:
    text = cell.strip()
    if field == "id":
        return text
    if field == "prompt" or (field == "stop" and not re.match(r'\[\s*["\]]', text)):
        return cell
    if field in (*JSON_FIELDS, "stop"):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RequestError(field, f"{field} is not JSON ({getattr(error, 'msg', error)})") from None
        return [value] if field in LIST_FIELDS and isinstance(value, dict | int) else value
    if text.casefold() in ("true", "false"):
        return text.casefold() == "true"
    if field in WHOLE_FIELDS and re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3}|\.000)", text):
        refuse(field, "a whole number with no separator", text)
    try:
        return int(text) if re.fullmatch(r"[+-]?\d{1,20}", text) else float(text.replace(",", "."))
    except ValueError:
        return text  # the request refuses it, and says what it wants
