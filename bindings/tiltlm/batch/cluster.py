"""Runs a batch job on Ray actors. Only the driver opens the input, output and assets (corpora, vectors, etc.)."""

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

from tiltlm.args import DEFAULT_MAX_BATCH
from tiltlm.batch.digests import asset_references, copy_control, load_traits
from tiltlm.batch.job import AdaptControls, Controls, check_controls
from tiltlm.batch.tasks import Record, Task, as_request
from tiltlm.engine import Engine, core_of, iter_completions
from tiltlm.plugins import import_plugin
from tiltlm.presets import Preset, asset_finder
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.models.loader.pretrained import load_tokenizer
from tiltlm_engine.outputs import Completion
from tiltlm_engine.requests.request import Request
from tiltlm_engine.text.vocabulary import Vocabulary

MAX_RETRIES = 8  # for a block of tasks whose worker died
BATCHES_PER_BLOCK = 4  # a block's records come back together
CORES_PER_WORKER = 4
ASSET_CACHE_SIZE = 64
AssetRefs = dict[tuple[str, str], Any]  # (kind, path) -> ObjectRef of the asset, or of its error message


@contextlib.contextmanager
def ray_session(address: str) -> Iterator[None]:
    """Connects to Ray inside the `with` block, and turns Ray's errors into `TiltError`."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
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


class RayRunner:
    def __init__(self, options: Mapping[str, Any], plugins: list[str], num_workers: int | None) -> None:
        """Sizes the pool of workers, and reads the plug-in files to send them. `options` are `Engine`'s arguments."""
        model = options["model"]
        self._options = {**options, "model": os.path.abspath(model) if os.path.exists(model) else model}
        self._plugins = {name: Path(name).read_bytes() if name.endswith(".py") else None for name in plugins}
        self._num_workers, self._resources = _plan_workers(num_workers, options["device"])
        max_batch = options["max_batch"] or DEFAULT_MAX_BATCH["cuda" if self._resources["num_gpus"] else "cpu"]
        self._block_rows = BATCHES_PER_BLOCK * max_batch
        self._workers: list[Any] = []  # kept for the next `run`
        self._asset_ref = functools.lru_cache(ASSET_CACHE_SIZE)(self._put_asset)

    def resolve_defaults(self, controls: Controls, adapt: AdaptControls, preset: Preset) -> tuple[str, Controls]:
        """Returns the model's dtype and the default controls adapted to it, from a temporary worker."""
        if any(asset_references(preset.controls)):
            preset = preset.with_assets(asset_finder(self._assets, None))
        worker, assets = self._start_worker(), self._asset_refs([controls])
        dtype, controls = ray.get(worker.resolve_defaults.remote(controls, adapt, preset, assets))
        ray.kill(worker)
        self._options["dtype"] = dtype  # pinned, so that all workers agree, on any hardware and after a restart
        return dtype, controls

    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]:
        """Hands a block of tasks to each idle worker, and yields each task with its records as blocks finish."""
        blocks = self._split_into_blocks(filter(None, tasks))
        first_blocks = list(itertools.islice(blocks, self._num_workers))
        self._workers += [self._start_worker() for _ in first_blocks[len(self._workers) :]]
        blocks, workers = itertools.chain(first_blocks, blocks), self._workers
        # A worker gets its first block once it has started, so none waits on a worker that Ray cannot place.
        calls: dict[Any, tuple[Any, list[Task]]] = {worker.run.remote("[]", {}): (worker, []) for worker in workers}
        next_block = next(blocks, None)
        while next_block or any(block for _, block in calls.values()):
            [call], _ = ray.wait(list(calls))
            (worker, block), records = calls.pop(call), json.loads(ray.get(call))
            if next_block:
                fields = [{} if task.error else task.fields for task in next_block]  # an invalid row is not run
                assets = self._asset_refs(row.get("controls") for row in fields)
                calls[worker.run.remote(json.dumps(fields), assets)] = worker, next_block
            for task, task_records in zip(block, records, strict=True):
                yield task, [{"error": task.error.to_dict()}] if task.error else task_records
            next_block = next(blocks, None)

    def _split_into_blocks(self, tasks: Iterator[Task]) -> Iterator[list[Task]]:
        """Yields blocks of `_block_rows` tasks. The last ones are smaller, so that every worker gets a share."""
        while window := list(itertools.islice(tasks, self._block_rows * self._num_workers)):
            size = -(-len(window) // self._num_workers)
            yield from (window[start : start + size] for start in range(0, len(window), size))

    def _start_worker(self) -> Any:
        actor = ray.remote(max_restarts=-1, max_task_retries=MAX_RETRIES, **self._resources)(BlockWorker)
        return actor.remote(self._options, self._plugins)

    def _asset_refs(self, controls_per_row: Iterable[Any]) -> AssetRefs:
        """Returns an object store reference for each asset file that these rows' controls name."""
        keys = {(kind, control[kind]) for controls in controls_per_row for control, kind in asset_references(controls)}
        return {key: self._asset_ref(*key) for key in keys}

    def _put_asset(self, kind: str, path: str) -> Any:
        """Loads an asset file into Ray's object store. On failure it stores the message, for the worker to raise."""
        if kind == "classifier":  # each worker loads it, as it does the model
            return ray.put(os.path.abspath(path) if os.path.exists(path) else path)
        try:
            return ray.put(self._assets.find(kind, path))
        except RequestError as error:
            return ray.put(error.message)

    @functools.cached_property
    def _assets(self) -> Assets:
        """The driver's loader of asset files. It needs only the tokenizer, so the driver loads no model."""
        return Assets(Vocabulary(load_tokenizer(self._options["model"], self._options["revision"])))


class BlockWorker:
    """The Ray actor that holds an engine. It may share no file system with the driver."""

    def __init__(self, options: dict[str, Any], plugins: dict[str, bytes | None]) -> None:
        """Stores the actor's `Engine` arguments, and each plug-in file's source (None for an installed module)."""
        self._options, self._plugins, self._ray_get = options, plugins, functools.lru_cache(ASSET_CACHE_SIZE)(ray.get)

    @functools.cached_property
    def _engine(self) -> Engine:
        """Loads the plug-ins and the model on first use: Ray reports an error in `__init__` only as a dead actor."""
        for name, source in self._plugins.items():
            with tempfile.TemporaryDirectory() as folder:
                (copy := Path(folder) / Path(name).name).write_bytes(source or b"")
                import_plugin(name if source is None else str(copy))
        return Engine(**self._options, allow_paths=False)

    def resolve_defaults(
        self, controls: Controls, adapt: AdaptControls, preset: Preset, assets: AssetRefs
    ) -> tuple[str, Controls]:
        """Returns the model's dtype and the default controls adapted to it. Raises if they or the preset fail."""
        preset, controls = preset.checked(self._engine), adapt(controls, self._engine)
        self._load_assets(loaded := list(map(copy_control, controls)), assets)
        check_controls(self._engine, loaded, preset)
        return str(self._engine.dtype).removeprefix("torch."), controls

    def run(self, block: str, assets: AssetRefs) -> str:
        """Runs a JSON array of requests, and returns a JSON array with each request's records, in the same order."""
        requests = (self._build_request(fields, assets) for fields in json.loads(block))
        results = sorted(iter_completions(self._engine, requests))
        return json.dumps([[completion.to_dict() for completion in completions] for _, completions in results])

    def _load_assets(self, controls: Any, assets: AssetRefs) -> None:
        """Replaces each asset path in `controls` with the asset that the driver loaded, or raises its error."""
        for control, kind in asset_references(controls):
            control[kind] = self._ray_get(assets[kind, control[kind]])
            if kind == "classifier":
                control[kind] = core_of(self._engine).classifiers.find(control[kind], may_load=True)
            elif isinstance(control[kind], str):
                raise RequestError(kind, control[kind])

    def _build_request(self, fields: dict[str, Any], assets: AssetRefs) -> Request | Completion:
        """Returns the request with its asset paths replaced by the assets, or a failed completion if it is invalid."""
        if isinstance(request := as_request(fields), Completion):
            return request
        try:
            load_traits(request.controls, core_of(self._engine).assets)
            if not any(asset_references(fields.get("controls"))):
                return request
            self._load_assets(fields["controls"], assets)
        except RequestError as error:
            return as_request(fields, error)
        return as_request(fields)


def _plan_workers(workers: int | None, device: str | None) -> tuple[int, dict[str, Any]]:
    """Returns the number of workers, and the Ray resources that each reserves."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, cores = (int(sum(node.get(name, 0) for node in nodes)) for name in ("GPU", "CPU"))
    if device not in (None, "cpu", "cuda") or (device == "cuda" and not gpus):
        raise TiltError(f"with --ray, device must be cpu or cuda, not {device!r}; the cluster has {gpus} GPUs")
    if gpus and device != "cpu":
        return workers or gpus, {"num_gpus": 1, "num_cpus": 0}
    smallest = int(min((node["CPU"] for node in nodes if node.get("CPU")), default=1))
    workers = workers or max(cores // min(CORES_PER_WORKER, smallest), 1)
    return workers, {"num_gpus": 0, "num_cpus": max(min(cores // workers, smallest), 1)}
