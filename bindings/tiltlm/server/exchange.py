"""One completion request, from its first byte to its last. However it ends, its cache is freed."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tiltlm.async_engine import AsyncEngine, thread_of
from tiltlm.decode_thread import Feed
from tiltlm.openai_api.bodies import read_call
from tiltlm.openai_api.errors import error_body, status_of
from tiltlm.server.access_log import facts_of, milliseconds_since
from tiltlm.server.answer import Answer, event, fit_reply
from tiltlm.server.metrics import Metrics
from tiltlm.server_limits import Limits
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Control, type_name
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.request import ServingLimits

LARGE_BODY = 1 << 16  # bytes; checking a larger one would hold up the other streams
WRITES_A_SECOND = 400  # over all streams. Each takes a core from the decoding loop for a moment
BUSY_ROWS = 16  # from here on, the tokens of one write share an event
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"x-should-retry": "false"},  # OpenAI's clients would otherwise spend the time twice more
    429: {"retry-after": "1"},
}


def error_response(error: RequestError, status: int | None = None) -> Response:
    status = status or status_of(error)
    return json_response(error_body(error), status, ERROR_HEADERS.get(status))


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote half a surrogate pair."""
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


@dataclass
class Service:
    """What all of a server's requests share."""

    engine: AsyncEngine
    model: str
    limits: Limits
    metrics: Metrics
    capacity: int  # in samples: the batch's, and the queue's
    ignore_tools: bool
    _taken: int = 0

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


class _Stalled(Exception):
    pass


class Exchange(Response):
    """A response that also reads its request, since a disconnect must be seen before there is anything to send."""

    def __init__(self, service: Service, chat: bool) -> None:
        super().__init__()
        self._service, self._limits, self._chat = service, service.limits, chat
        self._arrived = time.monotonic()
        self._streaming = self._has_tenant = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._facts, outcome = send, facts_of(scope), "ok"
        # ASGI cannot close the socket of a client that has stopped reading, and uvicorn would wait for ever.
        # This is None under another server, or behind middleware that wraps `receive`.
        transport = getattr(getattr(receive, "__self__", None), "transport", None)
        try:
            if whole := await self._in_time(Request(scope, receive)):
                await whole(scope, receive, send)
        except RequestError as error:
            outcome = error.code
            if not self._streaming:
                await error_response(error)(scope, receive, send)
            else:
                with contextlib.suppress(_Stalled, ClientDisconnect):
                    await self._write(event(error_body(error)), last=True)
        except ClientDisconnect:
            outcome = "disconnected"
        except _Stalled:
            outcome = "stalled"
            if transport:
                transport.abort()
                await asyncio.sleep(0)  # so that uvicorn sees the client gone, and not a reply left unfinished
        _close_when_stalled(transport, self._limits.stall_timeout)
        self._facts["outcome"] = outcome
        self._service.metrics.requests.labels(outcome).inc()

    async def _in_time(self, request: Request) -> Response | None:
        try:
            async with asyncio.timeout(self._limits.timeout):
                body = await self._body(request)
                answering = asyncio.create_task(self._answer(body))
                listening = asyncio.create_task(_disconnect(request.receive))
                try:
                    await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    listening.cancel()
                    left = answering.cancel()
        except TimeoutError:
            raise RequestError(None, f"the request took over {self._limits.timeout:g} seconds", "timeout") from None
        if left:
            raise ClientDisconnect
        return answering.result()

    async def _body(self, request: Request) -> bytearray:
        most, body = self._limits.max_body, bytearray()
        too_large = RequestError(None, f"the body is larger than the limit of {most:,} bytes", "body_too_large")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        async for part in request.stream():
            body += part
            if len(body) > most:
                raise too_large
        return body

    async def _answer(self, body: bytearray) -> Response | None:
        """The whole reply, unless it was streamed."""
        service = self._service
        read = partial(read_call, body, self._chat, service.model, service.ignore_tools)
        call = await asyncio.to_thread(read) if len(body) > LARGE_BODY else read()
        asked = call.requests[0]
        self._has_tenant = call.has_tenant
        self._facts["controls"] = [
            type_name(own) for own in (*asked.controls, asked.response_format) if isinstance(own, Control)
        ]
        terms = ServingLimits(names_only=True, max_work=self._limits.max_work, streamed=call.stream)
        admit = partial(fit_reply, call, self._limits.max_reply)
        with service.admitting(call.samples):
            async with thread_of(service.engine).running(call.requests, terms, admit) as feed:
                service.metrics.prompt_tokens.inc(given := sum(len(own.input_ids) for own in feed.requests))
                self._facts |= {"prompt_tokens": given, "completion_tokens": 0, "cached_tokens": 0}
                self._facts["prepare_ms"] = milliseconds_since(self._arrived)
                reply = Answer(call, feed.requests, service.model)
                if call.stream:
                    await self._stream(reply, feed)
                    return None
                async for chunks in self._timed(feed):
                    reply.take(chunks)
                    feed.rest(self._limits.timeout)
            if asked.logprobs is None and asked.prompt_logprobs is None:
                return json_response(reply.whole())
            return await asyncio.to_thread(lambda: json_response(reply.whole()))

    async def _stream(self, reply: Answer, feed: Feed) -> None:
        self._streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        async for chunks in self._timed(feed):
            running = self._service.engine.stats().running
            feed.rest(running / WRITES_A_SECOND)
            await self._write(reply.events(chunks, join=running >= BUSY_ROWS))
        await self._write(reply.closing(), last=True)

    async def _write(self, data: bytes, last: bool = False) -> None:
        try:
            async with asyncio.timeout(self._limits.stall_timeout):
                await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        except TimeoutError:
            raise _Stalled from None
        except OSError:
            raise ClientDisconnect from None

    async def _timed(self, feed: Feed) -> AsyncIterator[list[Chunk]]:
        metrics, first, longest = self._service.metrics, 0.0, 0
        async for chunks in feed:
            if not first:
                first = min(filter(None, (own.first_token_at for own in feed.requests)), default=time.monotonic())
                metrics.first_token.observe(first - self._arrived)
                self._facts["first_token_ms"] = milliseconds_since(self._arrived, first)
            self._facts["cached_tokens"] = sum(prepared.cached_tokens for prepared in feed.requests)
            self._facts["completion_tokens"] += sum(len(chunk.token_ids) for chunk in chunks)
            longest = max([longest, *(len(chunk.completion.token_ids) for chunk in chunks if chunk.completion)])
            yield chunks
        if self._has_tenant:
            metrics.cached_tokens.inc(self._facts["cached_tokens"])
        metrics.duration.observe(time.monotonic() - self._arrived)
        if longest > 1:
            metrics.between_tokens.observe((time.monotonic() - first) / (longest - 1))


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _close_when_stalled(transport: Any, seconds: float, unsent_before: int | None = None) -> None:
    """For a reply that has been handed over whole. A slow reader is left alone for as long as it takes anything."""
    if transport and (unsent := transport.get_write_buffer_size()):
        if unsent == unsent_before:
            transport.abort()
        else:
            asyncio.get_running_loop().call_later(seconds, _close_when_stalled, transport, seconds, unsent)
