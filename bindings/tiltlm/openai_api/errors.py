"""Errors in OpenAI's format."""

from typing import Any

from tiltlm_engine.base.errors import RequestError

STATUS_BY_CODE = {  # any other code is a client error, and gets 400
    "invalid_api_key": 401,
    "cross_site": 403,
    "model_not_found": 404,
    "timeout": 408,
    "body_too_large": 413,
    "queue_full": 429,
    "model_failed": 500,
    "out_of_memory": 503,
    "engine_stopped": 503,
}
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
TOOL_FIELDS = "tools", "functions"


def unsupported(field: str, what: str | None = None) -> RequestError:
    return RequestError(field, f"{what or field} is not supported by this server", "unsupported_parameter")


def with_openai_code(error: RequestError) -> RequestError:
    """Gives an overflow of the model's context OpenAI's code, on which clients shorten a chat and try again.

    The limits on the cache and on work keep `too_long`, since `n` or a control can exceed them with any prompt.
    """
    if error.code == "too_long" and "maximum context length" in error.message:
        return RequestError(error.field, error.message, "context_length_exceeded")
    return error


def http_status(error: RequestError) -> int:
    return STATUS_BY_CODE.get(error.code, 400)


def error_body(error: RequestError) -> dict[str, Any]:
    error_type, message = ERROR_TYPES.get(http_status(error), "invalid_request_error"), error.message
    if error.code == "unsupported_parameter" and error.field in TOOL_FIELDS:
        message += f"; with --ignore-tools, tiltlm answers as if no {error.field} were offered"
    return {"error": {"message": message, "type": error_type, "param": error.field, "code": error.code}}
