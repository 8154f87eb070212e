"""Converts the cells of a batch's input row into request fields, by column name or through a prompt template."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tiltlm.batch.tasks import InputRow
from tiltlm.presets import lacks_system_turn
from tiltlm_engine.base.errors import RequestError, TiltError, preview
from tiltlm_engine.base.fields import refuse
from tiltlm_engine.base.tables import cell_text, find_columns, get_field
from tiltlm_engine.requests.request import Request

FIELDS = {field.name for field in dataclasses.fields(Request)} - {"metadata"}
TOOL_FIELDS = {"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "steer_reasoning"}
DRY_FIELDS = {name for name in FIELDS if name.startswith("dry_")}  # they came in the same release
INTEGER_FIELDS = ("max_tokens", "min_tokens", "n", "seed", "top_k")
LIST_FIELDS = ("controls", "messages", "stop_token_ids", "tools", "dry_sequence_breakers")
JSON_FIELDS = (*LIST_FIELDS, "chat_template_kwargs", "response_format")
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*?)(?::-([^{}]*))?\}")  # {column}, or {column:-text for an empty cell}


class Columns:
    """Maps a table's columns to the request fields that they name. All other columns become `metadata`."""

    def __init__(self, header: list[str], prompt_column: str | None, location: str, field_names: set[str]) -> None:
        """Maps each column to the request field that it names, or None. Raises if two columns mean the same."""
        prompt = _normalise_name(prompt_column or "prompt")
        field_by_column = {name: name for name in field_names if name != "prompt"} | {prompt: "prompt"}
        self._fields = {name: field_by_column.get(_normalise_name(name)) for name in header}
        keys = [self._fields[name] or (name,) for name in header]
        if duplicate := next((name for key, name in zip(keys, header, strict=True) if keys.count(key) > 1), None):
            raise TiltError(f"{location} has more than one column named {duplicate!r}")

    def to_fields(self, cells: Mapping[str, Any]) -> tuple[dict[str, Any], RequestError | None]:
        """Returns a row's request fields, and the error of its first unparsable cell. Empty cells set no field."""
        fields: dict[str, Any] = {}
        first_error = None
        for name, cell in cells.items():
            value = cell if isinstance(cell, str) else _to_json_value(cell)
            if not (field := self._fields.get(name)):
                fields.setdefault("metadata", {})[name] = value
            elif value is not None and (not isinstance(value, str) or value.strip()):
                try:
                    fields[field] = _parse_cell(field, value) if isinstance(value, str) else value
                except RequestError as error:
                    first_error = first_error or error
        return fields, first_error


def row_from_object(row: InputRow, prompt_column: str | None, field_names: set[str]) -> InputRow:
    """Treats a JSON object as a table's row: keys that are not request fields move into its `metadata`."""
    prompt_indices = find_columns(row.cells, [prompt_column] if prompt_column else [])
    cells = {name: value for index, (name, value) in enumerate(row.cells.items()) if index not in prompt_indices}
    field_names = field_names - {"prompt"} if prompt_column else field_names
    fields = {name: value for name, value in cells.items() if name in field_names}
    extras = {name: value for name, value in cells.items() if name not in field_names}
    has_metadata = extras.keys() == {"metadata"} or isinstance(extras.get("metadata"), dict)
    metadata = extras.pop("metadata") if has_metadata else {}
    if extras or "metadata" in row.cells:
        fields["metadata"] = extras | metadata if extras else metadata
    row = replace(row, fields=fields)
    return take_prompt_from(row, prompt_column) if prompt_column else row


def take_prompt_from(row: InputRow, column: str) -> InputRow:
    """Returns the row with that column, which may be a dotted path, as its prompt; or with an error if it has none."""
    try:
        return replace(row, fields=row.fields | {"prompt": get_field(row.cells, column)})
    except KeyError:
        if isinstance(row.cells.get("prompt"), str | list) or "messages" in row.cells:  # already a full request
            return replace(row, fields=row.cells)
        return replace(row, error=RequestError("prompt", f"it has no {column!r}, only {preview(list(row.cells))}"))


@dataclass(frozen=True)
class PromptBuilder:
    """Fills a prompt template from a row's cells, and wraps a prompt as chat messages."""

    template: str | None = None
    chat: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if self.template is not None and not (self.template_columns and all(self.template_columns)):
            raise TiltError('--template must name columns, as in "Describe {name}"; write {{ and }} for plain braces')

    @cached_property
    def template_columns(self) -> list[str]:
        names = (match[1] for match in PLACEHOLDER.finditer(self.template or ""))
        return list(dict.fromkeys(name.strip() for name in names if name is not None))

    @property
    def is_chat(self) -> bool:
        """Whether prompts are sent as chat messages, which a system message implies."""
        return self.chat or self.system is not None

    def apply(self, row: InputRow) -> InputRow:
        """Returns the row with the template filled in as its prompt, and as chat messages if the job is a chat."""
        if row.error or not (self.template or self.is_chat):
            return row
        fields = dict(row.fields)
        if self.template:
            try:
                fields["prompt"] = PLACEHOLDER.sub(lambda match: _fill_placeholder(match, row.cells), self.template)
            except RequestError as error:
                return replace(row, error=error)
        wraps_prompt = self.is_chat and not row.openai_route  # a line of an OpenAI batch file chooses its own endpoint
        if wraps_prompt and fields.get("messages") is None and fields.get("prompt") is not None:
            fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
        if self.system is not None and lacks_system_turn(messages := fields.get("messages")):
            fields["messages"] = [{"role": "system", "content": self.system}, *(messages or ())]
        return replace(row, fields=fields)

    def reject_empty_cells(self, row: InputRow) -> InputRow:
        """Gives the row an error if a template placeholder that has no fallback text would be left empty."""
        for match in PLACEHOLDER.finditer(self.template) if self.template and not row.error else ():
            if match[1] and match[2] is None and not _fill_placeholder(match, row.cells).strip():
                message = f"the template's column {match[1].strip()!r} is empty; {{{match[1]}:-}} would allow that"
                return replace(row, error=RequestError("prompt", message))  # resuming compares `fields`, so they stay
        return row


def _fill_placeholder(match: re.Match[str], cells: dict[str, Any]) -> str:
    """Returns the text for a template's placeholder: its cell, or its fallback if that is empty or missing."""
    column, fallback = match.groups()
    if column is None:  # an escaped brace
        return match[0][0]
    try:
        text = cell_text(get_field(cells, column.strip()))
    except KeyError:
        if fallback is not None:
            return fallback
        raise RequestError("prompt", f"the template names {column!r}, and the row has no one such column") from None
    return text if text.strip() or fallback is None else fallback


def is_json_cell(field: str, cell: str) -> bool:
    return field in JSON_FIELDS or (field == "tool_choice" and cell.lstrip().startswith("{"))


def to_plain_python(value: Any) -> Any:
    """Converts to plain Python types, and drops the None and NaN that tables use for a mapping's missing values."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        plain = {name: to_plain_python(item) for name, item in value.items()}
        return {name: item for name, item in plain.items() if item is not None and item == item}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return [to_plain_python(item) for item in value] if isinstance(value, list) else value


def _to_json_value(cell: Any) -> Any:
    """Returns the cell in JSON's types. A date or a decimal becomes a string."""
    return json.loads(json.dumps(to_plain_python(cell), default=str), parse_constant=lambda _: None)


def _normalise_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _parse_cell(field: str, cell: str) -> Any:
    """Parses a cell's text into the type of the request field that its column names."""
    text = cell.strip()
    if field == "id":
        return text
    if field == "prompt" or (field == "stop" and not re.match(r'\[\s*["\]]', text)):
        return cell
    if field == "stop" or is_json_cell(field, text):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise RequestError(field, f"{field} is not JSON ({getattr(error, 'msg', error)})") from None
        return [value] if field in LIST_FIELDS and isinstance(value, dict | int) else value
    if text.casefold() in ("true", "false"):
        return text.casefold() == "true"
    if field in INTEGER_FIELDS and re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3}|\.000)", text):
        refuse(field, "a whole number with no separator", text)
    try:
        return int(text) if re.fullmatch(r"[+-]?\d{1,20}", text) else float(text.replace(",", "."))
    except ValueError:
        return text  # `Request` rejects it with a message that names the expected type
