"""The Python API."""

import dataclasses
import itertools
import logging
import numbers
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Self

import torch

from tiltlm_engine.assets.registry import CorpusSource, HeadSource, LexiconSource
from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.core import Loop
from tiltlm_engine.models import loading
from tiltlm_engine.requests.limits import Terms
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.results import Chunk, Completion, Stats
from tiltlm_engine.runners.fast import FastPath
from tiltlm_kernels.backends import load_backend

Prompt = str | Sequence[int] | Request
DEFAULT_MAX_BATCH = {"cpu": 64, "cuda": 256}


class Engine:
    """A model with its cache and its queue. Use it from one thread at a time."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str | None = None,
        max_batch: int | None = None,
        cache_memory: int | str | None = None,
        allow_paths: bool = True,
        cuda_graphs: bool = True,
    ) -> None:
        """Load `model`, a name on Hugging Face or a folder."""
        settings = _settings(device, dtype, backend, max_batch, cache_memory, allow_paths, cuda_graphs)
        self._start(
            loading.load_model(model, settings.dtype, causal_only=False), loading.load_tokenizer(model), settings
        )

    @classmethod
    def from_model(
        cls,
        model: Any,
        tokenizer: Any,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str | None = None,
        max_batch: int | None = None,
        cache_memory: int | str | None = None,
        allow_paths: bool = True,
        cuda_graphs: bool = True,
    ) -> Self:
        """Run a loaded transformers model, by default on its own device and in its own dtype. It is never altered."""
        settings = _settings(
            device or model.device, dtype or model.dtype, backend, max_batch, cache_memory, allow_paths, cuda_graphs
        )
        engine = cls.__new__(cls)
        engine._start(model, tokenizer, settings)
        return engine

    def _start(self, model: Any, tokenizer: Any, settings: loading.Settings) -> None:
        self.tokenizer, self.device, self.dtype = tokenizer, settings.device, settings.dtype
        self._open: Loop | None = Loop(model, tokenizer, settings)
        self.fast_path = isinstance(self._loop.runner, FastPath)
        # Calls of generate and stream may overlap each other and a host's own loop. Each gets only its own chunks.
        self._inboxes: dict[int, deque[Chunk]] = {}
        self._for_host: deque[Chunk] = deque()

    def generate(self, prompts: Prompt | Iterable[Prompt] | None = None, **fields: Any) -> list[Completion]:
        """Every sample of every prompt, in order. `fields` are those of `Request`, for prompts that are not one.

        A lone prompt that fails raises `RequestError`. In a list, it gives one `Completion` with `error` set.
        """
        requests, lone = as_requests(prompts, fields)
        completions = [completion for _, done in sorted(self._completed(requests)) for completion in done]
        return settled(completions, len(requests), lone)

    def stream(self, prompt: Prompt | None = None, **fields: Any) -> Generator[Chunk, None, None]:
        """One prompt's chunks as they come. Leaving the loop cancels it; a failure raises `RequestError`."""
        return self._stream(lone_request(prompt, fields))

    def register(self, name: str, asset: CorpusSource | HeadSource | LexiconSource, *, kind: str | None = None) -> None:
        """Let requests name a corpus, head or lexicon: a loaded one, or a path that is read now."""
        self._loop.assets.register(name, asset, kind)

    def submit(self, request: Request) -> int:
        """Queue a request and give its handle, or raise `RequestError`."""
        if not isinstance(request, Request):
            raise TypeError(f"submit takes a Request, not {type(request).__name__}")
        return self._loop.submit(request)

    @property
    def has_work(self) -> bool:
        return bool(self._for_host) or (self._open is not None and self._open.has_work)

    def step(self) -> list[Chunk]:
        """Advance every running row, and give the new chunks of the requests that came through `submit`."""
        if self._open or not self._for_host:
            self._deliver(self._loop.step())
        chunks = list(self._for_host)
        self._for_host.clear()
        return chunks

    def cancel(self, handle: int) -> None:
        """Free the request's cache now; the next step gives its last chunks. One that has ended is left alone."""
        if self._open:
            self._deliver(self._open.cancel(handle))

    def stats(self) -> Stats:
        return self._loop.stats()

    def close(self) -> None:
        """Cancel every request, and let go of the weights and the cache."""
        for handle in self._open.handles if self._open else ():
            self.cancel(handle)
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _loop(self) -> Loop:
        if self._open is None:
            raise TiltError("the engine is closed")
        return self._open

    def _deliver(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._inboxes.get(chunk.handle, self._for_host).append(chunk)

    def _withdraw(self, handle: int) -> None:
        self.cancel(handle)
        del self._inboxes[handle]

    def _stream(self, request: Request) -> Generator[Chunk, None, None]:
        handle, unfinished = self._loop.submit(request, Terms(streamed=True)), request.n
        inbox = self._inboxes[handle] = deque()
        try:
            while unfinished:
                while not inbox:
                    self._deliver(self._loop.step())
                chunk = inbox.popleft()
                if chunk.error:
                    raise chunk.error
                unfinished -= chunk.finish_reason is not None
                yield chunk
        finally:
            self._withdraw(handle)

    def _completed(self, requests: Iterable[Request | Completion | None]) -> Iterator[tuple[int, list[Completion]]]:
        """Each request's place and results as it ends. Input is read as there is room.

        A failure passes through, and None means that the input has nothing yet. Where memory runs out, the batch
        shrinks and its requests run again.
        """
        inbox: deque[Chunk] = deque()
        pending: dict[int, tuple[int, Request, list[Completion]]] = {}  # by handle; the last are the finished samples
        retries: deque[tuple[int, Request]] = deque()
        places, given, exhausted = itertools.count(), iter(requests), False
        try:
            while pending or retries or not exhausted:
                while retries or (self._loop.queue_is_short and not exhausted):
                    place, request = retries.popleft() if retries else (None, next(given, False))
                    if not isinstance(request, Request | Completion):
                        exhausted = request is False
                        break
                    place = next(places) if place is None else place
                    if isinstance(request, Completion):
                        yield place, [request]
                        continue
                    try:
                        handle = self.submit(request)
                    except RequestError as error:
                        yield place, [Completion(id=request.id, metadata=request.metadata, error=error)]
                    else:
                        self._inboxes[handle], pending[handle] = inbox, (place, request, [])
                if pending or not exhausted:
                    self._deliver(self._loop.step())
                while inbox:
                    chunk = inbox.popleft()
                    place, request, finished = pending[chunk.handle]
                    finished += filter(None, [chunk.completion])
                    if len(finished) == request.n:
                        del pending[chunk.handle], self._inboxes[chunk.handle]
                        if self._loop.seats.should_retry(chunk.error):
                            retries.append((place, request))
                        else:
                            yield place, samples_or_failure(finished)
        finally:
            for handle in pending:
                self._withdraw(handle)


def _settings(
    device: Any, dtype: Any, backend: Any, max_batch: Any, memory: Any, allow_paths: bool, graphs: bool
) -> loading.Settings:
    device = loading.choose_device(device)
    try:
        load_backend(backend, device)
    except ValueError as error:
        raise TiltError(str(error)) from None
    rows = DEFAULT_MAX_BATCH[device.type] if max_batch is None else checks.integer("max_batch", max_batch, 1)
    memory = None if memory is None else loading.parse_memory(memory)
    return loading.Settings(device, loading.choose_dtype(dtype, device), backend, rows, memory, allow_paths, graphs)


def samples_or_failure(completions: Iterable[Completion]) -> list[Completion]:
    """One request's samples in order or, if it failed, that alone."""
    done = sorted(completions, key=lambda completion: completion.index)
    return [completion for completion in done if completion.error][:1] or done


def settled(completions: list[Completion], requests: int, lone: bool) -> list[Completion]:
    """A lone prompt's failure is raised, and those of a list are logged."""
    failed = [(completion.id, completion.error) for completion in completions if completion.error]
    if failed and lone:
        raise failed[0][1]
    if failed:
        message = "%d of %d requests failed; the first, %r: %s"
        logging.getLogger("tiltlm").warning(message, len(failed), requests, *failed[0])
    return completions


def lone_request(prompt: Any, fields: dict[str, Any]) -> Request:
    requests, lone = as_requests(prompt, fields)
    if not lone:
        checks.refuse("prompt", "one prompt", prompt)
    return requests[0]


def as_requests(prompts: Any, fields: dict[str, Any]) -> tuple[list[Request], bool]:
    """The requests, each with an id, and whether they came as one prompt rather than as a list."""
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | dict):
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    lone = not isinstance(prompts, list) or (bool(prompts) and isinstance(prompts[0], numbers.Integral))
    prompts = [prompts] if lone else prompts
    if fields and prompts and all(isinstance(prompt, Request) for prompt in prompts):
        name = next(iter(fields))
        raise RequestError(name, f"{name} applies only to plain prompts; set it on the Request")
    requests = []
    for place, prompt in enumerate(prompts):
        if not isinstance(prompt, Request):
            prompt = Request.from_dict(fields if prompt is None else {**fields, "prompt": prompt})
        requests.append(dataclasses.replace(prompt, id=place) if prompt.id is None else prompt)
    return requests, lone
