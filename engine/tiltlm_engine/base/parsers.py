"""Streaming parsers for JSON, CSV, TSV and Parquet tables. A malformed row carries its error, and spoils no other."""

import csv
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.files import MAX_LINE

LONG_LINE_MARKER = "\0too long\n"  # stands for a line past the limit; no readable line has a NUL
JSON_BLOCK, PARQUET_BLOCK = 1 << 16, 1024  # characters; rows
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))


class Row(NamedTuple):
    line: int  # in a file that has no lines, the row's number from 1
    cells: dict[str, Any]
    error: RequestError | None = None


def bounded_lines(text: IO[str]) -> Iterator[str]:
    """Yields the lines, with `LONG_LINE_MARKER` in place of one past the size limit, which is never held whole."""
    for line in iter(lambda: text.readline(MAX_LINE + 1), ""):
        if len(line) > MAX_LINE // 4 and len(line.removesuffix("\n").encode(errors="surrogateescape")) > MAX_LINE:
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)
            line = LONG_LINE_MARKER
        yield line.removeprefix("\ufeff")  # concatenated files have BOMs in the middle


def text_error(text: str, code: str = "invalid_row") -> RequestError | None:
    """Returns the error for text that comes from a line past the size limit or is not UTF-8, or None."""
    if "\0" in text and LONG_LINE_MARKER.strip() in text:  # the reader put this marker, with its NUL, in place of it
        return RequestError(None, f"longer than the limit of {MAX_LINE >> 20} MiB", "too_long")
    if "\0" in text or (not text.isascii() and re.search("[\udc80-\udcff]", text)):
        return RequestError(None, "not UTF-8; save the file as UTF-8", code)
    return None


def parse_json_line(number: int, line: str) -> Row:
    if error := text_error(line, "invalid_json"):
        return Row(number, {}, error)
    try:
        return object_row(number, json.loads(line))
    except (ValueError, RecursionError) as error:
        message = f"not JSON ({getattr(error, 'msg', error)}); JSON Lines has one object a line"
        return Row(number, {}, RequestError(None, message, "invalid_json"))


def object_row(number: int, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(number, value)
    return Row(number, {}, RequestError(None, 'not an object such as {"name": "value"}', "invalid_json"))


def array_items(text: IO[str]) -> Iterator[Any]:
    """Streams a JSON array's items. Not ijson, which refuses NaN and integers past 63 bits, and has no size limit."""
    decode, buffer, end, count = json.JSONDecoder().raw_decode, "", 0, 0
    opening, comma = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*")
    while True:
        cause = f"its JSON array is broken after row {count}; JSON Lines has one object a line, and no brackets"
        if delimiter := (comma if count else opening).match(buffer, end):
            try:
                item, end = decode(buffer, delimiter.end())
                count += 1
                yield item
                continue
            except (ValueError, RecursionError) as error:
                cause = f"row {count + 1} is not JSON ({getattr(error, 'msg', error)}), or is past {MAX_LINE >> 20} MiB"
        rest = buffer[end:]
        buffer, end = rest + text.read(max(JSON_BLOCK, len(rest))), 0
        if buffer == rest and "".join(rest.split()) in ("]", ",]", "[]"):
            return
        if buffer == rest or len(rest) > MAX_LINE:
            raise TiltError(cause)


def split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def csv_records(
    lines: Iterator[str], number: int, separator: str, width: int, trust_quotes: bool
) -> Iterator[tuple[int, list[str], RequestError | None]]:
    """Yields each record that is not empty: its line, counted from `number`, its `width` cells, and any error.

    Most programs write TSV unquoted, so a TSV record with a broken quote is reread with its quotes as plain text. So is
    one whose quote joins lines that each look like a whole row, unless `trust_quotes` or they are tab-indented code.
    """
    unread: deque[str] = deque()

    def read_lines(consumed: list[str]) -> Iterator[str]:
        """Feeds `csv.reader`, starting with the lines put back in `unread`, and records them in `consumed`."""
        size = 0
        while line := unread.popleft() if unread else next(lines, ""):
            consumed.append(line)
            if (size := size + len(line)) > MAX_LINE + 1:
                raise csv.Error(f"it is still open after {MAX_LINE >> 20} MiB")
            yield line

    while True:
        consumed: list[str] = []
        try:
            reader = csv.reader(read_lines(consumed), delimiter=separator, skipinitialspace=width > 1, strict=True)
            cells, problem = next(reader, []), ""
        except csv.Error as error:
            cells, problem = [], f"it has a broken quote ({error})"
        if not consumed:
            return
        joins_rows = width > 1 and consumed[1:] and all(x.count("\t") >= width - 1 for x in consumed if x.strip())
        is_code = joins_rows and consumed[0][0] != "\t" and all(x[0] == "\t" for x in consumed[1:] if x.strip())
        unquoted = separator == "\t" and (problem or (joins_rows and not (trust_quotes or is_code)))
        if unquoted and consumed[0].count("\t") >= width - 1:
            cells, problem = [_unquote(cell.strip()) for cell in consumed[0].split("\t")], ""
        has_text = any(map(str.strip, cells))
        cells = [separator.join(cells)] if width == 1 and has_text else cells
        if any(map(str.strip, cells[width:])):
            problem = "it has more cells than there are columns; is a quote missing?"
        if problem or unquoted:  # the quote has swallowed rows that may be valid
            unread.extendleft(reversed(consumed[1:]))
            del consumed[1:]
        if problem or has_text:
            cells = (cells + [""] * width)[:width]
            yield number, cells, RequestError(None, problem, "invalid_row") if problem else text_error("".join(cells))
        number += len(consumed)


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise TiltError("Parquet needs pyarrow; install tiltlm with its `parquet` extra") from None
    return pyarrow


def open_parquet(raw: IO[bytes]) -> Any:
    if not raw.seekable():
        raise TiltError("Parquet cannot be read from a pipe")
    pyarrow = import_pyarrow()
    try:
        return pyarrow.parquet.ParquetFile(raw)
    except pyarrow.ArrowException as error:
        raise TiltError(f"this is no whole Parquet file ({error})") from None


def parquet_records(file: Any) -> Iterator[tuple[int, list[Any], None]]:
    """Yields each row that is not all null: its number, its cells, and None for the error."""
    batches = (zip(*(x.to_pylist() for x in batch.columns), strict=True) for batch in file.iter_batches(PARQUET_BLOCK))
    try:
        for number, cells in enumerate(itertools.chain.from_iterable(batches), 1):
            if any(cell is not None for cell in cells):
                yield number, list(cells), None
    except (import_pyarrow().ArrowException, ValueError) as error:
        raise TiltError(f"its rows cannot be read ({error})") from None
