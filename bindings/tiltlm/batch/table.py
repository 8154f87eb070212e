"""Writes a finished batch job as a CSV, TSV or Parquet table: the input's columns plus the generated text."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tiltlm.batch.output import OutputFile, Pipe
from tiltlm.batch.reader import Source
from tiltlm.batch.tasks import VERIFY_FIELDS, InputRow, Record
from tiltlm.spreadsheets import escape_formula, write_csv
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import atomic_write, check_writable, open_input
from tiltlm_engine.base.parsers import PARQUET_BLOCK, import_pyarrow
from tiltlm_engine.base.tables import Table, cell_text

SUFFIXES = ".csv", ".tsv", ".parquet"
NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?%?|-")  # safe unescaped: never read as a formula
ARROW_TYPES = {(bool,): "bool", (int,): "int64", (float,): "float64", (float, int): "float64"}
RESULT_COLUMNS = {"label": "string", "index": "int64", "text": "string"}
RESULT_COLUMNS |= dict.fromkeys(("reasoning", "tool_calls", "finish_reason"), "string")
RESULT_COLUMNS |= {"verified": "bool", "verify_score": "float64", "attempts": "int64", "duplicate": "bool"}
RESULT_COLUMNS |= {"error": "string"}
NOT_OUR_TABLE = "exists, and is not this job's, or was edited; move it, or name another table"


def check_table(path: Path, source: Source, output: OutputFile | Pipe) -> None:
    """Raises unless --table can be written to `path`, and makes the output index its rows for it."""
    if not isinstance(output, OutputFile):
        raise TiltError("--table is made from the output, so that must be a file")
    if path.suffix.lower() not in SUFFIXES or not path.parent.is_dir() or path.is_dir():
        raise TiltError(f"--table needs a {', '.join(SUFFIXES)} file in a folder that exists, not {path}")
    if path.exists() and any(other.exists() and path.samefile(other) for other in (source.path, output.path)):
        raise TiltError(f"{path} is the job's input or output, which resuming needs as it is; choose another table")
    check_writable(path)
    if path.suffix.lower() == ".parquet":
        import_pyarrow()
    # A job replaces only a table that it wrote, known by a stored hash. Jobs of version 1 stored no hashes.
    is_checked_later = output.resumes_version_1 and not _digests_file(output).exists()  # by its cells, when writing
    if not (is_checked_later or _is_replaceable(path, output)):
        raise TiltError(f"{path} {NOT_OUR_TABLE}")
    output.tracks_rows = True


def write_table(path: Path, source: Source, output: OutputFile, limit: int | None) -> None:
    """Writes the table in two passes: the first finds its columns and their types."""
    cell_types: dict[str, set[type]] = {}
    used, separator = {"text", "finish_reason"}, ","
    for row, record in _rows_with_records(source, output, limit):
        separator = row.separator
        used.update(name for name in RESULT_COLUMNS if record.get(name))
        used.update(VERIFY_FIELDS if "attempts" in record else ())  # even if every text failed
        for name, cell in row.cells.items():
            cell_types.setdefault(name, set()).update([] if cell is None else [_cell_type(cell)])
    added = [name for name in RESULT_COLUMNS if name in used]
    header = [*cell_types, *(_unique_name(name, cell_types) for name in added)]
    rows = (
        [*map(row.cells.get, cell_types), *(_result_cell(record, name) for name in added)]
        for row, record in _rows_with_records(source, output, limit)
    )
    with atomic_write(path) as temp_path:
        if path.suffix.lower() == ".parquet":
            types = [*_arrow_types(source, cell_types), *map(RESULT_COLUMNS.get, added)]
            typed = ([_parquet_cell(*pair) for pair in zip(cells, types, strict=True)] for cells in rows)
            _write_parquet(temp_path, dict(zip(header, types, strict=True)), typed)
        else:
            separator = "\t" if path.suffix.lower() == ".tsv" else separator if separator in ",;" else ","
            lines = itertools.chain[list[Any]]([header], rows)
            write_csv(temp_path, (map(_spreadsheet_cell, cells) for cells in lines), separator)
        # Short of --overwrite, a file is replaced only if this job wrote it, or if none of its cells would be lost.
        if not (_is_replaceable(path, output) or _contains_all_cells(temp_path, path)):
            raise TiltError(f"{path} {NOT_OUR_TABLE}")
        # The job knows its own tables by their hashes. This one's is stored before the rename, in case of a crash.
        with _digests_file(output).open("ab") as digests:
            digests.write(_file_digest(temp_path))


def _is_replaceable(path: Path, output: OutputFile) -> bool:
    """Returns whether `path` is absent, may be overwritten, or is an unedited table that this job wrote."""
    if output.overwrite or not path.exists():
        return True
    digests = _digests_file(output)
    return bool(output.previous_job) and digests.exists() and _file_digest(path) in digests.read_bytes()


def _contains_all_cells(new: Path, old: Path) -> bool:
    """Returns whether each cell of the table `old` is in the same row and column of `new`."""

    def rows(path: Path) -> Iterator[Any]:
        with open_input(path) as raw:
            (table := Table(raw, path, trust_quotes=True)).find_header(["text"], last_line=1)
            yield from (row.cells.items() for row in table.rows())

    new_rows = rows(new)
    return all(cells and cells <= next(new_rows, set()) for cells in rows(old))


def _digests_file(output: OutputFile) -> Path:
    """Returns the file that lists a hash of each table that this job wrote, so that it replaces no other table."""
    return Path(f"{output.path}.job.tables")


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() + b"\n"


def _write_parquet(path: Path, types: dict[str, Any], rows: Iterator[list[Any]]) -> None:
    pyarrow = import_pyarrow()
    with pyarrow.parquet.ParquetWriter(path, schema := pyarrow.schema(types.items())) as writer:
        while batch := list(itertools.islice(rows, PARQUET_BLOCK)):
            writer.write_table(pyarrow.table(list(map(list, zip(*batch, strict=True))), schema=schema))


def _rows_with_records(source: Source, output: OutputFile, limit: int | None) -> Iterator[tuple[InputRow, Record]]:
    """Re-reads the input, and yields each row with each of its output records."""
    groups = itertools.groupby(output.records_by_row(), lambda pair: pair[0])
    for row, (number, group) in zip(source.rows(limit), groups, strict=False):
        if row.number != number:
            raise TiltError(f"{row.location} of {source} has no result")
        yield from ((row, record | {"label": row.label or None}) for _, record in group)


def _result_cell(record: Record, name: str) -> Any:
    if name == "duplicate":
        return name in record
    return record["error"]["message"] if name == "error" and name in record else record.get(name)


def _unique_name(name: str, existing: Iterable[str]) -> str:
    taken = {other.casefold() for other in existing}
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _spreadsheet_cell(cell: Any) -> str:
    return text if NUMBER.fullmatch((text := cell_text(cell)).strip()) else escape_formula(text)


def _cell_type(cell: Any) -> type:
    return str if type(cell) is int and abs(cell) > 2**53 else type(cell)  # text, if a float64 would round it


def _arrow_types(source: Source, cell_types: dict[str, set[type]]) -> list[Any]:
    with source.open() as raw:
        if (table := source.table(raw)).format == "parquet":
            return table.parquet.schema_arrow.types
    return [ARROW_TYPES.get(tuple(sorted(types, key=str)), "string") for types in cell_types.values()]


def _parquet_cell(cell: Any, arrow_type: Any) -> Any:
    return cell_text(cell).encode(errors="replace") if cell is not None and arrow_type == "string" else cell
