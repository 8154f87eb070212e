"""The engine as a stage of your own Ray Data pipeline."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tiltlm.batch.columns import FIELDS, JSON_FIELDS, without_gaps
from tiltlm.batch.tasks import as_request, with_defaults
from tiltlm.engine import Engine, completed
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.results import Completion

__all__ = ["Worker"]


class Worker:
    """`dataset.map_batches(Worker, fn_constructor_args=[model], fn_constructor_kwargs={"defaults": {...}})`"""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        defaults: Mapping[str, Any] | None = None,
        assets: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """`defaults` are a request's fields, `assets` are registered by name, and `options` are `Engine`'s.

        A loaded corpus, head or lexicon travels with these arguments. A path must exist on every worker.
        """
        self._defaults = dict(defaults or {})
        Request.from_dict({**self._defaults, "prompt": ""})
        self.engine = Engine(model, **options)
        for name, asset in (assets or {}).items():
            self.engine.register(name, asset)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Columns that name a request's field give it. Each sample, or failure, is a row with all of its columns."""
        columns = {name: np.asarray(column) for name, column in batch.items()}
        given = {name: column for name, column in columns.items() if name in FIELDS}
        if not given.keys() & {"prompt", "messages"}:
            raise RequestError("prompt", f"the dataset needs a prompt or messages column; it has {list(columns)}")
        rows = (dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True))
        done = sorted(completed(self.engine, map(self._request, rows)))
        places, samples = [place for place, own in done for _ in own], [sample for _, own in done for sample in own]
        made = {
            "index": np.array([sample.index for sample in samples], np.int64),
            "text": np.array([sample.text for sample in samples], object),
            "finish_reason": np.array([sample.finish_reason for sample in samples], object),
            "error": np.array([str(sample.error or "") for sample in samples], object),
            "record": np.array([json.dumps(sample.to_dict()) for sample in samples], object),
        }
        return {_kept_name(name, made, columns): column[places] for name, column in columns.items()} | made

    def _request(self, row: dict[str, Any]) -> Request | Completion:
        fields = without_gaps(row)
        for name in (name for name in JSON_FIELDS if isinstance(fields.get(name), str)):
            try:
                fields[name] = json.loads(fields[name])
            except ValueError as error:
                return as_request(fields, RequestError(name, f"{name} is not JSON: {error}"))
        key = next((fields[name] for name in ("id", "prompt", "messages") if name in fields), None)
        return as_request(with_defaults(fields, self._defaults, key))


def _kept_name(name: str, made: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """An input column gives way to one of ours."""
    kept = name
    while kept in made or (kept != name and kept in given):
        kept = f"input_{kept}"
    return kept
