"""The ASGI handler of one request that runs the model. However the request ends, its KV cache is freed."""

import abc
import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tiltlm.args import ServerLimits
from tiltlm.async_engine import AsyncEngine, ChunkStream, thread_of
from tiltlm.openai_api.errors import error_body, http_status, with_openai_code
from tiltlm.openai_api.parser import Url, parse_request
from tiltlm.openai_api.responses_input import with_responses_field
from tiltlm.presets import Preset
from tiltlm.server.access_log import log_fields, milliseconds_since
from tiltlm.server.collector import Collector, limit_response_size, new_collector
from tiltlm.server.metrics import Metrics
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Control, type_name
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.request import ServingLimits

Parsed = TypeVar("Parsed")
LARGE_BODY_BYTES = 1 << 16  # a larger one is parsed on a thread, so as not to block the event loop
MAX_WRITES_PER_SECOND = 400  # over all streams. Each briefly takes a CPU core from the decode loop
MERGE_EVENTS_BATCH_SIZE = 16  # from this many running sequences, a choice's tokens in one write share an event
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"x-should-retry": "false"},  # OpenAI's clients would otherwise retry twice
    429: {"retry-after": "1"},
}


def error_response(error: RequestError, status: int | None = None) -> Response:
    status = status or http_status(error)
    return json_response(error_body(error), status, ERROR_HEADERS.get(status))


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Returns `content` as ASCII JSON, since an error message may quote a lone surrogate."""
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


@dataclass
class ServerState:
    engine: AsyncEngine
    model: str
    presets: Mapping[str, Preset]
    limits: ServerLimits
    metrics: Metrics
    capacity: int  # in choices: the batch size plus the queue's length
    ignore_tools: bool
    _num_admitted: int = 0

    @contextlib.contextmanager
    def admit(self, num_choices: int) -> Iterator[None]:
        """Reserves queue room for `num_choices` samples, or raises. An idle server admits even an oversized request."""
        if self._num_admitted and self._num_admitted + num_choices > self.capacity:
            raise RequestError(None, "the queue is full; try again shortly", "queue_full")
        self._num_admitted += num_choices
        try:
            yield
        finally:
            self._num_admitted -= num_choices


class _ClientStalled(Exception):
    """The client read nothing for `stall_timeout` seconds."""


class Handler(Response, abc.ABC):
    """A response that also reads its request, so that it sees a disconnect before there is anything to send."""

    def __init__(self, state: ServerState) -> None:
        """Creates the ASGI handler of one request, and starts timing it."""
        super().__init__()
        self._state, self._limits = state, state.limits
        self._arrival_time = time.monotonic()
        self._streaming: Collector | None = None  # set once the event stream's headers have been sent
        self._has_tenant = False  # whether the client named itself, which lets metrics count its prefix cache hits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves the request, sends any error as a response or a last event, and records how the request ended."""
        self._send, self._log_fields, outcome = send, log_fields(scope), "ok"
        # ASGI cannot close the socket of a client that has stopped reading, and uvicorn would wait for ever.
        # This is None under another server, or behind middleware that wraps `receive`.
        transport = getattr(getattr(receive, "__self__", None), "transport", None)
        try:
            if response := await self._handle_with_timeout(Request(scope, receive)):
                await response(scope, receive, send)
        except RequestError as error:
            outcome = error.code
            refusal = with_openai_code(self._translate_error(error))
            if not self._streaming:
                await error_response(refusal)(scope, receive, send)
            else:
                with contextlib.suppress(_ClientStalled, ClientDisconnect):
                    await self._write(self._streaming.error_events(refusal), last=True)
        except ClientDisconnect:
            outcome = "disconnected"
        except _ClientStalled:
            outcome = "stalled"
            if transport:
                transport.abort()
                await asyncio.sleep(0)  # so that uvicorn sees the client gone, and not a reply left unfinished
        _abort_if_stalled(transport, self._limits.stall_timeout)
        self._log_fields["outcome"] = outcome
        self._state.metrics.requests.labels(outcome).inc()

    async def _handle_with_timeout(self, request: Request) -> Response | None:
        """Reads the body and generates the response, aborting on a timeout or a client disconnect."""
        try:
            async with asyncio.timeout(self._limits.timeout):
                body = await self._read_body(request)
                generation = asyncio.create_task(self._respond(body))
                disconnect = asyncio.create_task(_wait_for_disconnect(request.receive))
                try:
                    await asyncio.wait([generation, disconnect], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    disconnect.cancel()
                    was_aborted = generation.cancel()
        except TimeoutError:
            raise RequestError(None, f"the request took over {self._limits.timeout:g} seconds", "timeout") from None
        if was_aborted:
            raise ClientDisconnect
        return generation.result()

    async def _read_body(self, request: Request) -> bytearray:
        max_bytes, body = self._limits.max_body, bytearray()
        too_large = RequestError(None, f"the body is larger than the limit of {max_bytes:,} bytes", "body_too_large")
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        async for part in request.stream():
            body += part
            if len(body) > max_bytes:
                raise too_large
        return body

    @abc.abstractmethod
    async def _respond(self, body: bytearray) -> Response | None:
        """Parses and runs the request. Returns the full response, or None once it has been streamed."""

    @abc.abstractmethod
    def _translate_error(self, error: RequestError) -> RequestError:
        """Returns the engine's error with the field's name in this route's body."""

    async def _parse(self, parse: Callable[..., Parsed], body: bytearray, *args: Any) -> Parsed:
        return await asyncio.to_thread(parse, body, *args) if len(body) > LARGE_BODY_BYTES else parse(body, *args)

    def _count_prompts(self, stream: ChunkStream) -> int:
        """Records the prepared requests' prompt tokens in the metrics and the log, and returns their number."""
        prompt_tokens = sum(len(prepared.input_ids) for prepared in stream.requests)
        self._state.metrics.prompt_tokens.inc(prompt_tokens)
        self._log_fields |= {"prompt_tokens": prompt_tokens, "completion_tokens": 0, "cached_tokens": 0}
        self._log_fields["prepare_ms"] = milliseconds_since(self._arrival_time)
        return prompt_tokens

    async def _write(self, data: bytes, last: bool = False) -> None:
        try:
            async with asyncio.timeout(self._limits.stall_timeout):
                await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        except TimeoutError:
            raise _ClientStalled from None
        except OSError:
            raise ClientDisconnect from None


class CompletionHandler(Handler):
    def __init__(self, state: ServerState, url: Url) -> None:
        super().__init__(state)
        self._url = url

    def _translate_error(self, error: RequestError) -> RequestError:
        return with_responses_field(error) if self._url == "/v1/responses" else error

    async def _respond(self, body: bytearray) -> Response | None:
        state = self._state
        api_request = await self._parse(parse_request, body, self._url, state.model, state.presets, state.ignore_tools)
        params = api_request.requests[0]
        self._has_tenant = api_request.has_tenant
        if api_request.model != state.model:
            self._log_fields["preset"] = api_request.model
        controls = (*params.controls, params.response_format)
        self._log_fields["controls"] = [type_name(control) for control in controls if isinstance(control, Control)]
        limits = ServingLimits(names_only=True, max_work=self._limits.max_work, streamed=api_request.stream)
        check_size = partial(limit_response_size, api_request, self._limits.max_reply)
        with state.admit(api_request.num_choices):
            async with thread_of(state.engine).submit(api_request.requests, limits, check_size) as stream:
                self._count_prompts(stream)
                collector = new_collector(api_request, stream.requests)
                if api_request.stream:
                    await self._stream_response(collector, stream)
                    return None
                async for chunks in self._with_metrics(stream):
                    collector.add(chunks)
                    stream.coalesce(self._limits.timeout)  # wakes only when a choice finishes
            if params.logprobs is None and params.prompt_logprobs is None:
                return json_response(collector.full_response())
            return await asyncio.to_thread(lambda: json_response(collector.full_response()))

    async def _stream_response(self, collector: Collector, stream: ChunkStream) -> None:
        """Sends the output as server-sent events. The busier the engine, the fewer and larger are the writes."""
        self._streaming = collector
        await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        async for chunks in self._with_metrics(stream):
            num_running = self._state.engine.stats().running
            stream.coalesce(num_running / MAX_WRITES_PER_SECOND)
            await self._write(collector.stream_events(chunks, merge=num_running >= MERGE_EVENTS_BATCH_SIZE))
        await self._write(collector.final_events(), last=True)

    async def _with_metrics(self, stream: ChunkStream) -> AsyncIterator[list[Chunk]]:
        """Yields the stream's chunks, and records latencies and token counts for the metrics and the log."""
        metrics, first_token_time, max_output_len = self._state.metrics, 0.0, 0
        async for chunks in stream:
            if not first_token_time:
                times = (prepared.first_token_at for prepared in stream.requests)
                first_token_time = min(filter(None, times), default=time.monotonic())
                metrics.first_token.observe(first_token_time - self._arrival_time)
                self._log_fields["first_token_ms"] = milliseconds_since(self._arrival_time, first_token_time)
            self._log_fields["cached_tokens"] = sum(prepared.cached_tokens for prepared in stream.requests)
            self._log_fields["completion_tokens"] += sum(len(chunk.token_ids) for chunk in chunks)
            output_lens = (len(chunk.completion.token_ids) for chunk in chunks if chunk.completion)
            max_output_len = max([max_output_len, *output_lens])
            yield chunks
        if self._has_tenant:  # the client named itself; anonymous clients' cache hits would leak each other's prompts
            metrics.cached_tokens.inc(self._log_fields["cached_tokens"])
        metrics.duration.observe(time.monotonic() - self._arrival_time)
        if max_output_len > 1:
            metrics.between_tokens.observe((time.monotonic() - first_token_time) / (max_output_len - 1))


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _abort_if_stalled(transport: Any, seconds: float, unsent_before: int | None = None) -> None:
    """Polls a finished response's write buffer, and aborts the connection if it stops draining for `seconds`."""
    if transport and (unsent := transport.get_write_buffer_size()):
        if unsent == unsent_before:
            transport.abort()
        else:
            asyncio.get_running_loop().call_later(seconds, _abort_if_stalled, transport, seconds, unsent)
