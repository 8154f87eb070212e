"""Reads training data from any table: texts, labelled texts and pairs."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tiltlm_engine.base import tables
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.tables import NUMBER, Table, find_columns, log_guess, open_table, parse_number, parse_text

TEXT_COLUMNS = ("text", "sentence", "review", "content", "comment", "phrase")
LABEL_COLUMNS = ("label", "class", "sentiment", "category", "target", "topic")
FASTTEXT_LABEL = re.compile(r"(?:^|\s)__label__(\S+)")
MISSING_NUMBER = re.compile(r"none|nil|[-–—?.]+", re.IGNORECASE)  # among words, these may be labels

Example = tuple[str, str]  # text and label
Rows = list[tuple[str, list[Any]]]  # each row's location in the file, and its cells


def read_texts(path: Path, column: str | None = None, default_names: Sequence[str] = TEXT_COLUMNS) -> list[str]:
    """Reads a table's `column`, or the one with a default name, or its only one; or else the lines of plain text."""
    names = [column] if column else default_names
    with open_table(path) as table:
        last_line = None if table.format or column else table.first_line_if_headerlike()
        if not table.find_header(names, last_line=last_line) and table.format:
            table.find_separator()
        name = table.column(names, "--text-column", allow_single=not (column and table.format))
        if table.separator and not (table.format and table.has_column_names):
            guess = f"line {table.header_line} as a header" if table.has_column_names else "its first row as data"
            log_guess(path, guess)
        if texts := [text for location, [cell] in table.select(name) if (text := parse_text(location, cell))]:
            return texts
        raise TiltError("it is empty")


def read_labelled(
    path: Path,
    text_column: str | None = None,
    label_column: str | None = None,
    pair: Sequence[str] = (),
    known_labels: Collection[str] = (),
) -> list[Example]:
    """Reads (text, label) examples. If the table has both columns of `pair`, each text's label is its column's name."""
    texts, labels = [text_column] if text_column else TEXT_COLUMNS, [label_column] if label_column else LABEL_COLUMNS
    pair_columns = [] if text_column or label_column or any(map(str.isdecimal, pair)) else [[x] for x in pair]
    with open_table(path) as table:
        is_fasttext = any(map(FASTTEXT_LABEL.search, list(filter(str.strip, table.head()))[:2]))
        if not is_fasttext:  # tried first, or a data row that holds both words of `pair` would pass for a header
            table.find_header(texts, labels)
        if is_fasttext:  # an unsplit table has each whole line in its column "1"
            rows = [(location, _split_fasttext_line(line)) for location, [line] in table.select("1")]
        elif pair_columns and table.find_header(*pair_columns):
            rows = _pair_rows(table, pair)
        elif table.has_column_names:
            flag = "--text-column" + ", or a pair's two with --toward and --away" * bool(pair)
            rows = list(table.select(table.column(texts, flag), table.column(labels, "--label-column")))
        else:
            rows = _headerless_rows(table, text_column, label_column, bool(pair))
        if not rows:
            raise TiltError("it holds no examples")
        if empty := next((location for location, (text, _) in rows if not parse_text(location, text)), None):
            raise TiltError(f"{empty} has no text")
        names = normalise_labels([(location, label) for location, (_, label) in rows], [*known_labels, *pair])
        if tables.TOTAL.fullmatch(str(rows[-1][1][0]).strip()) and names.count(names[-1]) == 1:
            raise TiltError(f"{rows[-1][0]} is a total, and no example; remove it")
        return [(parse_text(location, text), name) for (location, (text, _)), name in zip(rows, names, strict=True)]


def read_reply_pairs(path: Path, prompt_column: str, pair: Sequence[str]) -> list[list[list[dict[str, str]]]]:
    """Reads a table of prompts with two replies each. Returns each row's two chats, in the order of `pair`."""
    with open_table(path) as table:
        if not table.find_header([prompt_column], pair[:1], pair[1:]):
            table.find_separator()
        rows = _complete_rows(table, [table.column([prompt_column], "--prompt-column"), *_pair_columns(table, pair)])
        if not rows:
            raise TiltError("it holds no examples")
        texts = ([parse_text(location, cell) for cell in cells] for location, cells in rows)
        return [
            [[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}] for reply in replies]
            for prompt, *replies in texts
        ]


def _split_fasttext_line(line: str) -> list[Any]:
    """Returns the line's text and its label, which is None if it has several."""
    labels = FASTTEXT_LABEL.findall(line)
    return [FASTTEXT_LABEL.sub("", line), None if len(labels) > 1 else "".join(labels)]


def normalise_label(label: object) -> str:
    """Returns the label as stripped text, with one spelling for a whole number: 1.0, `1.` and `1,0` are 1."""
    name = str(label).strip()
    is_float = NUMBER.fullmatch(name) and re.search(r"[.eE−]|,00?$", name)
    return str(int(parse_number(name))) if is_float and parse_number(name).is_integer() else name


def normalise_labels(labels: Sequence[tuple[str, Any]], known: Collection[str] = ()) -> list[str]:
    """Normalises the labels of (location, label) pairs. One that means a missing value is refused, unless `known`."""
    names = ["" if label is None or isinstance(label, list | dict) else normalise_label(label) for _, label in labels]
    distinct = set(names)
    doubtful = {name for name in distinct if MISSING_NUMBER.fullmatch(name)}  # "none", "?": missing only among numbers
    missing = {name for name in distinct if tables.MISSING.fullmatch(name)}
    missing |= doubtful if all(map(NUMBER.fullmatch, distinct - doubtful - missing)) else set()
    missing -= {name for name in missing if find_columns(known, [name])}
    for (location, _), name in zip(labels, names, strict=True):
        if name in missing:
            reason = f"only {name!r}, a missing value" if name else "or several"
            raise TiltError(f"{location} has no label, {reason}")
    # "+1" and "01" become "1" if that spelling occurs too.
    return [bare if (bare := re.sub(r"^\+?0*(?=\d+$)", "", name)) in distinct else name for name in names]


def _pair_rows(table: Table, pair: Sequence[str]) -> Rows:
    """Returns (location, [text, column name]) for both columns of `pair`. A row that lacks either is left out."""
    rows = _complete_rows(table, _pair_columns(table, pair))
    return [(location, [texts[i], pair[i]]) for location, texts in rows for i in (0, 1)]


def _pair_columns(table: Table, pair: Sequence[str]) -> list[str]:
    return [table.column(pair[:1], "--toward"), table.column(pair[1:], "--away")]


def _complete_rows(table: Table, columns: Sequence[str]) -> Rows:
    rows = list(table.select(*columns))
    if incomplete := {location: None for location, texts in rows if not all(parse_text(location, x) for x in texts)}:
        message = "%s: left out %d of %d pairs, which lack a side, the first on %s"
        logging.getLogger("tiltlm").warning(message, table.path, len(incomplete), len(rows), next(iter(incomplete)))
    return [row for row in rows if row[0] not in incomplete]


def _headerless_rows(table: Table, text: str | None, label: str | None, may_be_pairs: bool) -> Rows:
    """Returns (text, label) rows by column number. By default the labels are the column with the fewest values."""
    rows = list(table.records()) if table.find_separator() else []
    columns = [name for name in table.header if any(row.get(name) != "" for _, row in rows)]
    # The first row is a header if it holds a usual column name, such as "text", that no later row repeats.
    known = [x for x in columns if find_columns(TEXT_COLUMNS + LABEL_COLUMNS, [str(rows[0][1].get(x))])]
    has_header = any(all(row.get(x) != rows[0][1][x] for _, row in rows[1:]) for x in known)
    pair_hint = ", or a pair's two columns with --toward and --away" * may_be_pairs
    is_clear = (len(columns) == 2 or (columns[2:] and text)) and {text, label} <= {*columns, None}
    if not is_clear or (has_header and not (text or label)):
        raise TiltError(
            f"no header names a text and a label column (it {table.describe()}); give their names or numbers with "
            f"--text-column and --label-column{pair_hint}, or give one label to all its texts as LABEL=FILE"
        )
    if has_header:
        log_guess(table.path, f"{rows.pop(0)[0]} as a header")
    guessed = not (text and label)
    if not label:
        num_values = {x: len({str(row.get(x)).strip().lower() for _, row in rows}) for x in columns if x != text}
        fewest = [x for x in num_values if num_values[x] == min(num_values.values())]
        fitting = [x for x in num_values if 1 < num_values[x] <= len(rows) / 2] if columns[2:] else fewest
        if len(fitting) != 1:
            advice = f"give its number with --label-column{pair_hint}"
            raise TiltError(f"it is not plain which column holds the labels (it {table.describe()}); {advice}")
        label = fitting[0]
    text = text or next(name for name in columns if name != label)
    if guessed:
        log_guess(table.path, f"column {text} as the text and column {label} as the label, with no header")
    return [(location, [row.get(text), row.get(label)]) for location, row in rows]
