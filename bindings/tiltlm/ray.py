"""`Worker`: the engine as a `map_batches` stage of a Ray Data pipeline."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow

from tiltlm.batch.columns import FIELDS, is_json_cell, to_plain_python
from tiltlm.batch.tasks import as_request, check_defaults, with_defaults
from tiltlm.engine import Engine, iter_completions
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
        check_defaults(self._defaults)  # before the model loads
        self.engine = Engine(model, **options)
        for name, asset in (assets or {}).items():
            self.engine.register(name, asset)

    def __call__(self, batch: Any) -> Any:
        """Generates for each row, whose columns give its request's fields. Returns a row for each sample or error.

        Input columns are kept. The batch may be in any of Ray's formats, and the result is in the same one.
        """
        is_arrow = isinstance(batch, pyarrow.Table)
        columns = {name: batch[name] for name in (batch.column_names if is_arrow else batch)}
        field_columns = {name: _column_values(column) for name, column in columns.items() if name in FIELDS}
        if not field_columns.keys() & {"prompt", "messages"}:
            raise RequestError("prompt", f"the dataset needs a prompt or messages column; it has {list(columns)}")
        rows = (dict(zip(field_columns, row, strict=True)) for row in zip(*field_columns.values(), strict=True))
        results = sorted(iter_completions(self.engine, map(self._row_to_request, rows)))
        row_indices = [index for index, group in results for _ in group]
        samples = [sample for _, group in results for sample in group]
        outputs = {
            "index": np.array([sample.index for sample in samples], np.int64),
            "text": np.array([sample.text for sample in samples], object),
            "finish_reason": np.array([sample.finish_reason for sample in samples], object),
            "error": np.array([str(sample.error or "") for sample in samples], object),
            "record": np.array([json.dumps(sample.to_dict()) for sample in samples], object),
        }
        inputs = {_unique_input_name(name, outputs, columns): column for name, column in columns.items()}
        if isinstance(batch, Mapping):
            return {name: np.asarray(column)[row_indices] for name, column in inputs.items()} | outputs
        table = {name: column.take(np.array(row_indices, int)) for name, column in inputs.items()} | outputs
        return pyarrow.table(table) if is_arrow else type(batch)(table).reset_index(drop=True)

    def _row_to_request(self, row: dict[str, Any]) -> Request | Completion:
        """Returns a dataset row's request, with the defaults filled in, or a failed completion if it is invalid."""
        fields = to_plain_python(row)
        # NumPy and pandas turn an integer column that has a null into floats, which are exact below 2**53.
        if isinstance(row_id := fields.get("id"), float) and row_id.is_integer() and abs(row_id) < 2**53:
            fields["id"] = int(row_id)
        for name in [name for name, cell in fields.items() if isinstance(cell, str) and is_json_cell(name, cell)]:
            try:
                fields[name] = json.loads(fields[name])
            except ValueError as error:
                return as_request(fields, RequestError(name, f"{name} is not JSON: {error}"))
        seed_key = next((fields[name] for name in ("id", "prompt", "messages") if name in fields), None)
        return as_request(with_defaults(fields, self._defaults, seed_key))


def _column_values(column: Any) -> Any:
    if isinstance(column, pyarrow.ChunkedArray):
        return column.to_pylist()
    return column.to_numpy(object, na_value=None) if hasattr(column, "to_numpy") else column


def _unique_input_name(name: str, outputs: Mapping[str, Any], inputs: Mapping[str, Any]) -> str:
    """Returns an input column's name, prefixed with `input_` until it collides with no other column."""
    unique = name
    while unique in outputs or (unique != name and unique in inputs):
        unique = f"input_{unique}"
    return unique
