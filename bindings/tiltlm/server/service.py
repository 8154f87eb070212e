"""What all of a server's requests share: the engine, the operator's limits and the queue."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.datastructures import Headers

from tiltlm.async_engine import AsyncEngine
from tiltlm.server.metrics import Metrics
from tiltlm.server_limits import Limits
from tiltlm_engine.base.errors import RequestError


@dataclass
class Service:
    engine: AsyncEngine
    model: str
    limits: Limits
    metrics: Metrics
    capacity: int  # in samples: the batch's, and the queue's
    api_key: str | None = field(repr=False)
    ignore_tools: bool = False
    _taken: int = 0

    def authorise(self, headers: Headers) -> None:
        if headers.get("sec-fetch-site") == "cross-site":  # any page that a user visits could otherwise post here
            raise RequestError(None, "a page on another site may not use this server", "cross_site")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        key = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self.api_key and not secrets.compare_digest(key, self.api_key.encode()):
            raise RequestError(None, "send the API key as 'Authorization: Bearer KEY'", "invalid_api_key")

    @contextlib.contextmanager
    def admitting(self, samples: int) -> Iterator[None]:
        """An idle server takes a request of any size, which could otherwise never run."""
        if self._taken and self._taken + samples > self.capacity:
            raise RequestError(None, "the queue is full; try again shortly", "queue_full")
        self._taken += samples
        try:
            yield
        finally:
            self._taken -= samples
