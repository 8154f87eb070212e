"""A batch's input as rows. One that cannot be read is a row too, with a fault."""

import contextlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tiltlm.batch.columns import Columns
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.files import MAX_LINE, READ_ERRORS, decompressed, format_suffix
from tiltlm_engine.base.records import HEADER_LINES, JSON_SUFFIXES, find_header, table_records

STDIN = Path("-")
FORMATS = ("jsonl", "csv", "tsv", "lines")
BY_SUFFIX = dict.fromkeys(JSON_SUFFIXES, "jsonl") | {".csv": "csv", ".tsv": "tsv"}
TOO_LONG = "\0too long\n"  # stands for a line past the limit; no readable line has a NUL
_Read = tuple[int, dict[str, Any], RequestError | None]


@dataclass(frozen=True)
class InputRow:
    number: int  # from 0; blank lines are not rows
    line: int
    fields: dict[str, Any]
    fault: RequestError | None


@dataclass(frozen=True)
class Source:
    path: Path
    format: str | None = None
    prompt_column: str | None = None
    copy: Path | None = None  # of a pipe's content, where that must be read twice

    @property
    def is_file(self) -> bool:
        return self.copy is not None or (self.path != STDIN and self.path.is_file())

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    def open(self) -> IO[bytes]:
        # Not sys.stdin itself, whose lock a waiting thread would hold as the interpreter exits.
        return open(self.copy or (os.dup(0) if self.path == STDIN else self.path), "rb")

    def rows(self) -> Iterator[InputRow]:
        try:
            with self.open() as raw:
                text = io.TextIOWrapper(decompressed(raw, self.path), "utf-8-sig", "surrogateescape")
                for number, read in enumerate(self._read(_lines(text))):
                    yield InputRow(number, *read)
        except (TiltError, *READ_ERRORS) as error:
            raise TiltError(f"{self}: {getattr(error, 'strerror', None) or error}") from None

    def count_lines(self) -> int:
        lines = 0
        with contextlib.suppress(*READ_ERRORS), self.open() as raw, decompressed(raw, self.path) as content:
            for block in iter(lambda: content.read(1 << 20), b""):
                lines += block.count(b"\n") or block.count(b"\r")
        return lines

    def _read(self, lines: Iterator[str]) -> Iterator[_Read]:
        kind = self.format or BY_SUFFIX.get(format_suffix(self.path)) or (self.prompt_column and "csv")
        head = _through_first_text(lines)
        first = head[-1].strip() if head else ""
        if not first:
            return
        if first[0] in "\udcff\udcfe" or ("\0" in first and head[-1] != TOO_LONG):
            raise TiltError("this is not UTF-8 text; save it as UTF-8, and give a compressed file by its name")
        if kind in (None, "jsonl") and "".join(first[:99].split()).startswith("[{") or first == "[" and kind != "lines":
            raise TiltError("this is one JSON array; JSON Lines has one object a line")
        if kind == "jsonl" or (not kind and "".join(first[:99].split()).startswith('{"')):
            yield from _by_line(itertools.chain(head, lines), _json_fields)
            return

        header = None
        if kind != "lines":
            filled = len(head)
            head += itertools.islice(lines, HEADER_LINES)
            names = [self.prompt_column] if self.prompt_column else ["prompt", "messages"]
            header = find_header(head, [names], f".{kind}")
            if kind and not header:
                raise TiltError(
                    f"no column is named {names[0]!r} (it begins {first[:80]!r}); choose one with --prompt-column, "
                    "or take each line as a prompt with --format lines"
                )
            if not kind and (place := _doubtful(head, filled, header)):
                raise TiltError(f"line {place} looks like a header or a request; say which it is with --format")
        if header:
            start, separator, cells = header
            columns = Columns(cells, self.prompt_column, start)
            yield from _by_record(itertools.chain(head[start:], lines), start, separator, columns)
        else:
            yield from _by_line(itertools.chain(head, lines), lambda line: {"prompt": line.removesuffix("\n")})


def _lines(text: IO[str]) -> Iterator[str]:
    """One past the limit is never held whole."""
    for line in iter(lambda: text.readline(MAX_LINE + 1), ""):
        if len(line) > MAX_LINE // 4 and len(line.removesuffix("\n").encode(errors="surrogateescape")) > MAX_LINE:
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)
            line = TOO_LONG
        yield line.removeprefix("\ufeff")  # files that were joined have marks in the middle


def _through_first_text(lines: Iterator[str]) -> list[str]:
    head = []
    for line in lines:
        head.append(line)
        if line.strip() and line != TOO_LONG:
            break
    return head


def _doubtful(head: list[str], filled: int, header: tuple[int, str, list[str]] | None) -> int | None:
    """Where nothing names the format, text above a header or a JSON object may be a title, or prompts."""
    if header:
        return header[0] if header[0] > filled else None
    return next((number for number, line in enumerate(head, 1) if line.startswith('{"') and '"prompt"' in line), None)


def _by_line(lines: Iterator[str], read: Callable[[str], dict[str, Any]]) -> Iterator[_Read]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                _check_text(line, "invalid_json" if read is _json_fields else "invalid_row")
                yield number, read(line), None
            except RequestError as error:
                yield number, {}, error


def _by_record(lines: Iterator[str], start: int, separator: str, columns: Columns) -> Iterator[_Read]:
    for number, cells in table_records(lines, start, separator, len(columns.header)):
        try:
            if isinstance(cells, str):
                raise RequestError(None, f"it {cells}", "invalid_row")
            _check_text("".join(cells), "invalid_row")
            if cells != columns.header:  # files that were joined repeat it
                yield number, *columns.fields(cells)
        except RequestError as error:
            yield number, {}, error


def _check_text(text: str, code: str) -> None:
    if TOO_LONG.strip() in text:
        raise RequestError(None, f"longer than the limit of {MAX_LINE >> 20} MiB", "too_long")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(None, "not UTF-8; save the file as UTF-8", code) from None
    if "\0" in text:
        raise RequestError(None, "holds NUL bytes; save the file as UTF-8", code)


def _json_fields(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise RequestError(None, f"not JSON ({reason}); JSON Lines has one object a line", "invalid_json") from None
    if not isinstance(fields, dict):
        raise RequestError(None, 'not an object such as {"prompt": "The lake"}', "invalid_json")
    return fields
