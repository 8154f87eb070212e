"""Reads a valence lexicon from a table of words and scores: NRC VAD 1 or 2, VADER, JSON, or a spreadsheet's export."""

import contextlib
import json
import re
from itertools import chain, islice
from pathlib import Path

from tiltlm_engine.base import tables
from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.base.files import format_suffix, open_lines
from tiltlm_engine.base.tables import HEADER_LINES, NUMBER, Table, cell_text, find_columns, open_table, parse_number

WORD_COLUMNS = ("word", "term", "token", "lemma")
VALENCE_COLUMNS = ("valence", "v.mean.sum", "sentiment", "polarity", "score", "value")
NRC_VERSION_2 = ["term", "valence", "arousal", "dominance"]
NOT_VALENCES = re.compile(r"(^|[\W_])(rank|id|index|count|n|no|freq|frequency|sd|std|stdev)($|[\W_\d])", re.IGNORECASE)

Entries = dict[str, tuple[float, str]]  # each word's score, and its location in the file


def read_valences(path: Path, scale: tuple[float, float] | None, column: str | None) -> dict[str, float]:
    """Returns each word's score, rescaled from `scale` to run from 0 to 1. Logs whatever it had to guess."""
    entries = _read_json_object(path) if format_suffix(path) == ".json" else None
    guesses: list[str] = []
    with open_table(path, comment="# ") as table:
        entries = entries or _read_table(table, column, guesses)
        low, high = scale or _infer_scale({word: score for word, (score, _) in entries.items()}, table.header)
        for word, (score, location) in entries.items():
            if not min(low, high) <= score <= max(low, high):
                raise TiltError(f"{location}: {word!r} has {score:g}, outside the scale from {low:g} to {high:g}")
    if not scale:
        guesses.append(f"{low:g} as the most negative and {high:g} as the most positive")
    if guesses:
        tables.log_guess(path, "; ".join(guesses))
    return {word: (score - low) / (high - low) for word, (score, _) in entries.items()}


def _infer_scale(scores: dict[str, float], header: list[str]) -> tuple[float, float]:
    """Infers the lexicon's scale, as (most negative, most positive), ignoring outliers and rows such as "Total"."""
    values = sorted([score for word, score in scores.items() if not tables.TOTAL.fullmatch(word)] or scores.values())
    max_outliers, inside = max(1, len(values) // 100), [value for value in values if abs(value) <= 1]
    if len(values) - len(inside) <= max_outliers and sum(value % 1 > 0 for value in inside) > 1:
        values = inside  # nearly all lie in [-1, 1] and some are fractions, so the rest are typing errors
    low, high = values[0], values[-1]
    # An outlier lies beyond a gap that is wider than the range of the rest.
    for cut in range(1, max_outliers + 1) if len(values) >= 8 else ():
        high = values[-cut - 1] if values[-cut] - values[-cut - 1] > values[-cut - 1] - values[0] > 0 else high
        low = values[cut] if values[cut] - values[cut - 1] > values[-1] - values[cut] > 0 else low
    if [name.casefold() for name in header] == NRC_VERSION_2 or -1 <= low < 0 and high <= 1:
        return -1, 1
    if low >= 0 and high <= 1:
        return 0, 1
    if low < 0:  # zero stays neutral
        low, high = min(low, -high), max(high, -low)
    if low == high:
        raise TiltError(f"every word has {low:g}, which tells no scale")
    return low, high


def _read_json_object(path: Path) -> Entries | None:
    """Returns the entries if the file is one JSON object, such as {"good": 0.9}, and otherwise None."""
    with open_lines(path) as lines:
        text, scores = "".join(lines), None
        with contextlib.suppress(ValueError, RecursionError):
            scores = json.loads(text)
        if not isinstance(scores, dict):
            return None
        return dict(_parse_entry(f"entry {i}", [word, str(x)], 0, 1) for i, (word, x) in enumerate(scores.items(), 1))


def _read_table(table: Table, column: str | None, guesses: list[str]) -> Entries:
    """Finds the header and the word and score columns, and reads all rows. Appends its guesses to `guesses`."""
    if not table.find_header(WORD_COLUMNS, [column] if column and not column.isdecimal() else VALENCE_COLUMNS):
        table.find_separator("\t;,| ", re.compile(r"\d").search)  # a comma may be a decimal one
    rows = ((row, [cell_text(row.cells.get(name)).strip() for name in table.header]) for row in table.rows())
    head = list(islice(rows, HEADER_LINES))
    cells = [row_cells for _, row_cells in head]
    is_entry = [any(map(_is_word, x)) and any(map(NUMBER.fullmatch, x)) for x in cells]
    if not any(is_entry):
        problem = next((f" ({table.unit} {row.line}: {row.error})" for row, _ in head if row.error), "")
        raise TiltError(f"none of its first {HEADER_LINES} rows is a word and a number{problem}")
    first = is_entry.index(True)
    start, header = (0, table.header) if table.has_column_names else _guess_header(cells[:first], cells[first])
    if start:
        guesses.append(f"line {head[start - 1][0].line} as {'the header' if header else 'a title'}")
    word_col, *others = find_columns(header, WORD_COLUMNS) or [i for i, x in enumerate(cells[first]) if _is_word(x)]
    guesses += [f"column {word_col + 1} as the words"] * bool(others)
    # Judged on several rows, so that a typo in the first row's score does not select another column.
    score_col = _choose_score_column(header, cells[start:], word_col, column)
    if not column and find_columns(header, VALENCE_COLUMNS[:1]) != [score_col]:
        guesses.append(f"column {repr(header[score_col]) if header else score_col + 1} as the valences")
    return dict(_parse_entry(table.check_row(row), x, word_col, score_col) for row, x in chain(head[start:], rows))


def _parse_entry(location: str, cells: list[str], word_col: int, score_col: int) -> tuple[str, tuple[float, str]]:
    if not cells[word_col] or not NUMBER.fullmatch(cells[score_col]):
        raise TiltError(f"{location} is not a word and a number: {preview(cells)}")
    return cells[word_col], (parse_number(cells[score_col]), location)


def _guess_header(above: list[list[str]], first: list[str]) -> tuple[int, list[str]]:
    """Given the rows above the first valid entry, returns the row where entries begin, and the header or []."""
    # The rows that, past column 1, have a cell wherever the entry has one. Any other is taken for a title.
    full_rows = [i for i, row in enumerate(above) if all(x or not y for x, y in zip(row[1:], first[1:], strict=True))]
    if known := [i for i in full_rows if find_columns(above[i], WORD_COLUMNS + VALENCE_COLUMNS)]:
        return known[-1] + 1, above[known[-1]]  # entries begin right below it, so a malformed first one is reported
    for i in full_rows:
        cells = [x for x, y in zip(above[i], first, strict=True) if x and NUMBER.fullmatch(y)]
        if any(NUMBER.match(x.split()[-1]) or tables.MISSING.fullmatch(x) for x in cells):
            return i, []  # an entry with a typo in its number
    return len(above), above[-1] if len(above) - 1 in full_rows else []


def _choose_score_column(header: list[str], entries: list[list[str]], word_col: int, requested: str | None) -> int:
    numeric = sorted({i for cells in entries for i, x in enumerate(cells) if i != word_col and NUMBER.fullmatch(x)})
    names = {i: header[i] if any(header[i : i + 1]) else str(i + 1) for i in numeric}
    if requested:
        matches = find_columns(header, [requested]) or [i for i in numeric if str(i + 1) == requested]
    else:
        known = [i for name in VALENCE_COLUMNS for i in find_columns(header, [name])]
        # A first column with no name is a data frame's index, and not a score.
        non_index = [i for i in numeric if header[:1] not in ([""], ["column 1"]) or i]
        matches = find_columns(header, VALENCE_COLUMNS[:1]) or [i for i in known if i in numeric] or known or non_index
        matches = matches[:1] if not header and _is_known_layout(entries, word_col, numeric) else matches
    if len(matches) == 1:
        [best] = matches
        if requested or not (NOT_VALENCES.search(names.get(best, "")) or _is_counter([row[best] for row in entries])):
            return best
    unclear = "it is not plain which column holds the valences"
    problem = f"no column of numbers is named {requested!r}" if requested else unclear
    raise TiltError(f"{problem}; choose among {preview(list(names.values()))} with --lexicon-column, or as FILE#COLUMN")


def _is_known_layout(entries: list[list[str]], word_col: int, numeric: list[int]) -> bool:
    """Detects NRC VAD 1 (a word and three fractions) or VADER (a word, mean, spread and list of ratings)."""
    rows = [cells for cells in entries if len(cells) == 4]
    fractions = all(0 <= parse_number(x) <= 1 for cells in rows for x in cells[1:] if NUMBER.fullmatch(x))
    is_vader = numeric == [1, 2] and all(cells[3].startswith("[") for cells in rows)
    return bool(rows) and word_col == 0 and (is_vader or (numeric == [1, 2, 3] and fractions))


def _is_word(cell: str) -> bool:
    return bool(cell) and not NUMBER.fullmatch(cell)


def _is_counter(cells: list[str]) -> bool:
    """Returns whether a column's cells are consecutive integers, as a rank's or an id's are."""
    return len(cells) > 10 and all(x.isdecimal() and int(x) == int(cells[0]) + i for i, x in enumerate(cells))
