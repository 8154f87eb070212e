"""The errors that a user's input causes."""

from collections.abc import Sequence

LONGEST_MESSAGE, LONGEST_FIELD, FEW = 1000, 100, 8


class TiltError(ValueError):
    """Something that the user can mend. The message names the cause."""


class RequestError(TiltError):
    """Why one request was refused or failed."""

    def __init__(self, field: str | None, message: str, code: str = "invalid_request") -> None:
        """It may quote its input, and is cut so that a large one makes no large reply."""
        field, message = field and shortened(str(field), LONGEST_FIELD), shortened(str(message), LONGEST_MESSAGE)
        super().__init__(field, message, code)
        self.field, self.message, self.code = field, message, code

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, str | None]:
        return {"code": self.code, "field": self.field, "message": self.message}


def shortened(text: str, most: int = LONGEST_MESSAGE) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def few(items: Sequence[object]) -> str:
    """The first of them, and a count of the rest."""
    rest = f" and {len(items) - FEW:,} more" if len(items) > FEW else ""
    return ", ".join(shortened(repr(item), LONGEST_FIELD) for item in items[:FEW]) + rest
