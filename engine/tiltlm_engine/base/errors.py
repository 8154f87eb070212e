"""The errors that a user's input causes."""


class TiltError(ValueError):
    """Something that the user can mend. The message names the cause."""


class RequestError(TiltError):
    """Why one request was refused or failed."""

    def __init__(self, field: str | None, message: str, code: str = "invalid_request") -> None:
        super().__init__(field, message, code)
        self.field, self.message, self.code = field, message, code

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, str | None]:
        return {"code": self.code, "field": self.field, "message": self.message}
