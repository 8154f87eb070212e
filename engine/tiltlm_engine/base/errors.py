"""The errors that a user's input causes, and formatting for their messages."""

from collections.abc import Sequence

MAX_MESSAGE_LEN, MAX_FIELD_LEN, MAX_ITEMS = 1000, 100, 8


class TiltError(ValueError):
    """An error that the user can fix. The message names the cause."""


class RequestError(TiltError):
    """Why one request was refused or failed."""

    def __init__(self, field: str | None, message: str, code: str = "invalid_request") -> None:
        """Truncates the field and the message, since they may quote a large input."""
        field, message = field and truncate(str(field), MAX_FIELD_LEN), truncate(str(message), MAX_MESSAGE_LEN)
        super().__init__(field, message, code)
        self.field, self.message, self.code = field, message, code

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, str | None]:
        return {"code": self.code, "field": self.field, "message": self.message}


def truncate(text: str, limit: int = MAX_MESSAGE_LEN) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def preview(items: Sequence[object]) -> str:
    """Formats the first few items for a message, with a count of the rest."""
    rest = f" and {len(items) - MAX_ITEMS:,} more" if len(items) > MAX_ITEMS else ""
    return ", ".join(truncate(repr(item), MAX_FIELD_LEN) for item in items[:MAX_ITEMS]) + rest
