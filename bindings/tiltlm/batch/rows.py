"""A row of a batch's input."""

from dataclasses import dataclass, field
from typing import Any

from tiltlm_engine.base.errors import RequestError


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
