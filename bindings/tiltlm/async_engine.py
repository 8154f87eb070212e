"""The Python API for asyncio."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self

from tiltlm.decode_thread import DecodeThread
from tiltlm.engine import Engine, Prompt, as_requests, core_of, lone_request, samples_or_failure, settled
from tiltlm_engine.assets.registry import CorpusSource, HeadSource, LexiconSource, VectorSource
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Number, check
from tiltlm_engine.outputs import Chunk, Completion, Stats
from tiltlm_engine.requests.request import Request, ServingLimits
from tiltlm_kernels.threads import release_team


class AsyncEngine:
    """Decodes on a thread of its own, for any number of tasks and event loops. Cancelling a task frees its request."""

    def __init__(self, engine: Engine | str | os.PathLike[str], *, pplm_share: float = 0.5, **options: Any) -> None:
        """Takes over an `Engine`, which is then its alone; or loads a model with `Engine`'s options."""
        share = check("pplm_share", pplm_share, Number, gt=0, le=1)
        if not isinstance(engine, Engine):
            engine = Engine(engine, **options)
        elif options:
            raise TypeError(f"{next(iter(options))} is an option of the Engine, which is already made")
        self.tokenizer, self.device, self.dtype = engine.tokenizer, engine.device, engine.dtype
        core_of(engine).quota.fraction = share
        self._thread = DecodeThread(engine)
        self._stop = weakref.finalize(self, self._thread.stop)

    async def generate(self, prompts: Prompt | Iterable[Prompt] | None = None, **fields: Any) -> list[Completion]:
        """As `Engine.generate`."""
        requests, lone = as_requests(prompts, fields)
        done = await asyncio.gather(*map(self._completed, requests))
        return settled([completion for own in done for completion in own], len(requests), lone)

    async def stream(self, prompt: Prompt | None = None, **fields: Any) -> AsyncGenerator[Chunk, None]:
        """As `Engine.stream`."""
        async with self._thread.running([lone_request(prompt, fields)], ServingLimits(streamed=True)) as feed:
            async for chunks in feed:
                for chunk in chunks:
                    if chunk.error:
                        raise chunk.error
                    yield chunk

    def register(
        self, name: str, asset: CorpusSource | HeadSource | LexiconSource | VectorSource, *, kind: str | None = None
    ) -> None:
        """As `Engine.register`. It reads a path on the caller's thread."""
        self._thread.engine.register(name, asset, kind=kind)
        release_team()

    def stats(self) -> Stats:
        """As of the last step."""
        return self._thread.stats

    @property
    def failure(self) -> RequestError | None:
        """Why the loop has stopped, if it has."""
        return self._thread.failure

    async def close(self) -> None:
        """Fail the pending requests, and close the engine."""
        await asyncio.to_thread(self._stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _completed(self, request: Request) -> list[Completion]:
        try:
            async with self._thread.running([request], ServingLimits()) as feed:
                return samples_or_failure([x.completion async for chunks in feed for x in chunks if x.completion])
        except RequestError as error:
            return [Completion(id=request.id, metadata=request.metadata, error=error)]


def thread_of(engine: AsyncEngine) -> DecodeThread:
    """For the server. It is not public."""
    return engine._thread  # noqa: SLF001
