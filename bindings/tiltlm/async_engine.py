"""`AsyncEngine`: the Python API for asyncio, and the background thread that steps the engine for it."""

import asyncio
import contextlib
import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from tiltlm.engine import Engine, Prompt, build_requests, core_of, report_errors, single_request, sort_completions
from tiltlm_engine.assets.registry import CorpusSource, HeadSource, LexiconSource, VectorSource
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Number, check
from tiltlm_engine.outputs import Chunk, Completion, Stats
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.request import Request, ServingLimits, mask_controls
from tiltlm_kernels.native import disable_omp_threads, release_omp_threads

NUM_PREPARE_THREADS = 4


class AsyncEngine:
    """Decodes on a thread of its own, for any number of tasks and event loops. Cancelling a task frees its request."""

    def __init__(self, engine: Engine | str | os.PathLike[str], *, pplm_share: float = 0.5, **options: Any) -> None:
        """Takes exclusive ownership of an `Engine`, or loads a model with `Engine`'s options."""
        share = check("pplm_share", pplm_share, Number, gt=0, le=1)
        if not isinstance(engine, Engine):
            engine = Engine(engine, **options)
        elif options:
            raise TypeError(f"{next(iter(options))} is an option of the Engine, which is already made")
        self.tokenizer, self.device, self.dtype = engine.tokenizer, engine.device, engine.dtype
        core_of(engine).quota.fraction = share  # of the batch, cache and time, for slow PPLM requests
        self._thread = DecodeThread(engine)
        self._stop = weakref.finalize(self, self._thread.stop)

    async def generate(self, prompts: Prompt | Iterable[Prompt] | None = None, **fields: Any) -> list[Completion]:
        """Returns every prompt's completions in order, as `Engine.generate` does."""
        requests, is_single = build_requests(prompts, fields)
        results = await asyncio.gather(*map(self._generate_one, requests))
        return report_errors([completion for group in results for completion in group], len(requests), is_single)

    async def stream(self, prompt: Prompt | None = None, **fields: Any) -> AsyncGenerator[Chunk, None]:
        """Yields one prompt's chunks as they are generated, as `Engine.stream` does."""
        async with self._thread.submit([single_request(prompt, fields)], ServingLimits(streamed=True)) as stream:
            async for chunks in stream:
                for chunk in chunks:
                    if chunk.error:
                        raise chunk.error
                    yield chunk

    def register(
        self, name: str, asset: CorpusSource | HeadSource | LexiconSource | VectorSource, *, kind: str | None = None
    ) -> None:
        """Lets requests name a corpus, head, lexicon, vector or classifier. A path is read on the caller's thread."""
        self._thread.engine.register(name, asset, kind=kind)
        release_omp_threads()  # loading may have started OpenMP workers here, which would slow the decode thread

    def stats(self) -> Stats:
        """Returns the engine's statistics as of the last step."""
        return self._thread.stats

    @property
    def failure(self) -> RequestError | None:
        """The error that stopped the decode thread, or None while it runs."""
        return self._thread.failure

    async def close(self) -> None:
        """Fails the pending requests, and closes the engine."""
        await asyncio.to_thread(self._stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _generate_one(self, request: Request) -> list[Completion]:
        try:
            async with self._thread.submit([request], ServingLimits()) as stream:
                completions = [chunk.completion async for chunks in stream for chunk in chunks if chunk.completion]
                return sort_completions(completions)
        except RequestError as error:
            return [Completion(id=request.id, metadata=request.metadata, error=error)]


def thread_of(engine: AsyncEngine) -> "DecodeThread":
    """Returns the engine's decode thread. Internal to this package."""
    return engine._thread  # noqa: SLF001


class ChunkStream:
    """The chunks of a group of requests, for one task. Each `async for` iteration yields all that are buffered."""

    def __init__(self, requests: list[PreparedRequest]) -> None:
        """Creates the buffer through which the decode thread's output for `requests` reaches one asyncio task."""
        self.requests, self.loop = requests, asyncio.get_running_loop()
        self._chunks: list[Chunk] = []
        self._failure: RequestError | None = None
        self._ready = asyncio.Event()
        self._coalesce_timer: asyncio.TimerHandle | None = None  # while set, chunks pile up unannounced

    def put(self, item: Chunk | RequestError) -> None:
        """Buffers a chunk or an error, and wakes the reader unless chunks are being coalesced."""
        if isinstance(item, Chunk):
            self._chunks.append(item)
        else:
            self._failure = item
        if not self._coalesce_timer or not isinstance(item, Chunk) or item.finish_reason:
            self._ready.set()

    def coalesce(self, seconds: float) -> None:
        """Buffers chunks for `seconds` without waking the reader, unless a sequence finishes. 0 flushes them."""
        if self._coalesce_timer:
            self._coalesce_timer.cancel()
        self._coalesce_timer = self.loop.call_later(seconds, self.coalesce, 0) if seconds else None
        if self._chunks and not seconds:
            self._ready.set()

    async def __aiter__(self) -> AsyncIterator[list[Chunk]]:
        """Yields the chunks buffered since the last iteration, until every sample finishes or the engine stops."""
        num_unfinished = sum(prepared.params.n for prepared in self.requests)
        while num_unfinished:
            if not self._failure:
                await self._ready.wait()
            self._ready.clear()
            if self._failure and not self._chunks:
                raise self._failure
            chunks, self._chunks = self._chunks, []
            num_unfinished -= sum(chunk.finish_reason is not None for chunk in chunks)
            yield chunks


class DecodeThread:
    def __init__(self, engine: Engine) -> None:
        """Starts the thread that steps `engine`, and the thread pools that tokenise and validate its requests."""
        self.engine = engine
        self.stats = engine.stats()  # as of the last step
        self.failure: RequestError | None = None  # why it has stopped
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # for the thread; None stops it
        self._streams: dict[int, ChunkStream] = {}  # by request handle
        self._lock = threading.Lock()
        # Plain, steered and constrained requests each get a pool, so that none waits behind another kind's slow setup.
        self._plain_pool = ThreadPoolExecutor(2, "tiltlm-prepare", disable_omp_threads)
        self._control_pool = ThreadPoolExecutor(NUM_PREPARE_THREADS, "tiltlm-prepare", disable_omp_threads)
        self._mask_pool = ThreadPoolExecutor(NUM_PREPARE_THREADS, "tiltlm-prepare", disable_omp_threads)
        release_omp_threads()  # only the decode thread should keep OpenMP workers
        self._thread = threading.Thread(target=self._run, name="tiltlm-decode", daemon=True)
        self._thread.start()

    def raise_if_stopped(self) -> None:
        if failure := self.failure:
            raise RequestError(None, failure.message, failure.code)

    @contextlib.asynccontextmanager
    async def submit(
        self,
        requests: Sequence[Request],
        limits: ServingLimits,
        admit: Callable[[list[PreparedRequest]], None] | None = None,
    ) -> AsyncIterator[ChunkStream]:
        """Submits all the requests, or none if one is rejected, and yields their stream. Exiting cancels them.

        `admit` is called with the prepared requests before any runs. It may reject them, or lower their `max_tokens`.
        """
        pool = self._control_pool if any(request.controls for request in requests) else self._plain_pool
        pool = self._mask_pool if any(map(mask_controls, requests)) else pool  # constrained decoding
        stream = ChunkStream(await asyncio.wrap_future(pool.submit(self._prepare, requests, limits)))
        if admit:
            admit(stream.requests)
        with self._lock:
            self.raise_if_stopped()
            for prepared in stream.requests:
                self._streams[prepared.handle] = stream
                self._commands.put(partial(self._add_request, prepared, limits.streamed))
        try:
            yield stream
        finally:
            stream.coalesce(0)
            with self._lock:
                for prepared in stream.requests:
                    self._streams.pop(prepared.handle, None)
                    self._commands.put(partial(self.engine.cancel, prepared.handle))

    def stop(self) -> None:
        self._commands.put(None)  # tells the decode thread to close the engine and exit
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _prepare(self, requests: Sequence[Request], limits: ServingLimits) -> list[PreparedRequest]:
        """Tokenises and validates the requests, and checks their total work against `limits.max_work`."""
        self.raise_if_stopped()
        group = [core_of(self.engine).prepare(request, limits) for request in requests]
        if limits.max_work and (work := sum(prepared.work for prepared in group)) > limits.max_work:
            need = f"the prompt, max_tokens, n and controls need {work:,} token passes"
            raise RequestError("max_tokens", f"{need}; the limit is {limits.max_work:,}", "too_long")
        return group

    def _add_request(self, prepared: PreparedRequest, streams: bool) -> None:
        """Queues a request on the decode thread. With `streams`, its output comes token by token, not at the end."""
        core = core_of(self.engine)
        core.add_request(prepared, core.outbox, streams)

    def _run(self) -> None:
        """The thread's loop: steps the engine until it is stopped or crashes, then fails every open stream."""
        try:
            while self._run_queued_calls():
                chunks = self.engine.step()
                self.stats = self.engine.stats()
                self._dispatch([(stream, chunk) for chunk in chunks if (stream := self._streams.get(chunk.handle))])
            self.engine.close()
            failure = RequestError(None, "the engine is closed", "engine_stopped")
        except BaseException as error:
            logging.getLogger("tiltlm").error("the decoding loop died: %r", error, exc_info=True)
            failure = RequestError(None, f"the decoding loop died: {error!r}", "engine_stopped")
        with self._lock:
            self.failure, pending = failure, set(self._streams.values())
        self._dispatch([(stream, RequestError(None, failure.message, failure.code)) for stream in pending])

    def _run_queued_calls(self) -> bool:
        """Runs queued commands, blocking for more while the engine is idle. Returns False on the stop command."""
        while not (self._commands.empty() and self.engine.has_work):
            if (command := self._commands.get()) is None:
                return False
            command()
            if self._commands.empty():
                self.stats = self.engine.stats()
        return True

    def _dispatch(self, items: Sequence[tuple[ChunkStream, Chunk | RequestError]]) -> None:
        """Hands each item to its stream on that stream's event loop, waking each loop only once."""
        by_loop = defaultdict(list)
        for item in items:
            by_loop[item[0].loop].append(item)
        for loop, loop_items in by_loop.items():
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(_deliver, loop_items)


def _deliver(items: list[tuple[ChunkStream, Chunk | RequestError]]) -> None:
    for stream, item in items:
        stream.put(item)
