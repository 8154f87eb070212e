"""A batch's input as rows. One that cannot be read is a row too, with a fault."""

import contextlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from tiltlm.batch import arrays, openai_files, parquet
from tiltlm.batch.columns import Columns, object_row, with_prompt
from tiltlm.batch.prompting import Prompting
from tiltlm.batch.rows import InputRow
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.files import MAX_LINE, READ_ERRORS, STDIN, decompressed, format_suffix, open_bytes
from tiltlm_engine.base.records import HEADER_LINES, JSON_SUFFIXES, find_header, places_named, table_records

FORMATS = ("jsonl", "csv", "tsv", "parquet", "lines")
BY_SUFFIX = dict.fromkeys(JSON_SUFFIXES, "jsonl") | {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
PEEKED = 4096  # bytes
TOO_LONG = "\0too long\n"  # stands for a line past the limit; no readable line has a NUL


@dataclass(frozen=True)
class Source:
    path: Path
    format: str | None = None
    prompt_column: str | None = None
    copy: Path | None = None  # of a pipe's content, where that must be read twice
    prompting: Prompting = field(default_factory=Prompting)
    ignore_tools: bool = False
    labels: tuple[str, ...] = ("",)

    @property
    def kind(self) -> str | None:
        return self.format or BY_SUFFIX.get(format_suffix(self.path))

    @property
    def is_file(self) -> bool:
        return self.copy is not None or (self.path != STDIN and self.path.is_file())

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    def open(self) -> IO[bytes]:
        return open_bytes(self.copy or self.path)

    def rows(self, limit: int | None = None) -> Iterator[InputRow]:
        """Each of the first so many comes once for each label, unless it is faulty or has controls of its own."""
        numbers = itertools.count()
        for row in itertools.islice(self._given_rows(), limit):
            for label in ("",) if row.fault or row.fields.get("controls") is not None else self.labels:
                yield replace(row, number=next(numbers), given_number=row.number, label=label)

    def _given_rows(self) -> Iterator[InputRow]:
        try:
            with self.open() as raw:
                then = os.fstat(raw.fileno())
                for number, row in enumerate(self._rows(raw)):
                    yield self.prompting.applied(replace(row, number=number))
            now = self.path.stat() if self.is_file and not self.copy else then
            if now.st_size < then.st_size or not os.path.samestat(now, then):
                raise TiltError("it was replaced or cut short while it was read")
        except (TiltError, *READ_ERRORS) as error:
            raise TiltError(f"{self}: {getattr(error, 'strerror', None) or error}") from None

    def count_lines(self) -> int:
        """Or rows, where the file has no lines."""
        lines = 0
        with contextlib.suppress(TiltError, *READ_ERRORS), self.open() as raw, decompressed(raw, self.path) as content:
            if self.kind == "parquet":
                return parquet.opened(raw).metadata.num_rows
            if self._is_array(content):
                return sum(1 for _ in arrays.items(_text(content)))
            for block in iter(lambda: content.read(1 << 20), b""):
                lines += block.count(b"\n") or block.count(b"\r")
        return lines

    def _rows(self, raw: IO[bytes]) -> Iterator[InputRow]:
        if self.kind == "parquet":
            return self._parquet_rows(raw)
        if self._is_array(content := decompressed(raw, self.path)):
            items = enumerate(arrays.items(_text(content)), 1)
            return self._of_objects(replace(_object(number, item), unit="row") for number, item in items)
        return self._read(_lines(_text(content)))

    def _is_array(self, content: Any) -> bool:
        return self.kind in (None, "jsonl") and arrays.opens_one(content.peek(PEEKED), self.kind is not None)

    def _parquet_rows(self, raw: IO[bytes]) -> Iterator[InputRow]:
        table = parquet.opened(raw)
        outer = [[*names, names[0].partition(".")[0]] for names in self._wanted]  # a dotted name reaches into a struct
        if not all(places_named(table.schema_arrow.names, names) for names in outer):
            raise self._no_column(", ".join(table.schema_arrow.names))
        columns = Columns(table.schema_arrow.names, self.prompt_column, "it")
        for number, cells in enumerate(parquet.rows(table), 1):
            if any(cell is not None for cell in cells):
                row = replace(columns.row(number, cells), unit="row")
                yield with_prompt(row, self.prompt_column) if self.prompt_column and "." in self.prompt_column else row

    def _of_objects(self, rows: Iterator[InputRow]) -> Iterator[InputRow]:
        is_openai = False
        for row in rows:
            if is_openai := is_openai or openai_files.is_request(row.fields):
                yield openai_files.request_row(row, self.ignore_tools)
            elif self.prompting.template or self.prompt_column:
                yield row if row.fault else object_row(row, self.prompt_column)
            else:
                yield row

    @property
    def _wanted(self) -> list[list[str]]:
        """A header must have one name of each list."""
        named = [[name] for name in self.prompting.columns]
        return named or [[self.prompt_column] if self.prompt_column else ["prompt", "messages"]]

    def _no_column(self, beginning: str) -> TiltError:
        if self.prompting.template:
            names = ", ".join(map(repr, self.prompting.columns))
            return TiltError(f"no header has all of the template's columns, {names} (it begins {beginning[:200]!r})")
        return TiltError(
            f"no column is named {self._wanted[0][0]!r} (it begins {beginning[:80]!r}); choose one with "
            "--prompt-column or several with --template, or take each line as a prompt with --format lines"
        )

    def _read(self, lines: Iterator[str]) -> Iterator[InputRow]:
        kind = self.kind or (self.prompt_column and "csv")
        head = _through_first_text(lines)
        first = head[-1].strip() if head else ""
        if not first:
            return
        if first[0] in "\udcff\udcfe" or ("\0" in first and head[-1] != TOO_LONG):
            raise TiltError("this is not UTF-8 text; save it as UTF-8, and give a compressed file by its name")
        if kind in (None, "jsonl") and "".join(first[:99].split()).startswith("[{"):
            raise TiltError("too much white space stands before its JSON array")
        if kind == "jsonl" or (not self.kind and "".join(first[:99].split()).startswith('{"')):
            yield from self._of_objects(_by_line(itertools.chain(head, lines), _json_row))
            return

        header = None
        if kind != "lines":
            filled = len(head)
            head += itertools.islice(lines, HEADER_LINES)
            header = find_header(head, self._wanted, f".{kind}")
            if (kind or set(self.prompting.columns) - {"prompt"}) and not header:
                raise self._no_column(first)
            if not kind and (place := _doubtful(head, filled, header)):
                raise TiltError(f"line {place} looks like a header or a request; say which it is with --format")
        if header:
            start, separator, cells = header
            columns = Columns(cells, self.prompt_column, f"line {start}")
            guess = None if kind and start else f"line {start} as a header" if start else "its first line as a row"
            for row in _by_record(itertools.chain(head[start:], lines), start, separator, columns):
                yield replace(row, guess=guess) if guess else row
        else:
            yield from _by_line(itertools.chain(head, lines), _prompt_row)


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


def _by_line(lines: Iterator[str], read: Callable[[int, str], InputRow]) -> Iterator[InputRow]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                _check_text(line, "invalid_json" if read is _json_row else "invalid_row")
                yield read(number, line)
            except RequestError as error:
                yield InputRow(number, {}, error)


def _by_record(lines: Iterator[str], start: int, separator: str, columns: Columns) -> Iterator[InputRow]:
    for number, cells in table_records(lines, start, separator, len(columns.header)):
        try:
            if isinstance(cells, str):
                raise RequestError(None, f"it {cells}", "invalid_row")
            _check_text("".join(cells), "invalid_row")
            if cells != columns.header:  # files that were joined repeat it
                yield replace(columns.row(number, cells), separator=separator)
        except RequestError as error:
            yield InputRow(number, {}, error, separator=separator)


def _check_text(text: str, code: str) -> None:
    if TOO_LONG.strip() in text:
        raise RequestError(None, f"longer than the limit of {MAX_LINE >> 20} MiB", "too_long")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(None, "not UTF-8; save the file as UTF-8", code) from None
    if "\0" in text:
        raise RequestError(None, "holds NUL bytes; save the file as UTF-8", code)


def _json_row(number: int, line: str) -> InputRow:
    try:
        return _object(number, json.loads(line))
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise RequestError(None, f"not JSON ({reason}); JSON Lines has one object a line", "invalid_json") from None


def _object(number: int, value: Any) -> InputRow:
    if isinstance(value, dict):
        return InputRow(number, value, cells=value)
    return InputRow(number, {}, RequestError(None, 'not an object such as {"prompt": "The lake"}', "invalid_json"))


def _prompt_row(number: int, line: str) -> InputRow:
    return _object(number, {"prompt": line.removesuffix("\n")})


def _text(content: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(content, "utf-8-sig", "surrogateescape")
