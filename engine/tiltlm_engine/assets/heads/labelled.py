"""Reads labelled text: CSV and TSV, JSON Lines, and fastText's `__label__` lines."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tiltlm_engine.base.errors import TiltError, few
from tiltlm_engine.base.files import format_suffix, text_lines
from tiltlm_engine.base.records import (
    HEADER_LINES,
    JSON_SUFFIXES,
    find_header,
    json_records,
    numbered_header,
    places_named,
    tab_cells,
    table_rows,
    tell_guess,
    value_at,
)

TEXT_COLUMNS = ("text", "sentence", "review", "content", "comment", "phrase")
LABEL_COLUMNS = ("label", "class", "sentiment", "category", "target", "topic")
MARK = re.compile(r"(?:^|\s)__label__(\S+)")

Guesses = dict[str, None]  # in order, each once
Example = tuple[str, str]  # text and label


def read_labelled(path: Path, text_column: str | None = None, label_column: str | None = None) -> list[Example]:
    texts, labels = (text_column,) if text_column else TEXT_COLUMNS, (label_column,) if label_column else LABEL_COLUMNS
    with text_lines(path) as stream:
        head = list(itertools.islice(stream, HEADER_LINES))
        lines, filled = itertools.chain(head, stream), [line.strip() for line in head if line.strip()]
        guesses, suffix = dict[str, None](), format_suffix(path)
        numbers = [own for own in (text_column, label_column) if own]
        if suffix in JSON_SUFFIXES or not filled:
            rows = _from_json(lines, texts, labels, guesses)
        elif any(MARK.search(line) for line in filled[:2]):
            rows = _from_marks(lines)
        elif (found := find_header(head, [texts, labels], suffix)) and found[0]:
            start, separator, header = found
            text, label = _columns(start, header, texts, labels, guesses)
            cells = _rows(list(lines)[start:], start, separator, len(header))
            rows = ((number, own[text], own[label]) for number, own in cells)
        elif not all(map(str.isdecimal, numbers)):
            raise TiltError(f"no line names both columns, {text_column or 'text'!r} and {label_column or 'label'!r}")
        else:
            rows = _without_header(list(lines), suffix, text_column, label_column, guesses)
        examples = [_example(*row) for row in rows]
        if not examples:
            raise TiltError("it holds no examples")
    if guesses:
        tell_guess(path, "; ".join(guesses))
    return examples


def _example(number: int, text: Any, label: Any) -> Example:
    if not isinstance(text, str) or not text.strip():
        raise TiltError(f"line {number} has no text")
    if not isinstance(label, str | int | float) or not str(label).strip() or label != label:
        raise TiltError(f"line {number} has no label, or several")
    # A data frame writes 1.0 for 1, and JSON can spell half a surrogate pair.
    label = re.sub(r"^(-?\d+)\.0+$", r"\1", str(label).strip())
    return text.strip().encode(errors="replace").decode(), label


def _column(number: int, names: Sequence[str], wanted: Sequence[str], role: str, guesses: Guesses) -> int:
    """The role's own name settles it. Of its other names, the line may have only one."""
    places = places_named(names, wanted[:1]) or [place for name in wanted for place in places_named(names, [name])]
    if len(places) != 1:
        found = few([names[place] for place in places] or names)
        raise TiltError(
            f"line {number} needs one field named {wanted[0]!r}, and has {found}; choose with --{role}-column"
        )
    if not places_named(names, wanted[:1]):
        guesses[f"{names[places[0]]!r} as the {role}"] = None
    return places[0]


def _columns(
    number: int, names: Sequence[str], texts: Sequence[str], labels: Sequence[str], guesses: Guesses
) -> tuple[int, int]:
    return _column(number, names, texts, "text", guesses), _column(number, names, labels, "label", guesses)


def _from_json(
    lines: Iterator[str], texts: Sequence[str], labels: Sequence[str], guesses: Guesses
) -> Iterator[tuple[int, Any, Any]]:
    for number, record in json_records(lines):
        for name in (name for name in (texts[0], labels[0]) if "." in name):
            with contextlib.suppress(KeyError):
                record[name] = value_at(record, name)
        values, (text, label) = list(record.values()), _columns(number, list(record), texts, labels, guesses)
        yield number, values[text], values[label]


def _from_marks(lines: Iterator[str]) -> Iterator[tuple[int, Any, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            marks = MARK.findall(line)
            yield number, MARK.sub("", line), marks[0] if len(marks) == 1 else None


def _rows(lines: list[str], start: int, separator: str, width: int) -> list[tuple[int, list[str]]]:
    """Many TSV files quote nothing, and a stray quote would swallow the lines after it. Whole lines show that kind."""
    filled = [(number, line) for number, line in enumerate(lines, start + 1) if line.strip()]
    if separator == "\t" and all(line.count("\t") == width - 1 for _, line in filled):
        return [(number, tab_cells(line)) for number, line in filled]
    return list(table_rows(lines, start, separator, width))


def _without_header(
    lines: list[str], suffix: str, text_column: str | None, label_column: str | None, guesses: Guesses
) -> Iterator[tuple[int, Any, Any]]:
    """Columns are given by number. Otherwise the labels are the column with the fewest distinct values."""
    lines = [line.rstrip() + "\n" for line in lines]
    _, separator, names = numbered_header(list(filter(str.strip, lines))[:HEADER_LINES], suffix) or (0, "", [])
    given = [int(own) - 1 if own else None for own in (text_column, label_column)]
    if not names or (len(names) > 2 and given[0] is None) or not {text_column, label_column} <= {*names, None}:
        raise TiltError(
            "its lines are not a text and a label each, and no header names a text and a label column; give their "
            "names or numbers with --text-column and --label-column, or give one label to all its lines as LABEL=FILE"
        )
    rows, (text, label) = _rows(lines, 0, separator, len(names)), given
    if given != [None, None] and places_named(rows[0][1], TEXT_COLUMNS + LABEL_COLUMNS):
        guesses[f"line {rows.pop(0)[0]} as a header"] = None
    if label is None:
        kinds = sorted(
            (len({own[at].strip().lower() for _, own in rows}), at) for at in range(len(names)) if at != text
        )
        few_kinds = [at for count, at in kinds if 1 < count <= len(rows) / 2]
        if kinds[1:] and (kinds[0][0] == kinds[1][0] or (len(names) > 2 and len(few_kinds) != 1)):
            raise TiltError("more than one column could hold the labels; give its number with --label-column")
        label = few_kinds[0] if len(names) > 2 else kinds[0][1]
    text = 1 - label if text is None else text
    if None in given:
        guesses[f"column {text + 1} as the text and column {label + 1} as the label, with no header"] = None
    return ((number, cells[text], cells[label]) for number, cells in rows)
