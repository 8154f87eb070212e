"""Errors and other JSON as responses."""

import json
from typing import Any

from starlette.responses import Response

from tiltlm.openai_api.errors import error_body, status_of
from tiltlm_engine.base.errors import RequestError

HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"x-should-retry": "false"},  # OpenAI's clients would otherwise spend the time twice more
    429: {"retry-after": "1"},
}


def error_response(error: RequestError, status: int | None = None) -> Response:
    status = status or status_of(error)
    return json_response(error_body(error), status, HEADERS.get(status))


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote half a surrogate pair."""
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")
