"""Reads labelled text: CSV and TSV, JSON Lines, and fastText's `__label__` lines."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import format_suffix, text_lines
from tiltlm_engine.base.records import (
    HEADER_LINES,
    JSON_SUFFIXES,
    find_header,
    json_records,
    places_named,
    tab_cells,
    table_rows,
)

TEXT_COLUMNS = ("text", "sentence", "review", "content", "comment", "phrase")
LABEL_COLUMNS = ("label", "class", "sentiment", "category", "target", "topic")
MARK = re.compile(r"(?:^|\s)__label__(\S+)")

Example = tuple[str, str]  # text and label


def read_labelled(path: Path, text_column: str | None = None, label_column: str | None = None) -> list[Example]:
    texts, labels = (text_column,) if text_column else TEXT_COLUMNS, (label_column,) if label_column else LABEL_COLUMNS
    with text_lines(path) as stream:
        head = list(itertools.islice(stream, HEADER_LINES))
        lines, filled = itertools.chain(head, stream), [line.strip() for line in head if line.strip()]
        if format_suffix(path) in JSON_SUFFIXES:
            rows = _from_json(lines, texts, labels)
        elif any(MARK.search(line) for line in filled[:2]):
            rows = _from_marks(lines)
        elif found := find_header(head, [texts, labels], format_suffix(path)):
            start, separator, header = found
            rows = _from_table(itertools.islice(lines, start, None), start, separator, header, texts, labels)
        elif text_column or label_column:
            raise TiltError(f"no line names both columns, {text_column or 'text'!r} and {label_column or 'label'!r}")
        else:
            rows = _from_pairs(list(lines))
        examples = [_example(*row) for row in rows]
        if not examples:
            raise TiltError("it holds no examples")
    return examples


def _example(number: int, text: Any, label: Any) -> Example:
    if not isinstance(text, str) or not text.strip():
        raise TiltError(f"line {number} has no text")
    if not isinstance(label, str | int | float) or not str(label).strip() or label != label:
        raise TiltError(f"line {number} has no label, or several")
    # A data frame writes 1.0 for 1, and JSON can spell half a surrogate pair.
    label = re.sub(r"^(-?\d+)\.0+$", r"\1", str(label).strip())
    return text.strip().encode(errors="replace").decode(), label


def _column(number: int, names: Sequence[str], wanted: Sequence[str], flag: str) -> int:
    places = places_named(names, wanted)
    if len(places) != 1:
        raise TiltError(f"line {number} needs one field named {wanted[0]!r}, and has {list(names)}; choose with {flag}")
    return places[0]


def _columns(number: int, names: Sequence[str], texts: Sequence[str], labels: Sequence[str]) -> tuple[int, int]:
    return _column(number, names, texts, "--text-column"), _column(number, names, labels, "--label-column")


def _from_json(lines: Iterator[str], texts: Sequence[str], labels: Sequence[str]) -> Iterator[tuple[int, Any, Any]]:
    for number, record in json_records(lines):
        values, (text, label) = list(record.values()), _columns(number, list(record), texts, labels)
        yield number, values[text], values[label]


def _from_marks(lines: Iterator[str]) -> Iterator[tuple[int, Any, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            marks = MARK.findall(line)
            yield number, MARK.sub("", line), marks[0] if len(marks) == 1 else None


def _from_table(
    lines: Iterator[str], start: int, separator: str, header: list[str], texts: Sequence[str], labels: Sequence[str]
) -> Iterator[tuple[int, Any, Any]]:
    text, label = _columns(start, header, texts, labels)
    for number, cells in _rows(list(lines), start, separator, len(header)):
        yield number, cells[text], cells[label]


def _rows(lines: list[str], start: int, separator: str, width: int) -> list[tuple[int, list[str]]]:
    """Many TSV files quote nothing, and a stray quote would swallow the lines after it. Whole lines show that kind."""
    filled = [(number, line) for number, line in enumerate(lines, start + 1) if line.strip()]
    if separator == "\t" and all(line.count("\t") == width - 1 for _, line in filled):
        return [(number, tab_cells(line)) for number, line in filled]
    return list(table_rows(lines, start, separator, width))


def _from_pairs(lines: list[str]) -> Iterator[tuple[int, Any, Any]]:
    """Two columns and no header. The labels are the column with fewer distinct values."""
    lines = [line.rstrip() + "\n" for line in lines]
    filled = [line for line in lines if line.strip()][:HEADER_LINES]
    separator = next((separator for separator in "\t;," if all(separator in line for line in filled)), None)
    if not separator or any(line.count("\t") > 1 for line in filled):
        raise TiltError(
            "its lines are not a text and a label each, and no header names a text and a label column; "
            "name them with --text-column and --label-column, or give one label to all its lines as LABEL=FILE"
        )
    rows = _rows(lines, 0, separator, 2)
    first, second = (len({cells[column].strip().lower() for _, cells in rows}) for column in (0, 1))
    label = 0 if first < second else 1
    return ((number, cells[1 - label], cells[label]) for number, cells in rows)
