"""An engine on a thread of its own, and the feeds through which event loops get its chunks."""

import asyncio
import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from tiltlm.engine import Engine
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.results import Chunk


class Feed:
    """The chunks of some jobs, for one task. Each turn of `async for` gives all that have come since the last."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.loop = jobs, asyncio.get_running_loop()
        self._unfinished = sum(job.request.n for job in jobs)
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

    def __aiter__(self) -> "Feed":
        return self

    async def __anext__(self) -> list[Chunk]:
        if not self._unfinished:
            raise StopAsyncIteration
        if not self._failure:
            await self._ready.wait()
        self._ready.clear()
        if self._failure and not self._chunks:
            raise self._failure
        chunks, self._chunks = self._chunks, []
        self._unfinished -= sum(chunk.finish_reason is not None for chunk in chunks)
        return chunks


class DecodeThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.stats = engine.stats()  # as of the last step
        self.failure: RequestError | None = None  # why it has stopped
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._feeds: dict[int, Feed] = {}
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="tiltlm-decode", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if failure := self.failure:
            raise RequestError(None, failure.message, failure.code)

    def start(self, feed: Feed) -> None:
        with self._lock:
            self.check()
            for job in feed.jobs:
                self._feeds[job.handle] = feed
                self._commands.put(partial(self._enqueue, job))

    def drop(self, feed: Feed) -> None:
        """Cancels whatever of it has not ended."""
        with self._lock:
            for job in feed.jobs:
                self._feeds.pop(job.handle, None)
                self._commands.put(partial(self._engine.cancel, job.handle))

    def stop(self) -> None:
        self._commands.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _enqueue(self, job: Job) -> None:
        self._engine._loop.enqueue(job)

    def _run(self) -> None:
        try:
            while self._obey():
                chunks = self._engine.step()
                self.stats = self._engine.stats()
                self._send([(feed, chunk) for chunk in chunks if (feed := self._feeds.get(chunk.handle))])
            self._engine.close()
            failure = RequestError(None, "the engine is closed", "engine_stopped")
        except BaseException as error:
            logging.getLogger("tiltlm").error("the decoding loop died: %r", error, exc_info=True)
            failure = RequestError(None, f"the decoding loop died: {error!r}", "engine_stopped")
        with self._lock:
            self.failure, pending = failure, set(self._feeds.values())
        self._send([(feed, RequestError(None, failure.message, failure.code)) for feed in pending])

    def _obey(self) -> bool:
        """Carry out commands until there are none and the engine has work. False means stop."""
        while not (self._commands.empty() and self._engine.has_work):
            if (command := self._commands.get()) is None:
                return False
            command()
            if self._commands.empty():
                self.stats = self._engine.stats()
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
