"""`Engine`: the synchronous Python API, and the loops that run many requests through it."""

import itertools
import logging
import math
import numbers
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from torch import Tensor

from tiltlm.args import DEFAULT_MAX_BATCH, EngineArgs
from tiltlm.warmup import warm_up
from tiltlm_engine.assets.registry import CorpusSource, HeadSource, LexiconSource, VectorSource
from tiltlm_engine.assets.vectors import Vector
from tiltlm_engine.base.config import KV_CACHE_DTYPES, EngineConfig, choose_device, choose_dtype, parse_memory
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.fields import Text, check, from_mapping, refuse
from tiltlm_engine.core import Core
from tiltlm_engine.models.loader import pretrained
from tiltlm_engine.outputs import Chunk, Completion, Stats
from tiltlm_engine.requests.prompt_states import Pool
from tiltlm_engine.requests.request import Request, ServingLimits, copy_request, hidden_states_request
from tiltlm_kernels.backends import backend_name, load_backend
from tiltlm_kernels.huge_pages import trim_heap

MAX_STATES_BYTES = 4 << 30  # of one call's hidden states
Prompt = str | Sequence[int] | Request


class Engine:
    """A model with its KV cache and request queue. Thread-safe: steps from several threads run one at a time."""

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None, **options: Any) -> None:
        """Loads `model`, a name on Hugging Face, a folder, or a GGUF file as `x.gguf` or `repo:x.gguf`.

        `revision` is a commit, a tag or a branch on Hugging Face. `options` are those of `EngineArgs`, such as `dtype`.
        """
        args, revision = from_mapping(EngineArgs, options), check("revision", revision, Text | None)
        config = _engine_config(args)
        loaded = pretrained.load_for_engine(model, config, revision)
        self._init_core(loaded, pretrained.load_tokenizer(model, revision), config, args.warm_up)
        trim_heap()  # of what parsing the tokenizer and converting the weights left behind

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any, **options: Any) -> Self:
        """Wraps a loaded transformers model, by default on its device and in its dtype. It is never modified."""
        args = from_mapping(EngineArgs, options)
        config = _engine_config(replace(args, device=args.device or model.device, dtype=args.dtype or model.dtype))
        engine = cls.__new__(cls)
        engine._init_core(model, tokenizer, config, args.warm_up)  # noqa: SLF001
        return engine

    def _init_core(self, model: Any, tokenizer: Any, config: EngineConfig, needs_warm_up: bool) -> None:
        """Builds the core, which schedules and runs requests. On a GPU, it may also compile kernels in advance."""
        self.tokenizer, self.device, self.dtype = tokenizer, config.device, config.dtype
        self._core: Core | None = Core(model, tokenizer, config)
        self.fast_path = self._core.runner.model is not None  # tiltlm's own forward pass runs, and not transformers'
        if traits := self._core.assets.traits:
            traits.fit = partial(_fit_trait, weakref.proxy(self))  # weak, so that a dropped engine is freed at once
        self._outbox = self._core.outbox  # the output chunks that `step` has yet to return
        if needs_warm_up and (config.device.type, config.backend) == ("cuda", "triton"):
            warm_up(self._core)

    def generate(self, prompts: Prompt | Iterable[Prompt] | None = None, **fields: Any) -> list[Completion]:
        """Returns every prompt's completions, in order. `fields` are `Request`'s, for prompts that are not one.

        A single prompt that fails raises `RequestError`. In a list, it gives one `Completion` with `error` set.
        """
        requests, is_single = build_requests(prompts, fields)
        completions = [completion for _, group in sorted(iter_completions(self, requests)) for completion in group]
        return report_errors(completions, len(requests), is_single)

    def stream(self, prompt: Prompt | None = None, **fields: Any) -> Generator[Chunk, None, None]:
        """Yields one prompt's chunks as they come. Leaving the loop cancels it, and a failure raises `RequestError`."""
        return self._stream(single_request(prompt, fields))

    def hidden_states(
        self, texts: Iterable[Any], layers: Sequence[int] | None = None, pool: Pool = None
    ) -> list[Tensor]:
        """Returns these blocks' outputs for each text, as float32 [layers, tokens, width] on the CPU.

        A text may also be token ids or a chat's turns. With `pool`, "mean" or "last", each result is [layers, width].
        """
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            refuse("texts", "a list of texts", texts)
        core, outbox = core_of(self), list[Chunk]()
        requests = [core.prepare(hidden_states_request(text)) for text in texts]
        states = [core.read_hidden_states(request, layers, pool) for request in requests]
        check_states_size([x.shape for x in states])
        try:
            for request in requests:
                core.add_request(request, outbox, streams=False)
            while len(outbox) < len(requests):
                core_of(self).step()
        finally:
            core.cancel_all(outbox)
        if error := next((chunk.error for chunk in outbox if chunk.error), None):
            raise error
        return [x.result() for x in states]

    def register(
        self, name: str, asset: CorpusSource | HeadSource | LexiconSource | VectorSource, *, kind: str | None = None
    ) -> None:
        """Lets requests name a corpus, head, lexicon or vector: a loaded one, or a path or trait that is read now.

        With `kind="classifier"`, it loads a text classifier from Hugging Face or a folder, for `Verify`.
        """
        if kind == "classifier":
            core_of(self).classifiers.register(name, asset)
        else:
            core_of(self).assets.register(name, asset, kind)

    def submit(self, request: Request) -> int:
        """Queues a request and returns its handle, or raises `RequestError`."""
        if not isinstance(request, Request):
            raise TypeError(f"submit takes a Request, not {type(request).__name__}")
        prepared = core_of(self).prepare(request)
        core_of(self).add_request(prepared, self._outbox, streams=True)
        return prepared.handle

    @property
    def has_work(self) -> bool:
        """Whether `step` still has anything to run or to deliver."""
        return ((core := self._core) is not None and core.has_work) or bool(self._outbox)

    def step(self) -> list[Chunk]:
        """Advances every running sequence, and returns the new chunks of the requests that came through `submit`."""
        if self._core or not self._outbox:  # a closed engine delivers its last chunks, and then raises
            core_of(self).step()
        chunks, self._outbox[:] = self._outbox[:], []  # atomic under the GIL, so no other thread's chunk is lost
        return chunks

    def cancel(self, handle: int) -> None:
        """Frees the request's KV cache, at once or as a running step ends. The next step returns its last chunks."""
        if core := self._core:
            core.cancel(handle)

    def stats(self) -> Stats:
        """Returns the current queue length, KV cache usage and token counts."""
        return core_of(self).stats()

    def close(self) -> None:
        """Cancels every request, and releases the weights and the KV cache."""
        if core := self._core:
            core.cancel_all()
        self._core = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stream(self, request: Request) -> Generator[Chunk, None, None]:
        """Steps the engine and yields this request's output chunks. Closing the generator cancels the request."""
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
    """Returns the engine's core, or raises if it is closed. Internal to this package."""
    if (core := engine._core) is None:  # noqa: SLF001
        raise TiltError("the engine is closed")
    return core


def iter_completions(
    engine: Engine, requests: Iterable[Request | Completion | None]
) -> Iterator[tuple[int, list[Completion]]]:
    """Runs requests, and yields each one's input index and completions as it finishes.

    Input is read only while the queue has room. A failed `Completion` passes through, and None means "no input yet".
    """
    core, outbox = core_of(engine), list[Chunk]()
    pending: dict[int, tuple[int, int, list[Completion]]] = {}  # by handle: input index, n, finished completions
    indices, inputs, exhausted = itertools.count(), iter(requests), False
    try:
        while pending or not exhausted:
            while not exhausted and (core_of(engine).queue_is_short or not pending):
                request = next(inputs, False)
                if isinstance(request, Completion):
                    yield next(indices), [request]
                elif not isinstance(request, Request):
                    exhausted = request is False
                    break
                else:
                    try:
                        prepared = core.prepare(request)
                    except RequestError as error:
                        yield next(indices), [Completion(id=request.id, metadata=request.metadata, error=error)]
                    else:
                        pending[prepared.handle] = next(indices), request.n, []
                        core.add_request(prepared, outbox, streams=False)
            if not outbox and (pending or not exhausted):
                core_of(engine).step()
            chunks, outbox[:] = outbox[:], []
            for chunk in chunks:
                index, n, finished = pending[chunk.handle]
                finished += filter(None, [chunk.completion])
                if len(finished) == n:
                    del pending[chunk.handle]
                    yield index, sort_completions(finished)
    finally:
        if pending:
            core.cancel_all(outbox)


def check_states_size(shapes: Iterable[Sequence[int]]) -> None:
    if (size := 4 * sum(map(math.prod, shapes))) > MAX_STATES_BYTES:
        message = f"the states would take {size:,} bytes, and the limit is {MAX_STATES_BYTES:,}"
        raise RequestError("texts", f"{message}; ask for fewer texts or layers at a time, or set pool")


def generate_all(
    engine: Engine, requests: Iterable[Request], on_finish: Callable[[], object] = lambda: None
) -> list[Completion]:
    """Returns all completions in input order, or raises the first error. Calls `on_finish` after each request."""
    by_index = {}
    for index, completions in iter_completions(engine, requests):
        if completions[0].error:
            raise completions[0].error
        by_index[index] = completions
        on_finish()
    return [completion for index in sorted(by_index) for completion in by_index[index]]


def _fit_trait(engine: Engine, trait: str) -> Vector:
    from tiltlm.training.traits import fit_trait  # which imports this module

    return fit_trait(engine, trait)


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
        args.speculate,
        KV_CACHE_DTYPES[args.kv_cache_dtype] if args.kv_cache_dtype else None,
    )


def sort_completions(completions: Iterable[Completion]) -> list[Completion]:
    """Returns one request's completions by index or, if any has an error, only the first of those."""
    ordered = sorted(completions, key=lambda completion: completion.index)
    return [completion for completion in ordered if completion.error][:1] or ordered


def report_errors(completions: list[Completion], num_requests: int, is_single: bool) -> list[Completion]:
    """Raises a single prompt's error, or logs the errors of a list of prompts. Returns `completions`."""
    failed = [(completion.id, completion.error) for completion in completions if completion.error]
    if failed and is_single:
        raise failed[0][1]
    if failed:
        message = "%d of %d requests failed; the first, %r: %s"
        logging.getLogger("tiltlm").warning(message, len(failed), num_requests, *failed[0])
    return completions


def single_request(prompt: Any, fields: dict[str, Any]) -> Request:
    requests, is_single = build_requests(prompt, fields)
    if not is_single:
        refuse("prompt", "one prompt", prompt)
    return requests[0]


def build_requests(prompts: Any, fields: dict[str, Any]) -> tuple[list[Request], bool]:
    """Returns a request with an id for each prompt, and whether `prompts` was one prompt rather than a list."""
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | dict):
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    is_single = not isinstance(prompts, list) or (bool(prompts) and isinstance(prompts[0], numbers.Integral))
    prompts = [prompts] if is_single else prompts
    if fields and prompts and all(isinstance(prompt, Request) for prompt in prompts):
        name = next(iter(fields))
        raise RequestError(name, f"{name} applies only to plain prompts; set it on the Request")
    requests = []
    template = None  # the first plain prompt's request, copied for the others so that `fields` are validated once
    for index, prompt in enumerate(prompts):
        request, new_prompt = prompt, None
        if template and not isinstance(prompt, Request | None):
            request, new_prompt = template, prompt
        elif not isinstance(prompt, Request):
            request = Request.from_dict(fields if prompt is None else {**fields, "prompt": prompt})
            template = None if prompt is None else request
        requests.append(copy_request(request, index if request.id is None else request.id, new_prompt))
    return requests, is_single
