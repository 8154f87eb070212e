"""The reader of users' tables, in every format that docs/tables.md describes."""

import contextlib
import io
import itertools
import json
import logging
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from tiltlm_engine.base import parsers
from tiltlm_engine.base.errors import TiltError, few
from tiltlm_engine.base.files import decompressed, format_suffix, reading
from tiltlm_engine.base.parsers import Row, split_line

FORMATS = ("jsonl", "csv", "tsv", "parquet", "lines")
BY_SUFFIX = {f".{name}": name for name in FORMATS[:4]} | {".ndjson": "jsonl", ".json": "jsonl"}
HEADER_LINES = 20  # how far below the first text a header may stand
NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")
# How data frames, spreadsheets and databases write a missing value, and name a row of totals.
MISSING = re.compile(r"|nan|-?inf|n/?a|<na>|null|\\n|#(n/?[av]|name\?|\S+!)", re.IGNORECASE)
TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|count):?", re.IGNORECASE)


class Table:
    """Rows, streamed once. Each has its cells by the names in `header`; columns with no name are "1", "2" and so on.

    JSON and Parquet bring their own columns. Any other text is one column of lines, until `find_header` or
    `find_separator` splits it. `format` is None if neither the caller, the file's name nor a JSON object tells it.
    """

    def __init__(
        self, raw: IO[bytes], path: Path, format: str | None = None, *, comment: str = "", trust_quotes: bool = False
    ) -> None:
        self.path, self.format = path, format or BY_SUFFIX.get(format_suffix(path))
        self.header, self.has_names, self.unit = ["1"], False, "line"
        self.separator, self.header_line, self._trust_quotes = "", 0, trust_quotes
        self._head: list[str] = []  # the lines read so far
        self.first_line = 0  # that is not blank
        self._names: list[str] = []  # the header's cells, as the file has them
        self._rows: Iterator[Row] | None = None  # of JSON and Parquet
        content: Any = decompressed(raw, path)
        if self.format == "parquet":
            self.parquet, self.unit = parsers.parquet_file(content), "row"
            self._set_header(self.parquet.schema_arrow.names)
            self._rows = self._named(parsers.parquet_records(self.parquet))
            return
        text = self._text = io.TextIOWrapper(content, "utf-8-sig", "surrogateescape")  # kept, or it would close `raw`
        # Where no name says that the file is one JSON value, a bracket may also begin a line of text.
        items = rb'[\]{"[]' if format_suffix(path) == ".json" else rb"[\]{]" if self.format else b"{"
        if self.format in (None, "jsonl") and re.match(rb"(\xef\xbb\xbf)?\s*\[\s*(%s|$)" % items, content.peek(4096)):
            self._open_array(parsers.array_items(text))
        else:
            self._open_lines("\n" if comment and x.startswith(comment) else x for x in parsers.bounded_lines(text))

    def _open_array(self, items: Iterator[Any]) -> None:
        """Of objects; or of lists or texts, which are rows with no header."""
        self.format, self.unit, first = "jsonl", "row", list(itertools.islice(items, 1))
        numbered = enumerate(itertools.chain(first, items), 1)
        if not first or isinstance(first[0], dict):
            return self._open_objects(itertools.starmap(parsers.object_row, numbered))
        self.header = _numbers(len(first[0]) if isinstance(first[0], list) else 1)
        lists = ((number, item if isinstance(item, list) else [item]) for number, item in numbered)
        self._rows = (Row(number, dict(zip(_numbers(len(x)), x, strict=True))) for number, x in lists)

    def _open_lines(self, lines: Iterator[str]) -> None:
        self._lines = lines
        for line in lines:
            self._head.append(line)
            if line.strip() and line != parsers.TOO_LONG:
                break
        self.first_line, first = len(self._head), "".join(self._head[-1:])
        opening = "".join(first.strip()[:99].split())
        if first.startswith(("\udcff", "\udcfe")) or ("\0" in first and first != parsers.TOO_LONG):
            raise TiltError("this is not UTF-8 text; save it as UTF-8, and give a compressed file by its name")
        if self.format in (None, "jsonl") and opening.startswith("[{"):
            raise TiltError("too much white space stands before its JSON array")
        if self.format == "jsonl" or not opening or (not self.format and opening.startswith('{"')):
            self.format = "jsonl"
            self._open_objects(itertools.starmap(parsers.json_line_row, self._filled_lines()))

    def _open_objects(self, rows: Iterator[Row]) -> None:
        first = list(itertools.islice(rows, 1))
        self.header, self.has_names = [name for row in first for name in row.cells], True
        self._rows = itertools.chain(first, rows)

    def head(self) -> list[str]:
        """The first lines. JSON and Parquet have none."""
        if self._rows is None:
            self._head += itertools.islice(self._lines, self.first_line + HEADER_LINES - len(self._head))
        return [] if self._rows else self._head

    def find_header(self, *columns: Sequence[str], last_line: int | None = None, separators: str = "") -> bool:
        """Whether there is a header with one name of each of `columns`. Columns asked for by number need none."""
        if self.has_names:
            return all(map(self._has, columns))
        if all(names[0].isdecimal() for names in columns) and self.find_separator():
            if all(map(self._has, columns)) and not self._first_row_is_numbers():
                return True
            self.header, self.separator = ["1"], ""
        for number, line in enumerate(self.head()[:last_line], 1):
            for separator in separators or self._separators():
                if all(places_named(cells := split_line(line, separator), names) for names in columns):
                    self.separator, self.header_line = separator, number
                    self._set_header(cells)
                    return True
        return False

    def obvious_header_line(self) -> int:
        """A `last_line` for a file that may be plain text: its first line if that has no space, as in `id,text`."""
        return 0 if " " in "".join(self._head[: self.first_line]).strip() else self.first_line

    def find_separator(self, separators: str = "", is_row: Callable[[str], Any] = str.strip) -> bool:
        """For a table with no header: the first separator that gives most lines the same number of cells."""
        filled = list(filter(is_row, self.head()))
        if not filled or self.has_names:
            return len(self.header) > 1
        if self.format in ("csv", "tsv"):  # even one column is quoted
            self.separator, self._names = self._separators()[0], ["1"]
        for separator in separators or self._separators(all("\t" in line for line in filled)):
            widths = [len(line.split("\t") if separator == "\t" else split_line(line, separator)) for line in filled]
            if (width := statistics.mode(widths)) > 1 and 2 * widths.count(width) > len(widths):
                self.separator = separator
                self.header = self._names = _numbers(width)
                return True
        return False

    def column(self, names: Sequence[str], flag: str, or_only: bool = False) -> str:
        """The column with the first of `names`, or else the one with any of the others; `or_only` a lone column."""
        if or_only and len(self.header) == 1:
            return self.header[0]
        exact = places_named(self.header, names[:1])
        found = [self.header[at] for at in exact or [at for x in names for at in places_named(self.header, [x])]]
        if not found and (self._has(names[:1]) or not self.header):  # a dotted name, or no first row to tell by
            return names[0]
        if len(found) != 1:
            has = f"has {few(found)}" if found else self.beginning()
            raise TiltError(f"it needs one column named {names[0]!r}, and {has}; choose with {flag}")
        if not exact:
            tell_guess(self.path, f"{found[0]!r} as the {names[0]}")
        return found[0]

    def beginning(self) -> str:
        """For a message about a column that it lacks."""
        if self.has_names or self._rows:
            return f"has {few(self.header)}"
        return f"begins {self._head[self.first_line - 1].strip()[:100]!r}"

    def rows(self) -> Iterator[Row]:
        """All that are not empty, the faulty ones too."""
        if self._rows:
            return self._rows
        if not self.separator:
            return (Row(n, {"1": x.removesuffix("\n")}, parsers.text_fault(x)) for n, x in self._filled_lines())
        lines, width = itertools.chain(self._head[self.header_line :], self._lines), len(self.header)
        records = parsers.csv_records(lines, self.header_line + 1, self.separator, width, self._trust_quotes)
        return self._named(x for x in records if x[2] or x[1] != self._names)  # files that were joined repeat it

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row's place, such as "line 7", and its cells. A faulty row raises."""
        return ((self.checked_place(row), row.cells) for row in self.rows())

    def checked_place(self, row: Row) -> str:
        if row.fault:
            fault = str(row.fault)
            raise TiltError(f"{self.unit} {row.line} {fault[3:] if fault.startswith('it ') else 'is ' + fault}")
        return f"{self.unit} {row.line}"

    def select(self, *names: str) -> Iterator[tuple[str, list[Any]]]:
        """As `records`, with the cells of these columns."""
        for place, cells in self.records():
            try:
                yield place, [value_at(cells, name) for name in names]
            except KeyError as error:
                raise TiltError(f"{place} has no {error}, only {few(list(cells))}") from None

    def _filled_lines(self) -> Iterator[tuple[int, str]]:
        return (pair for pair in enumerate(itertools.chain(self._head, self._lines), 1) if pair[1].strip())

    def _first_row_is_numbers(self) -> bool:
        """Then they are its names, as in a data frame's header "0,1"."""
        lines = self._head[self.first_line - 1 : self.first_line] if self.separator else []
        return any(all(x.isdecimal() or not x for x in split_line(line, self.separator)) for line in lines)

    def _has(self, names: Sequence[str]) -> bool:
        outer = [name.partition(".")[0] for name in names] if self._rows else []
        return bool(places_named(self.header, [*names, *outer]))

    def _separators(self, tabs_first: bool = False) -> str:
        return "\t,;|" if tabs_first or self.format == "tsv" else ",;\t|"

    def _set_header(self, names: list[str]) -> None:
        self.header = [name.strip() or f"column {at}" for at, name in enumerate(names, 1)]
        self._names, self.has_names = names, True

    def _named(self, records: Iterable[tuple[int, list[Any], Any]]) -> Iterator[Row]:
        """An empty cell of a column with no name is left out."""
        for line, cells, fault in records:
            triples = zip(self.header, cells, self._names, strict=True)
            yield Row(line, {name: cell for name, cell, given in triples if cell != "" or given.strip()}, fault)


@contextlib.contextmanager
def open_table(path: Path, advance: Callable[[int], object] | None = None, comment: str = "") -> Iterator[Table]:
    """A fault in the block names the file. `advance` is told how many more bytes were read."""
    with reading(path, advance) as raw:
        yield Table(raw, path, comment=comment)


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


def cell_text(cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict | bool) else str(cell)


def as_string(place: str, cell: Any) -> str:
    """A cell of text, stripped; a null is empty. JSON can spell half a surrogate pair, which no tokenizer takes."""
    if cell is None or cell != cell:
        return ""
    if not isinstance(cell, str):
        raise TiltError(f"{place} has {few([cell])} in place of text")
    return cell.strip().encode(errors="replace").decode()


def as_number(cell: str) -> float:
    """Of a cell that matches `NUMBER`."""
    return float(cell.replace(",", ".").replace("−", "-"))


def tell_guess(path: object, guess: str) -> None:
    logging.getLogger("tiltlm").info("%s: taking %s", path, guess)


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]
