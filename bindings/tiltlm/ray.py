"""The engine as a stage of your own Ray Data pipeline."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow

from tiltlm.batch.columns import FIELDS, JSON_FIELDS, without_gaps
from tiltlm.batch.tasks import as_request, with_defaults
from tiltlm.engine import Engine, completed
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.outputs import Completion
from tiltlm_engine.requests.request import Request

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

    def __call__(self, batch: Any) -> Any:
        """Columns that name a request's field give it. Each sample, or failure, is a row with all of its columns.

        The batch may be in any of Ray's formats, and the result is in the same one.
        """
        is_arrow = isinstance(batch, pyarrow.Table)
        columns = {name: batch[name] for name in (batch.column_names if is_arrow else batch)}
        given = {name: _cells(column) for name, column in columns.items() if name in FIELDS}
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
        kept = {_kept_name(name, made, columns): column for name, column in columns.items()}
        if isinstance(batch, Mapping):
            return {name: np.asarray(column)[places] for name, column in kept.items()} | made
        taken = {name: column.take(np.array(places, int)) for name, column in kept.items()} | made
        return pyarrow.table(taken) if is_arrow else type(batch)(taken).reset_index(drop=True)

    def _request(self, row: dict[str, Any]) -> Request | Completion:
        fields = without_gaps(row)
        # NumPy and pandas turn an integer column that has a null into floats, which are exact below 2**53.
        if isinstance(given := fields.get("id"), float) and given.is_integer() and abs(given) < 2**53:
            fields["id"] = int(given)
        for name in (name for name in JSON_FIELDS if isinstance(fields.get(name), str)):
            try:
                fields[name] = json.loads(fields[name])
            except ValueError as error:
                return as_request(fields, RequestError(name, f"{name} is not JSON: {error}"))
        key = next((fields[name] for name in ("id", "prompt", "messages") if name in fields), None)
        return as_request(with_defaults(fields, self._defaults, key))


def _cells(column: Any) -> Any:
    if isinstance(column, pyarrow.ChunkedArray):
        return column.to_pylist()
    return column.to_numpy(object, na_value=None) if hasattr(column, "to_numpy") else column


def _kept_name(name: str, made: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """An input column gives way to one of ours."""
    kept = name
    while kept in made or (kept != name and kept in given):
        kept = f"input_{kept}"
    return kept
