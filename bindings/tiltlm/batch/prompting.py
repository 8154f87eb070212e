"""Makes a row's prompt from its columns, and a chat from its prompt."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tiltlm.batch.tasks import InputRow
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.tables import cell_text, value_at

PLACE = re.compile(r"\{\{|\}\}|\{([^{}]*?)(?::-([^{}]*))?\}")  # {column}, or {column:-text for an empty cell}


@dataclass(frozen=True)
class Prompting:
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
