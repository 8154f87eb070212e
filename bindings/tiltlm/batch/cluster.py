"""Runs a job's tasks on Ray Data. The driver alone reads the input and the assets, and writes the output."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import ray

from tiltlm.batch.block_worker import Attempts, BlockWorker, Shipment, settle_on_worker
from tiltlm.batch.identity import named_assets
from tiltlm.batch.local import Controls, Fit
from tiltlm.batch.tasks import Record, Task
from tiltlm.engine import DEFAULT_MAX_BATCH
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.models.loading import load_tokenizer
from tiltlm_engine.text.vocabulary import Vocabulary

WINDOW_BYTES = 64 << 20  # of requests a worker, in one dataset. Each window starts its workers anew
MOST_WINDOW_BYTES = 1 << 30
ROW_BYTES = 1024  # what the driver holds for a row, besides its text
BATCHES_A_BLOCK = 4  # a block's records come back together
CORES_A_WORKER = 4


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    own = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise TiltError(f"cannot use Ray at {address}: {error}") from None
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    try:
        yield
    except ray.exceptions.RayError as error:
        raise TiltError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


class Cluster:
    def __init__(self, options: dict[str, Any], plugins: list[str], workers: int | None) -> None:
        """`options` are `Engine`'s."""
        model = options["model"]
        self._options = options | {"model": os.path.abspath(model) if os.path.isdir(model) else model}
        self._plugins = {name: Path(name).read_bytes() if name.endswith(".py") else None for name in plugins}
        self._workers, self._resources = _sizes(workers, options["device"])
        rows = options["max_batch"] or DEFAULT_MAX_BATCH["cuda" if self._resources["num_gpus"] else "cpu"]
        self._block_rows = BATCHES_A_BLOCK * rows
        self._shipped: dict[tuple[str, str], Any] = {}

    def settle(self, controls: Controls, fit: Fit) -> tuple[str, Controls]:
        remote = ray.remote(max_calls=1, **self._resources)(settle_on_worker)
        outcome = ray.get(remote.remote(self._shipment([controls]), controls, fit))
        if isinstance(outcome, str):
            raise TiltError(outcome)
        self._options["dtype"] = outcome[0]  # so that unlike workers all use one
        return outcome

    def is_busy(self) -> bool:
        return False

    def run(self, tasks: Iterable[Task | None]) -> Iterator[tuple[Task, list[Record]]]:
        window: list[tuple[Task, str]] = []
        size = 0
        for task in filter(None, tasks):
            if task.fault:
                yield task, [{"error": task.fault.to_dict()}]
                continue
            window.append((task, json.dumps(task.fields)))
            size += len(window[-1][1]) + ROW_BYTES
            if size >= min(WINDOW_BYTES * self._workers, MOST_WINDOW_BYTES):
                yield from self._run_window(window)
                window, size = [], 0
        if window:
            yield from self._run_window(window)

    def _run_window(self, window: list[tuple[Task, str]]) -> Iterator[tuple[Task, list[Record]]]:
        table = pyarrow.table({"place": range(len(window)), "fields": [text for _, text in window]})
        rows = min(self._block_rows, -(-len(window) // self._workers))
        blocks = [table.take(list(range(x, min(x + rows, len(window))))) for x in range(0, len(window), rows)]
        attempts = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Attempts).remote()
        results = ray.data.from_arrow(blocks).map_batches(
            BlockWorker,
            batch_size=None,
            batch_format="pyarrow",
            fn_constructor_args=[self._shipment(task.fields.get("controls") for task, _ in window), attempts],
            compute=ray.data.ActorPoolStrategy(size=min(self._workers, len(blocks))),
            **self._resources,
        )
        pending = {place: task for place, (task, _) in enumerate(window)}
        for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for result in block.to_pylist():
                if task := pending.pop(result["place"], None):
                    yield task, json.loads(result["records"])
        if pending:
            raise TiltError(f"Ray gave no results for {len(pending):,} rows")

    def _shipment(self, controls_of_rows: Iterable[Any]) -> Shipment:
        named = {(kind, control[kind]) for controls in controls_of_rows for control, kind in named_assets(controls)}
        self._shipped = {key: self._shipped.get(key) or self._put(*key) for key in named}
        return Shipment(self._options, self._plugins, self._shipped)

    def _put(self, kind: str, path: str) -> Any:
        """A reference to the loaded asset, or why there is none."""
        try:
            return ray.put(self._assets.find(kind, path))
        except RequestError as error:
            return error.message

    @functools.cached_property
    def _assets(self) -> Assets:
        return Assets(Vocabulary(load_tokenizer(self._options["model"], self._options["revision"])))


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
