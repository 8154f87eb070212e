"""Streams the text of corpus files: plain text, JSON Lines, CSV and TSV, compressed or not."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from tiltlm_engine.errors import TiltError
from tiltlm_engine.files import MAX_LINE, READ_ERRORS, decompressed, format_suffix

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", "", ".jsonl", ".ndjson", *TABLE_SUFFIXES)
HEADER_LINES = 20  # how far down a table's header may stand


def corpus_files(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, with folders opened in name order; and the folders' files that are of no known format."""
    files, skipped = [], []
    for path in paths:
        if path.is_dir():
            inside = (file for file in sorted(path.rglob("*")) if file.is_file())
            visible = [file for file in inside if not any(part[0] == "." for part in file.relative_to(path).parts)]
            known = [file for file in visible if format_suffix(file) in FOLDER_SUFFIXES]
            if not known:
                raise TiltError(f"{path} holds no text, JSON Lines or CSV file")
            files += known
            skipped += [file for file in visible if format_suffix(file) not in FOLDER_SUFFIXES]
        elif path.exists():
            files.append(path)
        else:
            raise TiltError(f"{path} does not exist")
    return files, skipped


def read_texts(path: Path, field: str, advance: Callable[[int], object]) -> Iterator[str]:
    """The file's lines, or its records' `field`. `advance` is told how many more of its bytes have been read."""
    suffix = format_suffix(path)
    try:
        with path.open("rb") as raw, io.TextIOWrapper(decompressed(raw, path), encoding="utf-8-sig") as stream:
            lines = _lines(stream, raw, advance)
            if suffix in JSON_SUFFIXES:
                yield from _json_texts(lines, field)
            elif suffix in TABLE_SUFFIXES:
                yield from _table_texts(lines, field, "\t,;|" if suffix == ".tsv" else ",;\t|")
            else:
                yield from lines
    except UnicodeDecodeError:
        raise TiltError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (TiltError, *READ_ERRORS) as error:
        raise TiltError(f"{path}: {error}") from None


def _lines(stream: IO[str], raw: IO[bytes], advance: Callable[[int], object]) -> Iterator[str]:
    reported = 0
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise TiltError(f"line {number} is longer than {MAX_LINE:,} characters")
        if "\0" in line:
            raise TiltError(f"line {number} holds a NUL byte, so this is not UTF-8 text")
        yield line
        if raw.seekable() and (position := raw.tell()) > reported:
            advance(position - reported)
            reported = position


def _json_texts(lines: Iterator[str], field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise TiltError(f"line {number} is not JSON ({error}); JSON Lines has one object a line") from None
        if not isinstance(record, dict):
            raise TiltError(f"line {number} is not an object; JSON Lines has one object a line")
        keys = [field] if field in record else [key for key in record if _is_named(key, field)]
        if len(keys) != 1:
            raise TiltError(f"line {number} has no field {field!r}, only {list(record)}; choose one with --field")
        if not isinstance(record[keys[0]], str | None):
            raise TiltError(f"line {number}: {field!r} is not text")
        # JSON can spell half a surrogate pair, which no tokenizer takes.
        yield (record[keys[0]] or "").encode(errors="replace").decode()


def _table_texts(lines: Iterator[str], field: str, separators: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = list(itertools.islice(lines, HEADER_LINES))
    start, separator, header = _find_header(head, field, separators)
    columns = [place for place, name in enumerate(header) if _is_named(name, field)]
    if len(columns) > 1:
        raise TiltError(f"line {start} has {len(columns)} columns named {field!r}")
    body = itertools.chain(head[start:], lines)
    rows = csv.reader(body, delimiter=separator, skipinitialspace=len(header) > 1, strict=True)
    try:
        for cells in rows:
            if len(header) == 1:
                yield separator.join(cells)
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise TiltError(f"line {start + rows.line_num} has more cells than the header; is a quote missing?")
            elif len(cells) > columns[0]:
                yield cells[columns[0]]
    except csv.Error as error:
        raise TiltError(f"line {start + rows.line_num} has a broken quote ({error})") from None


def _find_header(head: list[str], field: str, separators: str) -> tuple[int, str, list[str]]:
    """The number of the first line that names the column, the separator that shows it, and its cells."""
    for number, line in enumerate(head, 1):
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if any(_is_named(cell, field) for cell in cells):
                return number, separator, cells
    first = next((line.strip() for line in head if line.strip()), "")
    raise TiltError(f"no column is named {field!r} (it begins {first[:80]!r}); choose one with --field")


def _is_named(name: str, field: str) -> bool:
    return name.strip().casefold() == field.strip().casefold()
