"""`Table`, which streams the rows of a user's JSON, CSV, TSV, Parquet or text file. See docs/tables.md."""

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
from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.base.files import decompressed, format_suffix, open_input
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
        """Detects the format. `trust_quotes` lets a TSV's quoted cell span lines that each look like a whole row."""
        self.path, self.format = path, format or BY_SUFFIX.get(format_suffix(path))
        self.header, self.has_column_names = ["1"], False  # one numbered column, until a header is found
        self.unit = "line"  # or "row": what a location in the file counts
        self.separator, self.header_line, self._trust_quotes = "", 0, trust_quotes
        self._head: list[str] = []  # the lines read so far
        self.first_line = 0  # the number of the first line that is not blank
        self._raw_header: list[str] = []  # the header's cells, as the file has them
        self._structured_rows: Iterator[Row] | None = None  # of JSON and Parquet
        content: Any = decompressed(raw, path)
        if self.format == "parquet":
            self.parquet, self.unit = parsers.open_parquet(content), "row"
            self._set_header(self.parquet.schema_arrow.names)
            self._structured_rows = self._to_rows(parsers.parquet_records(self.parquet))
            return
        text = self._text = io.TextIOWrapper(content, "utf-8-sig", "surrogateescape")  # kept, or it would close `raw`
        # A regex for what follows a JSON array's "[". It is stricter outside .json files, as text may begin with "[".
        after = rb'[\]{"[]' if format_suffix(path) == ".json" else rb"[\]{]" if self.format else b"{"
        if self.format in (None, "jsonl") and re.match(rb"(\xef\xbb\xbf)?\s*\[\s*(%s|$)" % after, content.peek(4096)):
            self._open_array(parsers.array_items(text))
        else:
            self._open_lines("\n" if comment and x.startswith(comment) else x for x in parsers.bounded_lines(text))

    def _open_array(self, items: Iterator[Any]) -> None:
        """Sets up the rows of a JSON array. Its items are objects, or else lists or strings, which have no header."""
        self.format, self.unit, first = "jsonl", "row", list(itertools.islice(items, 1))
        numbered = enumerate(itertools.chain(first, items), 1)
        if not first or isinstance(first[0], dict):
            return self._open_objects(itertools.starmap(parsers.object_row, numbered))
        self.header = _numbered_columns(len(first[0]) if isinstance(first[0], list) else 1)
        lists = ((number, item if isinstance(item, list) else [item]) for number, item in numbered)
        self._structured_rows = (Row(n, dict(zip(_numbered_columns(len(x)), x, strict=True))) for n, x in lists)

    def _open_lines(self, lines: Iterator[str]) -> None:
        """Reads up to the first line that is not blank, checks its encoding, and detects JSON Lines."""
        self._lines = lines
        for line in lines:
            self._head.append(line)
            if line.strip() and line != parsers.LONG_LINE_MARKER:  # which replaces a line past the size limit
                break
        self.first_line, first = len(self._head), "".join(self._head[-1:])
        opening = "".join(first.strip()[:99].split())
        if first.startswith(("\udcff", "\udcfe")) or ("\0" in first and first != parsers.LONG_LINE_MARKER):
            raise TiltError("this is not UTF-8 text; save it as UTF-8, and give a compressed file by its name")
        # An array in the file's first 4,096 bytes is opened elsewhere, so here it must follow that much white space.
        if self.format in (None, "jsonl") and opening.startswith("[{"):
            raise TiltError("too much white space stands before its JSON array")
        if self.format == "jsonl" or not opening or (not self.format and opening.startswith('{"')):
            self.format = "jsonl"
            self._open_objects(itertools.starmap(parsers.parse_json_line, self._nonblank_lines()))

    def _open_objects(self, rows: Iterator[Row]) -> None:
        """Sets up rows of JSON objects, with the first one's keys as the header."""
        first = list(itertools.islice(rows, 1))
        self.header, self.has_column_names = [name for row in first for name in row.cells], True
        self._structured_rows = itertools.chain(first, rows)

    def head(self) -> list[str]:
        """Returns the first lines, in which a header is looked for. JSON and Parquet have none."""
        if self._structured_rows is None:
            self._head += itertools.islice(self._lines, self.first_line + HEADER_LINES - len(self._head))
        return [] if self._structured_rows else self._head

    def find_header(self, *columns: Sequence[str], last_line: int | None = None, separators: str = "") -> bool:
        """Looks for a header line that has one name from each list in `columns`, and uses it. Returns success."""
        if self.has_column_names:
            return all(map(self._has_column, columns))
        if all(names[0].isdecimal() for names in columns) and self.find_separator():
            # Columns asked for by number need no header, unless the first row names the columns by numbers itself.
            if all(map(self._has_column, columns)) and not self._first_row_is_numbers():
                return True
            self.header, self.separator = ["1"], ""  # undoes the split: back to whole lines, in one column named "1"
        for number, line in enumerate(self.head()[:last_line], 1):
            for separator in separators or self._separators():
                if all(find_columns(cells := split_line(line, separator), names) for names in columns):
                    self.separator, self.header_line = separator, number
                    self._set_header(cells)
                    return True
        return False

    def first_line_if_headerlike(self) -> int:
        """Returns the first line's number if it has no space, like `id,text`, so may be a header; 0 if it is prose."""
        return 0 if " " in "".join(self._head[: self.first_line]).strip() else self.first_line

    def find_separator(self, separators: str = "", is_row: Callable[[str], Any] = str.strip) -> bool:
        """Adopts the first separator that splits most lines into equally many cells. Returns whether one does."""
        lines = list(filter(is_row, self.head()))
        if not lines or self.has_column_names:  # there is nothing to split, or the columns are known already
            return len(self.header) > 1
        if self.format in ("csv", "tsv"):  # even if no separator splits it, it is parsed as CSV, to remove its quotes
            self.separator, self._raw_header = self._separators()[0], ["1"]  # one column, named by its number
        for separator in separators or self._separators(tabs_first=all("\t" in line for line in lines)):
            widths = [len(line.split("\t") if separator == "\t" else split_line(line, separator)) for line in lines]
            if (width := statistics.mode(widths)) > 1 and 2 * widths.count(width) > len(widths):
                self.separator = separator
                self.header = self._raw_header = _numbered_columns(width)
                return True
        return False

    def column(self, names: Sequence[str], flag: str, allow_single: bool = False) -> str:
        """Returns the column named `names[0]` or a synonym in `names`; with `allow_single`, a table's only column."""
        if allow_single and len(self.header) == 1:
            return self.header[0]
        exact = find_columns(self.header, names[:1])
        found = [self.header[i] for i in exact or [i for x in names for i in find_columns(self.header, [x])]]
        # "a.b" is a field nested in the column "a". JSON with no first object has no header, so any name may do.
        if not found and (self._has_column(names[:1]) or not self.header):
            return names[0]
        if len(found) != 1:
            has = f"has {preview(found)}" if found else self.describe()
            raise TiltError(f"it needs one column named {names[0]!r}, and {has}; choose with {flag}")
        if not exact:
            log_guess(self.path, f"{found[0]!r} as the {names[0]}")
        return found[0]

    def describe(self) -> str:
        """Describes the header or the first line, for an error about a missing column."""
        if self.has_column_names or self._structured_rows:
            return f"has {preview(self.header)}"
        return f"begins {self._head[self.first_line - 1].strip()[:100]!r}"

    def rows(self) -> Iterator[Row]:
        """Returns all rows that are not empty, including those with an error."""
        if self._structured_rows:
            return self._structured_rows
        if not self.separator:
            return (Row(n, {"1": x.removesuffix("\n")}, parsers.text_error(x)) for n, x in self._nonblank_lines())
        lines, width = itertools.chain(self._head[self.header_line :], self._lines), len(self.header)
        records = parsers.csv_records(lines, self.header_line + 1, self.separator, width, self._trust_quotes)
        # Concatenated files repeat the header.
        return self._to_rows((n, cells, error) for n, cells, error in records if error or cells != self._raw_header)

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each row's location, such as "line 7", and its cells. Raises at a row with an error."""
        return ((self.check_row(row), row.cells) for row in self.rows())

    def check_row(self, row: Row) -> str:
        """Returns the row's location, such as "line 7", or raises its error."""
        if row.error:
            error = str(row.error)
            raise TiltError(f"{self.unit} {row.line} {error[3:] if error.startswith('it ') else 'is ' + error}")
        return f"{self.unit} {row.line}"

    def select(self, *names: str) -> Iterator[tuple[str, list[Any]]]:
        """Yields each row's location, and its cells in these columns."""
        for location, cells in self.records():
            try:
                yield location, [get_field(cells, name) for name in names]
            except KeyError as error:
                raise TiltError(f"{location} has no {error}, only {preview(list(cells))}") from None

    def _nonblank_lines(self) -> Iterator[tuple[int, str]]:
        return (pair for pair in enumerate(itertools.chain(self._head, self._lines), 1) if pair[1].strip())

    def _first_row_is_numbers(self) -> bool:
        """Returns whether the first row holds only integers, as a data frame's header "0,1" does."""
        lines = self._head[self.first_line - 1 : self.first_line] if self.separator else []
        return any(all(x.isdecimal() or not x for x in split_line(line, self.separator)) for line in lines)

    def _has_column(self, names: Sequence[str]) -> bool:
        """Returns whether a column has one of these names. In JSON and Parquet, "a.b" may be nested inside "a" too."""
        outer = [name.partition(".")[0] for name in names] if self._structured_rows else []
        return bool(find_columns(self.header, [*names, *outer]))

    def _separators(self, tabs_first: bool = False) -> str:  # the delimiters to try, likeliest first
        return "\t,;|" if tabs_first or self.format == "tsv" else ",;\t|"

    def _set_header(self, names: list[str]) -> None:
        self.header = [name.strip() or f"column {i}" for i, name in enumerate(names, 1)]
        self._raw_header, self.has_column_names = names, True

    def _to_rows(self, records: Iterable[tuple[int, list[Any], Any]]) -> Iterator[Row]:
        """Keys each record's cells by the header. An empty cell of a column with no name is left out."""
        for line, cells, error in records:
            triples = zip(self.header, cells, self._raw_header, strict=True)
            yield Row(line, {name: cell for name, cell, raw in triples if cell != "" or raw.strip()}, error)


@contextlib.contextmanager
def open_table(path: Path, on_read: Callable[[int], object] | None = None, comment: str = "") -> Iterator[Table]:
    """Errors in the `with` body name the file. `on_read` is called with the size of each read in bytes."""
    with open_input(path, on_read) as raw:
        yield Table(raw, path, comment=comment)


def find_columns(names: Iterable[str], candidates: Sequence[str]) -> list[int]:
    """Returns the indices in `names` of the first candidate that is present, ignoring case and outer spaces."""
    folded = [name.strip().casefold() for name in names]
    chosen = next((name for name in (name.strip().casefold() for name in candidates) if name in folded), None)
    return [i for i, name in enumerate(folded) if name == chosen]


def get_field(record: Mapping[str, Any], name: str) -> Any:
    """Looks `name` up in any letter case. A dotted name reaches into nested objects. Raises `KeyError`."""
    if name in record:
        return record[name]
    outer, dot, inner = name.partition(".")
    if len(indices := find_columns(record, [name])) == 1:
        return list(record.values())[indices[0]]
    if dot and isinstance(nested := get_field(record, outer), Mapping):
        return get_field(nested, inner)
    raise KeyError(name)


def cell_text(cell: Any) -> str:  # a null or NaN is empty, and a nested value is JSON
    if cell is None or cell != cell:
        return ""
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict | bool) else str(cell)


def parse_text(location: str, cell: Any) -> str:
    """Returns the cell stripped, or "" for a null. Replaces lone surrogates, which JSON allows and tokenizers don't."""
    if cell is None or cell != cell:
        return ""
    if not isinstance(cell, str):
        raise TiltError(f"{location} has {preview([cell])} in place of text")
    return cell.strip().encode(errors="replace").decode()


def parse_number(cell: str) -> float:
    """Parses a cell that matches `NUMBER`, which allows a decimal comma and a Unicode minus."""
    return float(cell.replace(",", ".").replace("−", "-"))


def log_guess(path: object, guess: str) -> None:
    logging.getLogger("tiltlm").info("%s: taking %s", path, guess)


def _numbered_columns(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]
