"""ASGI middleware that gives each request an id and logs one line for it, with no prompt, output or API key."""

import json
import logging
import re
import secrets
import time
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

VALID_REQUEST_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
MONITORING_PATHS = ("/health", "/metrics")  # so frequent that they are logged only at the debug level
_logger = logging.getLogger("tiltlm.requests")


def log_fields(scope: Scope) -> dict[str, Any]:
    """Returns the fields of the request's log line. Any part of the server may add to them."""
    return scope.setdefault("tiltlm.facts", {})


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        sent_id, fields, started = Headers(scope=scope).get("x-request-id", ""), log_fields(scope), time.monotonic()
        request_id = sent_id if VALID_REQUEST_ID.fullmatch(sent_id) else f"req-{secrets.token_hex(12)}"
        fields |= {"request_id": request_id, "method": scope["method"], "path": scope["path"][:100], "status": None}

        async def send_with_request_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", request_id.encode())]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
            fields.setdefault("outcome", "ok")
        finally:
            fields |= {"outcome": fields.get("outcome", "crashed"), "total_ms": milliseconds_since(started)}
            is_poll = fields["outcome"] == "ok" and scope["path"].endswith(MONITORING_PATHS)
            level = logging.WARNING if (fields["status"] or 0) >= 500 else logging.DEBUG if is_poll else logging.INFO
            if _logger.isEnabledFor(level):
                _logger.log(level, "%s", " ".join(map(_format_field, fields, fields.values())), extra={"facts": fields})


def milliseconds_since(start: float, end: float | None = None) -> float:
    return round(((end or time.monotonic()) - start) * 1e3, 1)


def _format_field(name: str, value: Any) -> str:
    """Returns `name=value`, with the value as a JSON string unless it is printable ASCII with no space or quote."""
    text = ",".join(value) if isinstance(value, list) else str(value)
    return f"{name}={text if re.fullmatch('[!#-~]+', text) else json.dumps(text)}"
