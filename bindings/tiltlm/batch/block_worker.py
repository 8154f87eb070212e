"""A cluster job's side on a worker, which may share no file system with the driver."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import ray

from tiltlm.batch.identity import named_assets
from tiltlm.batch.local import Controls, Fit, check_controls
from tiltlm.batch.tasks import as_request
from tiltlm.engine import Engine, completed
from tiltlm.plugins import import_plugin
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.results import Completion

KEPT_ASSETS = 64
References = dict[tuple[str, str], Any]  # by kind and path: to the loaded asset, or to why there is none


class BlockWorker:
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
