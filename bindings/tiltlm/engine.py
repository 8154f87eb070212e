"""The Python API."""

import itertools
import logging
import numbers
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from tiltlm.engine_args import DEFAULT_MAX_BATCH, EngineArgs
from tiltlm.warming import warm_up as warm
from tiltlm_engine.assets.registry import CorpusSource, HeadSource, LexiconSource, VectorSource
from tiltlm_engine.base.config import EngineConfig, choose_device, choose_dtype, parse_memory
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.fields import Text, check, from_mapping, refuse
from tiltlm_engine.core import Core
from tiltlm_engine.models.loader import pretrained
from tiltlm_engine.outputs import Chunk, Completion, Stats
from tiltlm_engine.requests.request import Request, ServingLimits, variant
from tiltlm_kernels.backends import backend_name, load_backend

Prompt = str | Sequence[int] | Request


class Engine:
    """A model with its cache and its queue. Calls from several threads take turns at its steps."""

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None, **options: Any) -> None:
        """Load `model`, a name on Hugging Face or a folder. `revision` is a commit, a tag or a branch there.

        `options` are those of `EngineArgs`, such as `device`, `dtype` and `weights`.
        """
        args, revision = from_mapping(EngineArgs, options), check("revision", revision, Text | None)
        config = _engine_config(args)
        if args.weights:
            loaded = pretrained.load_lazily(model, config.dtype, revision)
        else:
            loaded = pretrained.load_model(model, config.dtype, False, revision)
        self._start(loaded, pretrained.load_tokenizer(model, revision), config, args.warm_up)

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any, **options: Any) -> Self:
        """Run a loaded transformers model, by default on its own device and in its own dtype. It is never altered."""
        args = from_mapping(EngineArgs, options)
        config = _engine_config(replace(args, device=args.device or model.device, dtype=args.dtype or model.dtype))
        engine = cls.__new__(cls)
        engine._start(model, tokenizer, config, args.warm_up)  # noqa: SLF001
        return engine

    def _start(self, model: Any, tokenizer: Any, config: EngineConfig, warms: bool) -> None:
        self.tokenizer, self.device, self.dtype = tokenizer, config.device, config.dtype
        self._core: Core | None = Core(model, tokenizer, config)
        self.fast_path, self._for_host = self._core.runner.model is not None, self._core.outbox
        if warms and (config.device.type, config.backend) == ("cuda", "triton"):
            warm(self._core)

    def generate(self, prompts: Prompt | Iterable[Prompt] | None = None, **fields: Any) -> list[Completion]:
        """Every sample of every prompt, in order. `fields` are those of `Request`, for prompts that are not one.

        A lone prompt that fails raises `RequestError`. In a list, it gives one `Completion` with `error` set.
        """
        requests, lone = as_requests(prompts, fields)
        completions = [completion for _, done in sorted(completed(self, requests)) for completion in done]
        return settled(completions, len(requests), lone)

    def stream(self, prompt: Prompt | None = None, **fields: Any) -> Generator[Chunk, None, None]:
        """One prompt's chunks as they come. Leaving the loop cancels it; a failure raises `RequestError`."""
        return self._stream(lone_request(prompt, fields))

    def register(
        self, name: str, asset: CorpusSource | HeadSource | LexiconSource | VectorSource, *, kind: str | None = None
    ) -> None:
        """Let requests name a corpus, head, lexicon or vector: a loaded one, or a path that is read now."""
        core_of(self).assets.register(name, asset, kind)

    def submit(self, request: Request) -> int:
        """Queue a request and give its handle, or raise `RequestError`."""
        if not isinstance(request, Request):
            raise TypeError(f"submit takes a Request, not {type(request).__name__}")
        prepared = core_of(self).prepare(request)
        core_of(self).add_request(prepared, self._for_host, streams=True)
        return prepared.handle

    @property
    def has_work(self) -> bool:
        """Whether `step` still has anything to run or to deliver."""
        return ((core := self._core) is not None and core.has_work) or bool(self._for_host)

    def step(self) -> list[Chunk]:
        """Advance every running row, and give the new chunks of the requests that came through `submit`."""
        if self._core or not self._for_host:
            core_of(self).step()
        chunks, self._for_host[:] = self._for_host[:], []  # with no call between, so that no thread adds one unseen
        return chunks

    def cancel(self, handle: int) -> None:
        """Free the request's cache, at once or as a running step ends. The next step gives its last chunks."""
        if core := self._core:
            core.cancel(handle)

    def stats(self) -> Stats:
        """The queue, the cache and the token counts, as they are now."""
        return core_of(self).stats()

    def close(self) -> None:
        """Cancel every request, and let go of the weights and the cache."""
        if core := self._core:
            core.cancel_all()
        self._core = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stream(self, request: Request) -> Generator[Chunk, None, None]:
        prepared, outbox = core_of(self).prepare(request, ServingLimits(streamed=True)), list[Chunk]()
        try:
            core_of(self).add_request(prepared, outbox, streams=True)
            while prepared.num_unfinished or outbox:
                if not outbox:
                    core_of(self).step()
                chunks, outbox[:] = outbox[:], []
                for chunk in chunks:
                    if chunk.error:
                        raise chunk.error
                    yield chunk
        finally:
            self.cancel(prepared.handle)


def core_of(engine: Engine) -> Core:
    """For the other parts of this package. It is not public."""
    if (core := engine._core) is None:  # noqa: SLF001
        raise TiltError("the engine is closed")
    return core


def completed(
    engine: Engine, requests: Iterable[Request | Completion | None]
) -> Iterator[tuple[int, list[Completion]]]:
    """Each request's place and results as it ends. Input is read as there is room.

    A failure passes through, and None means that the input has nothing yet.
    """
    core, outbox = core_of(engine), list[Chunk]()
    pending: dict[int, tuple[int, int, list[Completion]]] = {}  # by handle: its place, its n, and the finished samples
    places, given, exhausted = itertools.count(), iter(requests), False
    try:
        while pending or not exhausted:
            while not exhausted and (core_of(engine).queue_is_short or not pending):
                request = next(given, False)
                if isinstance(request, Completion):
                    yield next(places), [request]
                elif not isinstance(request, Request):
                    exhausted = request is False
                    break
                else:
                    try:
                        prepared = core.prepare(request)
                    except RequestError as error:
                        yield next(places), [Completion(id=request.id, metadata=request.metadata, error=error)]
                    else:
                        pending[prepared.handle] = next(places), request.n, []
                        core.add_request(prepared, outbox, streams=False)
            if not outbox and (pending or not exhausted):
                core_of(engine).step()
            chunks, outbox[:] = outbox[:], []
            for chunk in chunks:
                place, n, finished = pending[chunk.handle]
                finished += filter(None, [chunk.completion])
                if len(finished) == n:
                    del pending[chunk.handle]
                    yield place, samples_or_failure(finished)
    finally:
        if pending:
            core.cancel_all(outbox)


def all_samples(
    engine: Engine, requests: Iterable[Request], advance: Callable[[], object] = lambda: None
) -> list[Completion]:
    """In order. The first failure is raised at once, and `advance` is called as each request ends."""
    ended = {}
    for place, samples in completed(engine, requests):
        if samples[0].error:
            raise samples[0].error
        ended[place] = samples
        advance()
    return [sample for place in sorted(ended) for sample in ended[place]]


def _engine_config(args: EngineArgs) -> EngineConfig:
    device = choose_device(args.device)
    try:
        load_backend(args.backend, device)
    except ValueError as error:
        raise TiltError(str(error)) from None
    return EngineConfig(
        device,
        choose_dtype(args.dtype, device),
        backend_name(args.backend, device),
        args.max_batch or DEFAULT_MAX_BATCH[device.type],
        None if args.cache_memory is None else parse_memory(args.cache_memory),
        args.allow_paths,
        args.cuda_graphs,
        args.prefix_cache,
        args.weights,
    )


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
        refuse("prompt", "one prompt", prompt)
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
    requests, first = [], None
    for place, prompt in enumerate(prompts):
        request, text = prompt, None
        if first and not isinstance(prompt, Request | None):
            request, text = first, prompt
        elif not isinstance(prompt, Request):
            request = Request.from_dict(fields if prompt is None else {**fields, "prompt": prompt})
            first = None if prompt is None else request
        requests.append(variant(request, place if request.id is None else request.id, text))
    return requests, lone
