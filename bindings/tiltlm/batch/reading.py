"""A batch's input as rows. One that cannot be read is a row too, with a fault."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from tiltlm.batch import openai_files
from tiltlm.batch.columns import Columns, Prompting, object_row, with_prompt
from tiltlm.batch.tasks import InputRow
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import STDIN, decompressed, reading
from tiltlm_engine.base.tables import Table


@dataclass(frozen=True)
class Source:
    path: Path
    format: str | None = None
    prompt_column: str | None = None
    prompting: Prompting = field(default_factory=Prompting)
    ignore_tools: bool = False
    labels: tuple[str, ...] = ("",)
    since: os.stat_result | None = None  # the file as the job found it, which every reading must see
    copy: Path | None = None  # of a pipe's content, where that must be read twice
    trust_quotes: bool = False  # a TSV's quotes may join whole rows, as they did in jobs of version 1

    @property
    def is_file(self) -> bool:
        return self.copy is not None or (self.path != STDIN and self.path.is_file())

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    def open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return reading(self.copy or self.path, since=None if self.copy else self.since, name=self)

    def table(self, raw: IO[bytes]) -> Table:
        return Table(raw, self.path, self.format, trust_quotes=self.trust_quotes)

    def rows(self, limit: int | None = None) -> Iterator[InputRow]:
        """Each of the first so many comes once for each label, unless it is faulty or has controls of its own."""
        numbers = itertools.count()
        with self.open() as raw:
            for place, given in enumerate(itertools.islice(self._rows(self.table(raw)), limit)):
                row = self.prompting.applied(given)
                labels = ("",) if row.fault or row.fields.get("controls") is not None else self.labels
                row = self.prompting.checked(row)
                for label in labels:
                    yield replace(row, number=next(numbers), given_number=place, label=label)

    def count_lines(self) -> int:
        """Or rows, where the file has no lines."""
        with contextlib.suppress(TiltError), self.open() as raw:
            if (table := self.table(raw)).unit == "row":
                return table.parquet.metadata.num_rows if table.format == "parquet" else sum(1 for _ in table.rows())
            raw.seek(0)
            content = decompressed(raw, self.path)
            return sum(block.count(b"\n") or block.count(b"\r") for block in iter(lambda: content.read(1 << 20), b""))
        return 0

    def _rows(self, table: Table) -> Iterator[InputRow]:
        if table.format == "jsonl" and table.has_names:
            yield from self._object_rows(table)
            return
        is_declared = bool(table.format or self.prompt_column)
        wanted = [[name] for name in self.prompting.columns]
        wanted = wanted or [[self.prompt_column] if self.prompt_column else ["prompt", "messages"]]
        if table.format != "lines" and table.find_header(*wanted):
            if not is_declared and table.header_line > table.first_line:
                raise _doubt(table.header_line)
            yield from self._column_rows(table, is_declared)
            return
        is_list = table.format == "lines" or (table.format == "jsonl" and table.header == ["1"])
        if not is_list and (is_declared or set(self.prompting.columns) - {"prompt"}):
            if self.prompting.template:
                names = ", ".join(map(repr, self.prompting.columns))
                raise TiltError(f"no header has all of the template's columns, {names} (it {table.beginning()})")
            raise TiltError(
                f"no column is named {wanted[0][0]!r} (it {table.beginning()}); choose one with "
                "--prompt-column or several with --template, or take each line as a prompt with --format lines"
            )
        for number, line in enumerate([] if is_list else table.head(), 1):
            if line.startswith('{"') and '"prompt"' in line:
                raise _doubt(number)
        for number, cells, fault in table.rows():
            fields = {} if fault else {"prompt": cells.get("1")}
            yield InputRow(number, fields, fault, fields, unit=table.unit)

    def _object_rows(self, table: Table) -> Iterator[InputRow]:
        is_openai = False
        for line, cells, fault in table.rows():
            row = InputRow(line, cells, fault, cells, unit=table.unit)
            if is_openai := is_openai or openai_files.is_request(cells):
                row = openai_files.request_row(row, self.ignore_tools)
            elif not fault and (self.prompting.template or self.prompt_column):
                row = object_row(row, self.prompt_column)
            yield row

    def _column_rows(self, table: Table, is_declared: bool) -> Iterator[InputRow]:
        columns = Columns(table.header, self.prompt_column, f"line {table.header_line}" if table.header_line else "it")
        header = None if is_declared else f"line {table.header_line} as a header"
        guess, dotted = header if table.has_names else "its first row as data", "." in (self.prompt_column or "")
        for line, cells, unread in table.rows():
            fields, fault = ({}, unread) if unread else columns.fields(cells)
            cells = {} if unread else cells
            row = InputRow(line, fields, fault, cells, unit=table.unit, separator=table.separator or ",", guess=guess)
            yield with_prompt(row, str(self.prompt_column)) if dotted and table.format == "parquet" else row


def _doubt(line: int) -> TiltError:
    """Where nothing names the format, text above a header or a JSON object may be a title, or prompts."""
    return TiltError(f"line {line} looks like a header or a request; say which it is with --format")
