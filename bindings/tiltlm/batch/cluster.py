"""Runs a job's tasks on Ray actors. The driver alone reads the input and the assets, and writes the output."""

import contextlib
import functools
import itertools
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

from tiltlm.batch.identity import named_assets
from tiltlm.batch.job import Controls, Fit, check_controls
from tiltlm.batch.tasks import Record, Task, as_request
from tiltlm.engine import Engine, completed
from tiltlm.engine_args import DEFAULT_MAX_BATCH
from tiltlm.plugins import import_plugin
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.models.loader.pretrained import load_tokenizer
from tiltlm_engine.outputs import Completion
from tiltlm_engine.requests.request import Request
from tiltlm_engine.text.vocabulary import Vocabulary

RETRIES = 8  # of a block whose worker died
BATCHES_A_BLOCK = 4  # a block's records come back together
CORES_A_WORKER = 4
KEPT_ASSETS = 64
References = dict[tuple[str, str], Any]  # by kind and path: to the loaded asset, or to why there is none


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    own = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise TiltError(f"cannot use Ray at {address}: {error}") from None
    try:
        yield
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), TiltError):  # raised on a worker
            raise cause from None
        raise TiltError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


class Cluster:
    def __init__(self, options: Mapping[str, Any], plugins: list[str], workers: int | None) -> None:
        """`options` are `Engine`'s."""
        model = options["model"]
        self._options = {**options, "model": os.path.abspath(model) if os.path.isdir(model) else model}
        self._plugins = {name: Path(name).read_bytes() if name.endswith(".py") else None for name in plugins}
        self._workers, self._resources = _sizes(workers, options["device"])
        rows = options["max_batch"] or DEFAULT_MAX_BATCH["cuda" if self._resources["num_gpus"] else "cpu"]
        self._block_rows = BATCHES_A_BLOCK * rows
        self._shipped = functools.lru_cache(KEPT_ASSETS)(self._put)

    def settle(self, controls: Controls, fit: Fit) -> tuple[str, Controls]:
        worker = self._start_worker()
        dtype, controls = ray.get(worker.settle.remote(controls, fit, self._references([controls])))
        ray.kill(worker)
        self._options["dtype"] = dtype  # so that unlike workers, and restarted ones, all use one
        return dtype, controls

    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]:
        blocks = self._blocks(filter(None, tasks))
        first = list(itertools.islice(blocks, self._workers))
        blocks, workers = itertools.chain(first, blocks), [self._start_worker() for _ in first]
        # A worker gets its first block once it has started, so none waits on a worker that Ray cannot place.
        calls: dict[Any, tuple[Any, list[Task]]] = {own.run.remote("[]", {}): (own, []) for own in workers}
        upcoming = next(blocks, None)
        while upcoming or any(block for _, block in calls.values()):
            [call], _ = ray.wait(list(calls))
            (worker, block), records = calls.pop(call), json.loads(ray.get(call))
            if upcoming:
                fields = [{} if task.fault else task.fields for task in upcoming]  # a faulty row is not run
                assets = self._references(own.get("controls") for own in fields)
                calls[worker.run.remote(json.dumps(fields), assets)] = worker, upcoming
            for task, made in zip(block, records, strict=True):
                yield task, [{"error": task.fault.to_dict()}] if task.fault else made
            upcoming = next(blocks, None)

    def _blocks(self, tasks: Iterator[Task]) -> Iterator[list[Task]]:
        """The last rows are spread evenly over the workers."""
        while window := list(itertools.islice(tasks, self._block_rows * self._workers)):
            size = -(-len(window) // self._workers)
            yield from (window[start : start + size] for start in range(0, len(window), size))

    def _start_worker(self) -> Any:
        actor = ray.remote(max_restarts=-1, max_task_retries=RETRIES, **self._resources)(BlockWorker)
        return actor.remote(self._options, self._plugins)

    def _references(self, controls_of_rows: Iterable[Any]) -> References:
        named = {(kind, control[kind]) for controls in controls_of_rows for control, kind in named_assets(controls)}
        return {key: self._shipped(*key) for key in named}

    def _put(self, kind: str, path: str) -> Any:
        try:
            return ray.put(self._assets.find(kind, path))
        except RequestError as error:
            return ray.put(error.message)

    @functools.cached_property
    def _assets(self) -> Assets:
        return Assets(Vocabulary(load_tokenizer(self._options["model"], self._options["revision"])))


class BlockWorker:
    """The actor. It may share no file system with the driver."""

    def __init__(self, options: dict[str, Any], plugins: dict[str, bytes | None]) -> None:
        """`plugins` has each file's source; a module must be installed on the worker."""
        self._options, self._plugins, self._fetch = options, plugins, functools.lru_cache(KEPT_ASSETS)(ray.get)

    @functools.cached_property
    def _engine(self) -> Engine:
        """Loaded in the first call, since Ray reports an error in `__init__` only as the actor's death."""
        for name, source in self._plugins.items():
            with tempfile.TemporaryDirectory() as folder:
                (copy := Path(folder) / Path(name).name).write_bytes(source or b"")
                import_plugin(name if source is None else str(copy))
        return Engine(**self._options, allow_paths=False)

    def settle(self, controls: Controls, fit: Fit, assets: References) -> tuple[str, Controls]:
        """As `Local.settle`."""
        controls = fit(controls, self._engine)
        self._load_assets(loaded := [dict(control) for control in controls], assets)
        check_controls(self._engine, loaded)
        return str(self._engine.dtype).removeprefix("torch."), controls

    def run(self, block: str, assets: References) -> str:
        """From a JSON array of requests to one of their records."""
        done = sorted(completed(self._engine, (self._request(fields, assets) for fields in json.loads(block))))
        return json.dumps([[completion.to_dict() for completion in own] for _, own in done])

    def _load_assets(self, controls: Any, assets: References) -> None:
        """Puts each in place of its path."""
        for control, kind in named_assets(controls):
            control[kind] = self._fetch(assets[kind, control[kind]])
            if isinstance(control[kind], str):
                raise RequestError(kind, control[kind])

    def _request(self, fields: dict[str, Any], assets: References) -> Request | Completion:
        if isinstance(request := as_request(fields), Completion) or not any(named_assets(fields.get("controls"))):
            return request
        try:
            self._load_assets(fields["controls"], assets)
        except RequestError as error:
            return as_request(fields, error)
        return as_request(fields)


def _sizes(workers: int | None, device: str | None) -> tuple[int, dict[str, Any]]:
    """The number of workers, and what each takes."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, cores = (int(sum(node.get(name, 0) for node in nodes)) for name in ("GPU", "CPU"))
    if device not in (None, "cpu", "cuda") or (device == "cuda" and not gpus):
        raise TiltError(f"with --ray, device must be cpu or cuda, not {device!r}; the cluster has {gpus} GPUs")
    if gpus and device != "cpu":
        return workers or gpus, {"num_gpus": 1, "num_cpus": 0}
    smallest = int(min((node["CPU"] for node in nodes if node.get("CPU")), default=1))
    workers = workers or max(cores // min(CORES_A_WORKER, smallest), 1)
    return workers, {"num_gpus": 0, "num_cpus": max(min(cores // workers, smallest), 1)}
