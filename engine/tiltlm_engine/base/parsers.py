"""A streaming parser for each format of table. A row that cannot be read has a fault, and costs no other row."""

import csv
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.files import MAX_LINE

TOO_LONG = "\0too long\n"  # stands for a line past the limit; no readable line has a NUL
JSON_BLOCK, PARQUET_BLOCK = 1 << 16, 1024  # characters; rows
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))


class Row(NamedTuple):
    line: int  # in a file that has no lines, the row's place from 1
    cells: dict[str, Any]
    fault: RequestError | None = None


def bounded_lines(text: IO[str]) -> Iterator[str]:
    """One past the limit is never held whole."""
    for line in iter(lambda: text.readline(MAX_LINE + 1), ""):
        if len(line) > MAX_LINE // 4 and len(line.removesuffix("\n").encode(errors="surrogateescape")) > MAX_LINE:
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)
            line = TOO_LONG
        yield line.removeprefix("\ufeff")  # files that were joined have marks in the middle


def text_fault(text: str, code: str = "invalid_row") -> RequestError | None:
    if "\0" in text and TOO_LONG.strip() in text:
        return RequestError(None, f"longer than the limit of {MAX_LINE >> 20} MiB", "too_long")
    if "\0" in text or (not text.isascii() and re.search("[\udc80-\udcff]", text)):
        return RequestError(None, "not UTF-8; save the file as UTF-8", code)
    return None


def json_line_row(number: int, line: str) -> Row:
    if fault := text_fault(line, "invalid_json"):
        return Row(number, {}, fault)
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
    """Parsed by `json`, as JSON Lines is: ijson refuses NaN and integers past 63 bits, and has no limit on an item."""
    decode, buffer, end, count = json.JSONDecoder().raw_decode, "", 0, 0
    opening, comma = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*")
    while True:
        fault = f"its JSON array is broken after row {count}; JSON Lines has one object a line, and no brackets"
        if mark := (comma if count else opening).match(buffer, end):
            try:
                item, end = decode(buffer, mark.end())
                count += 1
                yield item
                continue
            except (ValueError, RecursionError) as error:
                fault = f"row {count + 1} is not JSON ({getattr(error, 'msg', error)}), or is past {MAX_LINE >> 20} MiB"
        rest = buffer[end:]
        buffer, end = rest + text.read(max(JSON_BLOCK, len(rest))), 0
        if buffer == rest and "".join(rest.split()) in ("]", ",]", "[]"):
            return
        if buffer == rest or len(rest) > MAX_LINE:
            raise TiltError(fault)


def split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def csv_records(
    lines: Iterator[str], number: int, separator: str, width: int, trust_quotes: bool
) -> Iterator[tuple[int, list[str], RequestError | None]]:
    """Each record that is not empty: its line, counted from `number`, its `width` cells and its fault.

    Most programs write TSV with no quoting, so there a quote that breaks a record is text. Without `trust_quotes`, so
    is one that would join lines that are each a whole row, unless they are indented with tabs, as code is.
    """
    unread: deque[str] = deque()

    def take(taken: list[str]) -> Iterator[str]:
        size = 0
        while line := unread.popleft() if unread else next(lines, ""):
            taken.append(line)
            if (size := size + len(line)) > MAX_LINE + 1:
                raise csv.Error(f"it is still open after {MAX_LINE >> 20} MiB")
            yield line

    while True:
        taken: list[str] = []
        try:
            reader = csv.reader(take(taken), delimiter=separator, skipinitialspace=width > 1, strict=True)
            cells, fault = next(reader, []), ""
        except csv.Error as error:
            cells, fault = [], f"it has a broken quote ({error})"
        if not taken:
            return
        joins_rows = width > 1 and taken[1:] and all(x.count("\t") >= width - 1 for x in taken if x.strip())
        unquoted = separator == "\t" and (fault or (joins_rows and not (trust_quotes or _is_indented(taken))))
        if unquoted and taken[0].count("\t") >= width - 1:
            cells, fault = [_unwrapped(cell.strip()) for cell in taken[0].split("\t")], ""
        filled = any(map(str.strip, cells))
        cells = [separator.join(cells)] if width == 1 and filled else cells
        if any(map(str.strip, cells[width:])):
            fault = "it has more cells than there are columns; is a quote missing?"
        if fault or unquoted:  # the quote has swallowed rows that may be whole
            unread.extendleft(reversed(taken[1:]))
            del taken[1:]
        if fault or filled:
            cells = (cells + [""] * width)[:width]
            yield number, cells, RequestError(None, fault, "invalid_row") if fault else text_fault("".join(cells))
        number += len(taken)


def _is_indented(lines: list[str]) -> bool:
    return not lines[0].startswith("\t") and all(line.startswith("\t") for line in lines[1:] if line.strip())


def _unwrapped(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise TiltError("Parquet needs pyarrow; install tiltlm with its `parquet` extra") from None
    return pyarrow


def parquet_file(raw: IO[bytes]) -> Any:
    if not raw.seekable():
        raise TiltError("Parquet cannot be read from a pipe")
    pyarrow = import_pyarrow()
    try:
        return pyarrow.parquet.ParquetFile(raw)
    except pyarrow.ArrowException as error:
        raise TiltError(f"this is no whole Parquet file ({error})") from None


def parquet_records(file: Any) -> Iterator[tuple[int, list[Any], None]]:
    """As `csv_records`."""
    blocks = (zip(*(x.to_pylist() for x in block.columns), strict=True) for block in file.iter_batches(PARQUET_BLOCK))
    try:
        for number, cells in enumerate(itertools.chain.from_iterable(blocks), 1):
            if any(cell is not None for cell in cells):
                yield number, list(cells), None
    except (import_pyarrow().ArrowException, ValueError) as error:
        raise TiltError(f"its rows cannot be read ({error})") from None
