"""Records from the lines of users' files: JSON Lines, and tables as spreadsheets save them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tiltlm_engine.errors import TiltError
from tiltlm_engine.files import MAX_LINE, format_suffix

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
HEADER_LINES = 20  # how far down a table's header may stand


def json_records(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with its line's number."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise TiltError(f"line {number} is not JSON ({error}); JSON Lines has one object a line") from None
        if not isinstance(record, dict):
            raise TiltError(f"line {number} is not an object; JSON Lines has one object a line")
        yield number, record


def places_named(names: Iterable[str], wanted: Sequence[str]) -> list[int]:
    """Where the first of the `wanted` names that is present stands, ignoring case and spaces around it."""
    plain = [name.strip().casefold() for name in names]
    chosen = next((name for name in (name.strip().casefold() for name in wanted) if name in plain), None)
    return [place for place, name in enumerate(plain) if name == chosen]


def find_header(head: list[str], columns: Sequence[Sequence[str]], path: Path) -> tuple[int, str, list[str]] | None:
    """The number of the first line that has a name for each column, the separator that shows it, and its cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    for number, line in enumerate(head, 1):
        for separator in "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if all(places_named(cells, names) for names in columns):
                return number, separator, cells
    return None


def tab_cells(line: str) -> list[str]:
    """A quote is text, unless it wraps its cell as a spreadsheet's do."""
    cells = (cell.strip() for cell in line.split("\t"))
    return [cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell for cell in cells]


def table_rows(lines: Iterable[str], start: int, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """The rows after line `start` that are not empty, each with its line's number and `width` cells."""
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=width > 1, strict=True)
    try:
        for cells in rows:
            if not any(cell.strip() for cell in cells):
                continue
            if width == 1:
                cells = [separator.join(cells)]
            if any(cell.strip() for cell in cells[width:]):
                raise TiltError(
                    f"line {start + rows.line_num} has more cells than there are columns; is a quote missing?"
                )
            yield start + rows.line_num, (cells + [""] * width)[:width]
    except csv.Error as error:
        raise TiltError(f"line {start + rows.line_num} has a broken quote ({error})") from None
