"""A cluster job's side on a worker, which may share no file system with the driver."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import ray

from tiltlm.batch.identity import named_assets
from tiltlm.batch.local import Controls, Fit, check_controls
from tiltlm.batch.tasks import as_request
from tiltlm.engine import Engine, completed
from tiltlm.plugins import import_plugin
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.results import Completion

RETRIES = 8  # of a block whose worker died


@dataclass(frozen=True)
class Shipment:
    options: dict[str, Any]  # the engine's
    plugins: dict[str, bytes | None]  # a file's source; a module must be installed on the worker
    assets: dict[tuple[str, str], Any]  # by kind and path: a reference to the loaded asset, or why there is none


class Attempts:
    """Ray Data runs a dead worker's block again without end, even one that kills every worker."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def count(self, block: int) -> int:
        self._counts[block] += 1
        return self._counts[block]


class BlockWorker:
    def __init__(self, shipment: Shipment, attempts: Any = None) -> None:
        for name, source in shipment.plugins.items():
            with tempfile.TemporaryDirectory() as folder:
                (copy := Path(folder) / Path(name).name).write_bytes(source or b"")
                import_plugin(name if source is None else str(copy))
        self.engine = Engine(**shipment.options, allow_paths=False)
        self._assets, self._attempts = dict(shipment.assets), attempts

    def __call__(self, block: Any) -> Any:
        if ray.get(self._attempts.count.remote(block["place"][0].as_py())) > 1 + RETRIES:
            raise TiltError(f"{1 + RETRIES} workers have died on the same rows")
        done = dict(completed(self.engine, map(self._request, block["fields"].to_pylist())))
        records = [json.dumps([completion.to_dict() for completion in done[row]]) for row in range(len(block))]
        return pyarrow.table({"place": block["place"], "records": pyarrow.array(records, pyarrow.large_string())})

    def load_assets(self, controls: Any) -> None:
        """Puts each in place of its path."""
        for control, kind in named_assets(controls):
            asset = self._assets[key := (kind, control[kind])]
            if isinstance(asset, str):
                raise RequestError(kind, asset)
            control[kind] = self._assets[key] = ray.get(asset) if isinstance(asset, ray.ObjectRef) else asset

    def _request(self, text: str) -> Request | Completion:
        fields = json.loads(text)
        if isinstance(request := as_request(fields), Completion) or not any(named_assets(fields.get("controls"))):
            return request
        try:
            self.load_assets(fields["controls"])
        except RequestError as error:
            return as_request(fields, error)
        return as_request(fields)


def settle_on_worker(shipment: Shipment, controls: Controls, fit: Fit) -> tuple[str, Controls] | str:
    """As `Local.settle`; or the mistake, which would otherwise have Ray start failing workers again and again."""
    try:
        worker = BlockWorker(shipment)
        controls = fit(controls, worker.engine)
        worker.load_assets(loaded := [dict(control) for control in controls])
        check_controls(worker.engine, loaded)
    except TiltError as error:
        return str(error)
    return str(worker.engine.dtype).removeprefix("torch."), controls
