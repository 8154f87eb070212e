"""Errors in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import Response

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
HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"x-should-retry": "false"},  # OpenAI's clients would otherwise spend the time twice more
    429: {"retry-after": "1"},
}


def status_of(error: RequestError) -> int:
    return STATUSES.get(error.code, 400)


def error_body(error: RequestError) -> dict[str, Any]:
    kind = TYPES.get(status_of(error), "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}}


def error_response(error: RequestError, status: int | None = None) -> Response:
    status = status or status_of(error)
    return json_response(error_body(error), status, HEADERS.get(status))


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote half a surrogate pair."""
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")
