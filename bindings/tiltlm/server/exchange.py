"""One completion request, from its first byte to its last. However it ends, its cache is freed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tiltlm.async_engine import thread_of
from tiltlm.decode_thread import Feed
from tiltlm.openai_api.bodies import Call, read_call
from tiltlm.openai_api.errors import error_body
from tiltlm.server.access_log import facts_of, milliseconds_since
from tiltlm.server.answer import Answer, event
from tiltlm.server.errors import error_response, json_response
from tiltlm.server.reply_size import fit_reply
from tiltlm.server.service import Service
from tiltlm.server.sockets import close_when_stalled, transport_of
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Control, type_name
from tiltlm_engine.requests.limits import Terms
from tiltlm_engine.requests.results import Chunk

LARGE_BODY = 1 << 16  # bytes; checking a larger one would hold up the other streams
WRITES_A_SECOND = 400  # over all streams. Each takes a core from the decoding loop for a moment
BUSY_ROWS = 16  # from here on, the tokens of one write share an event
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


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
        self._send, outcome, transport = send, "ok", transport_of(receive)
        self._facts = facts_of(scope)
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
        close_when_stalled(transport, self._limits.stall_timeout)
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
        with service.admitting(call.samples):
            async with self._running(call) as feed:
                service.metrics.prompt_tokens.inc(given := sum(len(own.given_ids) for own in feed.requests))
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

    def _running(self, call: Call) -> contextlib.AbstractAsyncContextManager[Feed]:
        terms = Terms(names_only=True, max_work=self._limits.max_work, streamed=call.stream)
        admit = partial(fit_reply, call, self._limits.max_reply)
        return thread_of(self._service.engine).running(call.requests, terms, admit)

    async def _stream(self, reply: Answer, feed: Feed) -> None:
        self._streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await self._write(reply.opening())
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
