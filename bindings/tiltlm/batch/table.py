"""A finished job as a table: the input's columns, and the text."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tiltlm.batch.output import OutputFile, Pipe
from tiltlm.batch.reading import Source
from tiltlm.batch.tasks import InputRow, Record
from tiltlm.spreadsheets import as_text, write_rows
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import check_writable, reading, replacing
from tiltlm_engine.base.parsers import PARQUET_BLOCK, import_pyarrow
from tiltlm_engine.base.tables import Table, cell_text

SUFFIXES = ".csv", ".tsv", ".parquet"
NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?%?|-")  # which no spreadsheet takes for a formula
ARROW_TYPES = {(bool,): "bool", (int,): "int64", (float,): "float64", (float, int): "float64"}
ADDED = {"label": "string", "index": "int64", "text": "string", "finish_reason": "string", "error": "string"}
NOT_OURS = "exists, and is not this job's, or was edited; move it, or name another table"


def check_table(path: Path, source: Source, output: OutputFile | Pipe) -> None:
    if not isinstance(output, OutputFile):
        raise TiltError("--table is made from the output, so that must be a file")
    if path.suffix.lower() not in SUFFIXES or not path.parent.is_dir() or path.is_dir():
        raise TiltError(f"--table needs a {', '.join(SUFFIXES)} file in a folder that exists, not {path}")
    if path.exists() and any(other.exists() and path.samefile(other) for other in (source.path, output.path)):
        raise TiltError(f"{path} is the job's input or output, which resuming needs as it is; choose another table")
    check_writable(path)
    if path.suffix.lower() == ".parquet":
        import_pyarrow()
    # Version 1 recorded no tables, so `write_table` tells its table by the cells.
    is_unrecorded = output.earlier and output.earlier["format_version"] == 1 and not _digests_file(output).exists()
    if not (is_unrecorded or _may_replace(path, output)):
        raise TiltError(f"{path} {NOT_OURS}")
    output.tracks_rows = True


def write_table(path: Path, source: Source, output: OutputFile, limit: int | None) -> None:
    """A first reading finds the columns."""
    kinds: dict[str, set[type]] = {}
    used, separator = {"text", "finish_reason"}, ","
    for row, record in _paired(source, output, limit):
        separator = row.separator
        used.update(name for name in ADDED if record.get(name))
        for name, cell in row.cells.items():
            kinds.setdefault(name, set()).update([] if cell is None else [_kind(cell)])
    added = [name for name in ADDED if name in used]
    header = [*kinds, *(_unused(name, kinds) for name in added)]
    rows = (
        [*map(row.cells.get, kinds), *(_shown(record, name) for name in added)]
        for row, record in _paired(source, output, limit)
    )
    with replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            types = [*_arrow_types(source, kinds), *map(ADDED.get, added)]
            typed = ([_typed(*pair) for pair in zip(cells, types, strict=True)] for cells in rows)
            _write_parquet(draft, dict(zip(header, types, strict=True)), typed)
        else:
            separator = "\t" if path.suffix.lower() == ".tsv" else separator if separator in ",;" else ","
            write_rows(draft, (map(_guarded, cells) for cells in itertools.chain[list[Any]]([header], rows)), separator)
        if not (_may_replace(path, output) or _holds_all_cells(draft, path)):
            raise TiltError(f"{path} {NOT_OURS}")
        with _digests_file(output).open("ab") as digests:  # first, so that no crash leaves a table that it lacks
            digests.write(_digest(draft))


def _may_replace(path: Path, output: OutputFile) -> bool:
    if output.overwrite or not path.exists():
        return True
    return (
        bool(output.earlier) and _digests_file(output).exists() and _digest(path) in _digests_file(output).read_bytes()
    )


def _holds_all_cells(new: Path, old: Path) -> bool:
    """Whether each cell of `old` is in the same row and column of `new`."""

    def rows(path: Path) -> Iterator[Any]:
        with reading(path) as raw:
            (table := Table(raw, path, trust_quotes=True)).find_header(["text"], last_line=1)
            yield from (row.cells.items() for row in table.rows())

    new_rows = rows(new)
    return all(cells and cells <= next(new_rows, set()) for cells in rows(old))


def _digests_file(output: OutputFile) -> Path:
    return Path(f"{output.path}.job.tables")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() + b"\n"


def _write_parquet(path: Path, types: dict[str, Any], rows: Iterator[list[Any]]) -> None:
    pyarrow = import_pyarrow()
    with pyarrow.parquet.ParquetWriter(path, schema := pyarrow.schema(types.items())) as writer:
        while block := list(itertools.islice(rows, PARQUET_BLOCK)):
            writer.write_table(pyarrow.table(list(map(list, zip(*block, strict=True))), schema=schema))


def _paired(source: Source, output: OutputFile, limit: int | None) -> Iterator[tuple[InputRow, Record]]:
    groups = itertools.groupby(output.by_row(), lambda pair: pair[0])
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
