"""Errors in OpenAI's shape."""

from typing import Any

from tiltlm_engine.base.errors import RequestError

STATUSES = {  # by code; any other is the client's mistake, and gets 400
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
TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def status_of(error: RequestError) -> int:
    return STATUSES.get(error.code, 400)


def error_body(error: RequestError) -> dict[str, Any]:
    kind = TYPES.get(status_of(error), "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}}
