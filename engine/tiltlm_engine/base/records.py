"""Records from the lines of users' files: JSON Lines, and tables as spreadsheets save them."""

import csv
import json
import logging
import re
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import MAX_LINE

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
HEADER_LINES = 20  # how far down a table's header may stand
Header = tuple[int, str, list[str]]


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


def value_at(record: Mapping[str, Any], name: str) -> Any:
    """Of the key with this name, in any letter case. A dotted name reaches inside. Raises `KeyError`."""
    if name in record:
        return record[name]
    outer, dot, inner = name.partition(".")
    if len(places := places_named(record, [name])) == 1:
        return list(record.values())[places[0]]
    if dot and isinstance(holder := value_at(record, outer), Mapping):
        return value_at(holder, inner)
    raise KeyError(name)


def find_header(head: list[str], columns: Sequence[Sequence[str]], suffix: str) -> Header | None:
    """The number of the first line that has a name for each column, the separator that shows it, and its cells.

    Columns that are all asked for by number, from 1, need no such line. Its number is then 0.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    if all(names[0].isdecimal() for names in columns) and (found := numbered_header(head, suffix)):
        names_itself = all(cell.isdecimal() or not cell for cell in _cells(next(filter(str.strip, head)), found[1]))
        if not names_itself and all(places_named(found[2], names) for names in columns):
            return found
    for number, line in enumerate(head, 1):
        for separator in _separators(suffix):
            cells = _cells(line, separator)
            if all(places_named(cells, names) for names in columns):
                return number, separator, cells
    return None


def numbered_header(head: list[str], suffix: str) -> Header | None:
    """For a table that has none. Its separator is the first that gives most lines the same few cells."""
    filled = list(filter(str.strip, head))
    for separator in (
        _separators(".tsv" if filled and all("\t" in line for line in filled) else suffix) if filled else ()
    ):
        widths = [len(line.split("\t") if separator == "\t" else _cells(line, separator)) for line in filled]
        if (width := statistics.mode(widths)) > 1 and 2 * widths.count(width) > len(widths):
            return 0, separator, [str(number) for number in range(1, width + 1)]
    return None


def tell_guess(path: object, guess: str) -> None:
    logging.getLogger("tiltlm").info("%s: taking %s", path, guess)


def _separators(suffix: str) -> str:
    return "\t,;|" if suffix == ".tsv" else ",;\t|"


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def tab_cells(line: str) -> list[str]:
    """A quote is text, unless it wraps its cell as a spreadsheet's do."""
    cells = (cell.strip() for cell in line.split("\t"))
    return [cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell for cell in cells]


def table_rows(lines: Iterable[str], start: int, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """The rows after line `start` that are not empty, each with its line's number and `width` cells."""
    for number, cells in table_records(lines, start, separator, width):
        if isinstance(cells, str):
            raise TiltError(f"line {number} {cells}")
        yield number, cells


def table_records(
    lines: Iterable[str], start: int, separator: str, width: int
) -> Iterator[tuple[int, list[str] | str]]:
    """As `table_rows`, but a broken row gives what is wrong with it, and reading goes on at its second line."""
    taking = _Taking(lines)
    rows = csv.reader(taking, delimiter=separator, skipinitialspace=width > 1, strict=True)
    while True:
        fault = None
        try:
            cells = next(rows, None)
        except csv.Error as error:
            cells, fault = [], f"has a broken quote ({error})"
        if cells is None:
            return
        if fault and separator == "\t" and len(plain := tab_cells(taking.taken[0])) >= width:
            cells, fault = plain, None  # most programs write TSV with no quoting
            taking.give_back()
        cells = [separator.join(cells)] if width == 1 and any(map(str.strip, cells)) else cells
        if any(cell.strip() for cell in cells[width:]):
            fault = "has more cells than there are columns; is a quote missing?"
        if fault:
            taking.give_back()  # an open quote has swallowed rows that may be whole
        if fault or any(cell.strip() for cell in cells):
            yield start + 1, fault or (cells + [""] * width)[:width]
        start += taking.next_record()


class _Taking:
    """Lines, with a memory of those that the current record took."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines, self._again = iter(lines), deque[str]()
        self.taken: list[str] = []
        self._size = 0

    def __iter__(self) -> "_Taking":
        return self

    def __next__(self) -> str:
        self.taken.append(self._again.popleft() if self._again else next(self._lines))
        self._size += len(self.taken[-1])
        if self._size > MAX_LINE + 1:
            raise csv.Error(f"it is still open after {MAX_LINE >> 20} MiB")
        return self.taken[-1]

    def give_back(self) -> None:
        """All but the first."""
        self._again.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]

    def next_record(self) -> int:
        """Gives the number of lines that the last one kept."""
        count, self.taken, self._size = len(self.taken), [], 0
        return count
