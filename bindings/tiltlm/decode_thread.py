"""An engine on a thread of its own, and the feeds through which event loops get its chunks."""

import asyncio
import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from tiltlm.engine import Engine, core_of
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.request import Request, ServingLimits, mask_controls
from tiltlm_kernels.threads import release_team, work_alone

PREPARING_THREADS = 4


class Feed:
    """The chunks of some requests, for one task. Each turn of `async for` gives all that have come since the last."""

    def __init__(self, requests: list[PreparedRequest]) -> None:
        self.requests, self.loop = requests, asyncio.get_running_loop()
        self._chunks: list[Chunk] = []
        self._failure: RequestError | None = None
        self._ready = asyncio.Event()
        self._rest: asyncio.TimerHandle | None = None

    def put(self, item: Chunk | RequestError) -> None:
        if isinstance(item, Chunk):
            self._chunks.append(item)
        else:
            self._failure = item
        if not self._rest or not isinstance(item, Chunk) or item.finish_reason:
            self._ready.set()

    def rest(self, seconds: float) -> None:
        """Let chunks gather for so long, unless a sample ends. With 0, end a rest."""
        if self._rest:
            self._rest.cancel()
        self._rest = self.loop.call_later(seconds, self.rest, 0) if seconds else None
        if self._chunks and not seconds:
            self._ready.set()

    async def __aiter__(self) -> AsyncIterator[list[Chunk]]:
        unfinished = sum(prepared.params.n for prepared in self.requests)
        while unfinished:
            if not self._failure:
                await self._ready.wait()
            self._ready.clear()
            if self._failure and not self._chunks:
                raise self._failure
            chunks, self._chunks = self._chunks, []
            unfinished -= sum(chunk.finish_reason is not None for chunk in chunks)
            yield chunks


class DecodeThread:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.stats = engine.stats()  # as of the last step
        self.failure: RequestError | None = None  # why it has stopped
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._feeds: dict[int, Feed] = {}
        self._lock = threading.Lock()
        # No request waits behind slow work of a kind that it does not need: counting a context, or compiling a schema.
        self._plain = ThreadPoolExecutor(2, "tiltlm-prepare", work_alone)
        self._controlled = ThreadPoolExecutor(PREPARING_THREADS, "tiltlm-prepare", work_alone)
        self._masked = ThreadPoolExecutor(PREPARING_THREADS, "tiltlm-prepare", work_alone)
        release_team()
        self._thread = threading.Thread(target=self._run, name="tiltlm-decode", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if failure := self.failure:
            raise RequestError(None, failure.message, failure.code)

    @contextlib.asynccontextmanager
    async def running(
        self,
        requests: Sequence[Request],
        terms: ServingLimits,
        admit: Callable[[list[PreparedRequest]], None] | None = None,
    ) -> AsyncIterator[Feed]:
        """Starts all of them, or none if one is refused. Leaving the block cancels what is left.

        `admit` sees them prepared, before any runs. It may refuse them, or lower their `max_tokens`.
        """
        pool = self._controlled if any(request.controls for request in requests) else self._plain
        pool = self._masked if any(map(mask_controls, requests)) else pool
        feed = Feed(await asyncio.wrap_future(pool.submit(self._prepare, requests, terms)))
        if admit:
            admit(feed.requests)
        with self._lock:
            self.check()
            for prepared in feed.requests:
                self._feeds[prepared.handle] = feed
                self._commands.put(partial(self._enqueue, prepared, terms.streamed))
        try:
            yield feed
        finally:
            feed.rest(0)
            with self._lock:
                for prepared in feed.requests:
                    self._feeds.pop(prepared.handle, None)
                    self._commands.put(partial(self.engine.cancel, prepared.handle))

    def stop(self) -> None:
        self._commands.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _prepare(self, requests: Sequence[Request], terms: ServingLimits) -> list[PreparedRequest]:
        self.check()
        prepared = [core_of(self.engine).prepare(request, terms) for request in requests]
        if terms.max_work and (work := sum(own.work for own in prepared)) > terms.max_work:
            need = f"the prompt, max_tokens, n and controls need {work:,} token passes"
            raise RequestError("max_tokens", f"{need}; the limit is {terms.max_work:,}", "too_long")
        return prepared

    def _enqueue(self, prepared: PreparedRequest, streams: bool) -> None:
        core = core_of(self.engine)
        core.add_request(prepared, core.outbox, streams)

    def _run(self) -> None:
        try:
            while self._obey():
                chunks = self.engine.step()
                self.stats = self.engine.stats()
                self._send([(feed, chunk) for chunk in chunks if (feed := self._feeds.get(chunk.handle))])
            self.engine.close()
            failure = RequestError(None, "the engine is closed", "engine_stopped")
        except BaseException as error:
            logging.getLogger("tiltlm").error("the decoding loop died: %r", error, exc_info=True)
            failure = RequestError(None, f"the decoding loop died: {error!r}", "engine_stopped")
        with self._lock:
            self.failure, pending = failure, set(self._feeds.values())
        self._send([(feed, RequestError(None, failure.message, failure.code)) for feed in pending])

    def _obey(self) -> bool:
        """Carry out commands until there are none and the engine has work. False means stop."""
        while not (self._commands.empty() and self.engine.has_work):
            if (command := self._commands.get()) is None:
                return False
            command()
            if self._commands.empty():
                self.stats = self.engine.stats()
        return True

    def _send(self, items: Sequence[tuple[Feed, Chunk | RequestError]]) -> None:
        """Wakes each event loop once, however many of its requests the step served."""
        by_loop = defaultdict(list)
        for item in items:
            by_loop[item[0].loop].append(item)
        for loop, own in by_loop.items():
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(_deliver, own)


def _deliver(items: list[tuple[Feed, Chunk | RequestError]]) -> None:
    for feed, item in items:
        feed.put(item)
