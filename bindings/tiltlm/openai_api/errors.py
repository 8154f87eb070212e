"""OpenAI's error responses."""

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


def status_of(error: RequestError) -> int:
    return STATUS_BY_CODE.get(error.code, 400)


def error_body(error: RequestError) -> dict[str, Any]:
    error_type = ERROR_TYPES.get(status_of(error), "invalid_request_error")
    return {"error": {"message": error.message, "type": error_type, "param": error.field, "code": error.code}}
