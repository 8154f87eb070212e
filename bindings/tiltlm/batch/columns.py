"""A table's cells as a request's fields."""

import dataclasses
import json
import re
from typing import Any

from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.requests.request import Request

FIELDS = {field.name for field in dataclasses.fields(Request)} - {"metadata"}
WHOLE_FIELDS = ("max_tokens", "min_tokens", "n", "seed", "top_k")
JSON_FIELDS = ("controls", "messages")


class Columns:
    """Those that name a field give it, and the others become `metadata`."""

    def __init__(self, header: list[str], prompt_column: str | None, line: int) -> None:
        self.header = header
        self._names = [name.strip() or f"column {place + 1}" for place, name in enumerate(header)]
        self._unnamed = {name for name, cell in zip(self._names, header, strict=True) if not cell.strip()}
        prompt = _plain(prompt_column or "prompt")
        known = {name: name for name in FIELDS if name != "prompt"} | {prompt: "prompt"}
        self._fields = [known.get(_plain(name)) for name in self._names]
        keys = [field or (name,) for field, name in zip(self._fields, self._names, strict=True)]
        if twice := next((name for key, name in zip(keys, self._names, strict=True) if keys.count(key) > 1), None):
            raise TiltError(f"line {line} has more than one column named {twice!r}")

    def fields(self, cells: list[str]) -> tuple[dict[str, Any], RequestError | None]:
        """With the first cell's fault, if one cannot be read. An empty cell is a field left out."""
        fields: dict[str, Any] = {}
        fault = None
        for name, field, cell in zip(self._names, self._fields, cells, strict=True):
            if not field and (cell or name not in self._unnamed):
                fields.setdefault("metadata", {})[name] = cell
            elif field and cell.strip():
                try:
                    fields[field] = _value(field, cell)
                except RequestError as error:
                    fault = fault or error
        return fields, fault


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
        return [value] if isinstance(value, dict) else value
    if text.casefold() in ("true", "false"):
        return text.casefold() == "true"
    if field in WHOLE_FIELDS and re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3}|\.000)", text):
        checks.refuse(field, "a whole number with no separator", text)
    try:
        return int(text) if re.fullmatch(r"[+-]?\d{1,20}", text) else float(text.replace(",", "."))
    except ValueError:
        return text  # the request refuses it, and says what it wants
