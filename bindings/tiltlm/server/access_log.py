"""Gives each request an id, and logs one line of it. No prompt, text or key is ever in that line."""

import json
import logging
import re
import secrets
import time
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

WELL_FORMED = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
PROBES = ("/health", "/metrics")  # so frequent that they are logged only at the debug level
_logger = logging.getLogger("tiltlm.requests")


def facts_of(scope: Scope) -> dict[str, Any]:
    """What the request's line will say. Any part of the server may add to it."""
    return scope.setdefault("tiltlm.facts", {})


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, facts, started = Headers(scope=scope).get("x-request-id", ""), facts_of(scope), time.monotonic()
        own_id = given if WELL_FORMED.fullmatch(given) else f"req-{secrets.token_hex(12)}"
        facts |= {"request_id": own_id, "method": scope["method"], "path": scope["path"][:100], "status": None}

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                facts["status"] = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", own_id.encode())]}
            await send(message)

        try:
            await self._app(scope, receive, sending)
            facts.setdefault("outcome", "ok")
        finally:
            facts |= {"outcome": facts.get("outcome", "crashed"), "total_ms": milliseconds_since(started)}
            is_probe = facts["outcome"] == "ok" and scope["path"].endswith(PROBES)
            level = logging.WARNING if (facts["status"] or 0) >= 500 else logging.DEBUG if is_probe else logging.INFO
            if _logger.isEnabledFor(level):
                _logger.log(level, "%s", " ".join(map(_pair, facts.items())), extra={"facts": facts})


def milliseconds_since(start: float, end: float | None = None) -> float:
    return round(((end or time.monotonic()) - start) * 1e3, 1)


def _pair(fact: tuple[str, Any]) -> str:
    name, value = fact
    text = ",".join(value) if isinstance(value, list) else str(value)
    return f"{name}={text if re.fullmatch('[!#-~]+', text) else json.dumps(text)}"
