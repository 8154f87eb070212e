"""Reads a batch job's input file as rows. A row that cannot be parsed is yielded too, with its error."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from tiltlm.batch import openai_files
from tiltlm.batch.columns import (
    DRY_FIELDS,
    FIELDS,
    TOOL_FIELDS,
    Columns,
    PromptBuilder,
    row_from_object,
    take_prompt_from,
)
from tiltlm.batch.tasks import InputRow
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import STDIN, decompressed, open_input
from tiltlm_engine.base.tables import Table


@dataclass(frozen=True)
class Source:
    path: Path
    format: str | None = None
    prompt_column: str | None = None
    prompt_builder: PromptBuilder = field(default_factory=PromptBuilder)
    ignore_tools: bool = False
    labels: tuple[str, ...] = ("",)
    initial_stat: os.stat_result | None = None  # every read checks that the file has not changed since
    copy: Path | None = None  # a piped input, spooled to disk so that it can be read twice
    trust_quotes: bool = False  # a TSV's quotes may join whole rows, as they did in jobs of version 1
    knows_tools: bool = True  # false in a job that began before requests had `TOOL_FIELDS`, whose rows must not change

    @property
    def field_names(self) -> set[str]:
        return FIELDS if self.knows_tools else FIELDS - TOOL_FIELDS - DRY_FIELDS

    @property
    def is_file(self) -> bool:
        """Whether the input can be read more than once: it is a regular file, or a pipe that was copied to disk."""
        return self.copy is not None or (self.path != STDIN and self.path.is_file())

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)

    def open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Opens the input, or a pipe's copy on disk. Reads fail if the input has changed since the job began."""
        return open_input(self.copy or self.path, since=None if self.copy else self.initial_stat, name=self)

    def table(self, raw: IO[bytes]) -> Table:
        return Table(raw, self.path, self.format, trust_quotes=self.trust_quotes)

    def rows(self, limit: int | None = None) -> Iterator[InputRow]:
        """Yields the first `limit` rows, once per label to steer toward, unless invalid or with their own controls."""
        numbers = itertools.count()
        with self.open() as raw:
            for input_index, input_row in enumerate(itertools.islice(self._parse_rows(self.table(raw)), limit)):
                row = self.prompt_builder.apply(input_row)
                if self.ignore_tools and row.fields.get("tools") and row.fields.get("tool_choice") in (None, "auto"):
                    row = replace(row, fields={name: x for name, x in row.fields.items() if name != "tools"})
                labels = ("",) if row.error or row.fields.get("controls") is not None else self.labels
                row = self.prompt_builder.reject_empty_cells(row)
                for label in labels:
                    yield replace(row, number=next(numbers), input_index=input_index, label=label)

    def count_lines(self) -> int:
        """Returns the number of lines, or of rows for Parquet and JSON arrays, or 0 if the file cannot be read."""
        with contextlib.suppress(TiltError), self.open() as raw:
            if (table := self.table(raw)).unit == "row":
                return table.parquet.metadata.num_rows if table.format == "parquet" else sum(1 for _ in table.rows())
            raw.seek(0)
            content = decompressed(raw, self.path)
            return sum(chunk.count(b"\n") or chunk.count(b"\r") for chunk in iter(lambda: content.read(1 << 20), b""))
        return 0

    def _parse_rows(self, table: Table) -> Iterator[InputRow]:
        """Detects whether the input is JSON objects, a table with a header or a prompt a line, and yields its rows."""
        if table.format == "jsonl" and table.has_column_names:
            yield from self._parse_json_rows(table)
            return
        is_declared = bool(table.format or self.prompt_column)
        required = [[name] for name in self.prompt_builder.template_columns]
        required = required or [[self.prompt_column] if self.prompt_column else ["prompt", "messages"]]
        if table.format != "lines" and table.find_header(*required):
            if not is_declared and table.header_line > table.first_line:
                raise _ambiguous_format_error(table.header_line)
            yield from self._parse_table_rows(table, is_declared)
            return
        is_list = table.format == "lines" or (table.format == "jsonl" and table.header == ["1"])  # one unnamed column
        if not is_list and (is_declared or set(self.prompt_builder.template_columns) - {"prompt"}):
            if self.prompt_builder.template:
                names = ", ".join(map(repr, self.prompt_builder.template_columns))
                raise TiltError(f"no header has all of the template's columns, {names} (it {table.describe()})")
            raise TiltError(
                f"no column is named {required[0][0]!r} (it {table.describe()}); choose one with "
                "--prompt-column or several with --template, or take each line as a prompt with --format lines"
            )
        for number, line in enumerate([] if is_list else table.head(), 1):
            if line.startswith('{"') and '"prompt"' in line:
                raise _ambiguous_format_error(number)
        for number, cells, error in table.rows():
            fields = {} if error else {"prompt": cells.get("1")}
            yield InputRow(number, fields, error, fields, unit=table.unit)

    def _parse_json_rows(self, table: Table) -> Iterator[InputRow]:
        """Yields a row per JSON object. After one line in OpenAI's batch format, all are read in that format."""
        is_openai = False
        for line, cells, error in table.rows():
            row = InputRow(line, cells, error, cells, unit=table.unit)
            if is_openai := is_openai or openai_files.is_request_line(cells):
                row = openai_files.parse_request_line(row, self.ignore_tools)
                if not (self.knows_tools or (row.fields.get("tools") and row.fields.get("tool_choice") != "none")):
                    row = replace(row, fields={name: x for name, x in row.fields.items() if name not in TOOL_FIELDS})
            elif not error and (self.prompt_builder.template or self.prompt_column):
                row = row_from_object(row, self.prompt_column, self.field_names)
            yield row

    def _parse_table_rows(self, table: Table, is_declared: bool) -> Iterator[InputRow]:
        """Yields a table's rows as request fields. `is_declared`: the file's suffix or a flag says it is a table."""
        location = f"line {table.header_line}" if table.header_line else "it"  # the subject of an error message
        columns = Columns(table.header, self.prompt_column, location, self.field_names)
        # What was assumed about the header, for the log. With no header row, `table.header` numbers the columns.
        as_header = None if is_declared else f"line {table.header_line} as a header"
        guess = as_header if table.has_column_names else "its first row as data"
        is_nested = "." in (self.prompt_column or "") and table.format == "parquet"
        for line, cells, parse_error in table.rows():
            fields, error = ({}, parse_error) if parse_error else columns.to_fields(cells)
            cells = {} if parse_error else cells
            separator = table.separator or ","
            row = InputRow(line, fields, error, cells, unit=table.unit, separator=separator, header_guess=guess)
            yield take_prompt_from(row, str(self.prompt_column)) if is_nested else row


def _ambiguous_format_error(line: int) -> TiltError:
    """With no declared format, the text above a header or a JSON object could be a title or more prompts."""
    return TiltError(f"line {line} looks like a header or a request; say which it is with --format")
