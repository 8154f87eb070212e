"""A finished job as a table: the input's columns, and the text."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tiltlm.batch.reading import Source
from tiltlm.batch.rows import InputRow
from tiltlm.batch.tasks import Record
from tiltlm.spreadsheets import as_text, write_rows
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import check_writable, replacing
from tiltlm_engine.base.parsers import PARQUET_BLOCK, import_pyarrow
from tiltlm_engine.base.tables import cell_text

SUFFIXES = ".csv", ".tsv", ".parquet"
NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?%?|-")  # which no spreadsheet takes for a formula
ARROW_TYPES = {(bool,): "bool", (int,): "int64", (float,): "float64", (float, int): "float64"}
ADDED = {"label": "string", "index": "int64", "text": "string", "finish_reason": "string", "error": "string"}


def check_table(path: Path, source: Source, output: Path) -> None:
    if path.suffix.lower() not in SUFFIXES or not path.parent.is_dir() or path.is_dir():
        raise TiltError(f"--table needs a {', '.join(SUFFIXES)} file in a folder that exists, not {path}")
    if path.exists() and any(other.exists() and path.samefile(other) for other in (source.path, output)):
        raise TiltError(f"{path} is the job's input or output, which resuming needs as it is; choose another table")
    check_writable(path)
    if path.suffix.lower() == ".parquet":
        import_pyarrow()


def is_jobs_own(path: Path, output: Path) -> bool:
    """Whether the table is as the job left it. A job that has recorded no table cannot tell."""
    return not _digests_file(output).exists() or _digest(path) in _digests_file(output).read_bytes()


def write_table(
    path: Path, output: Path, source: Source, limit: int | None, records: Callable[[], Iterable[tuple[int, Record]]]
) -> None:
    """`records` gives them with their rows' numbers, in order. A first reading finds the columns."""
    kinds: dict[str, set[type]] = {}
    used, separator = {"text", "finish_reason"}, ","
    for row, record in _paired(source, limit, records()):
        separator = row.separator
        used.update(name for name in ADDED if record.get(name))
        for name, cell in row.cells.items():
            kinds.setdefault(name, set()).update([] if cell is None else [_kind(cell)])
    added = [name for name in ADDED if name in used]
    header = [*kinds, *(_unused(name, kinds) for name in added)]
    rows = (
        [*map(row.cells.get, kinds), *(_shown(record, name) for name in added)]
        for row, record in _paired(source, limit, records())
    )
    with replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            types = [*_arrow_types(source, kinds), *map(ADDED.get, added)]
            typed = ([_typed(*pair) for pair in zip(cells, types, strict=True)] for cells in rows)
            _write_parquet(draft, dict(zip(header, types, strict=True)), typed)
        else:
            separator = "\t" if path.suffix.lower() == ".tsv" else separator if separator in ",;" else ","
            write_rows(draft, (map(_guarded, cells) for cells in itertools.chain[list[Any]]([header], rows)), separator)
        with _digests_file(output).open("ab") as digests:  # first, so that no crash leaves a table that it lacks
            digests.write(_digest(draft))


def _digests_file(output: Path) -> Path:
    return output.with_name(output.name + ".job.tables")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() + b"\n"


def _write_parquet(path: Path, types: dict[str, Any], rows: Iterator[list[Any]]) -> None:
    pyarrow = import_pyarrow()
    with pyarrow.parquet.ParquetWriter(path, schema := pyarrow.schema(types.items())) as writer:
        while block := list(itertools.islice(rows, PARQUET_BLOCK)):
            writer.write_table(pyarrow.table(list(map(list, zip(*block, strict=True))), schema=schema))


def _paired(
    source: Source, limit: int | None, records: Iterable[tuple[int, Record]]
) -> Iterator[tuple[InputRow, Record]]:
    groups = itertools.groupby(records, lambda pair: pair[0])
    for row, (number, own) in zip(source.rows(limit), groups, strict=False):
        if row.number != number:
            raise TiltError(f"{row.place} of {source} has no result")
        yield from ((row, record | {"label": row.label or None}) for _, record in own)


def _shown(record: Record, name: str) -> Any:
    return record["error"]["message"] if name == "error" and name in record else record.get(name)


def _unused(name: str, taken: Iterable[str]) -> str:
    plain = {other.casefold() for other in taken}
    return next(x for x in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2))) if x not in plain)


def _guarded(cell: Any) -> str:
    return text if NUMBER.fullmatch((text := cell_text(cell)).strip()) else as_text(text)


def _kind(cell: Any) -> type:
    return str if type(cell) is int and abs(cell) > 2**53 else type(cell)


def _arrow_types(source: Source, kinds: dict[str, set[type]]) -> list[Any]:
    with source.open() as raw:
        if (table := source.table(raw)).format == "parquet":
            return table.parquet.schema_arrow.types
    return [ARROW_TYPES.get(tuple(sorted(own, key=str)), "string") for own in kinds.values()]


def _typed(cell: Any, kind: Any) -> Any:
    return cell_text(cell).encode(errors="replace") if cell is not None and kind == "string" else cell
