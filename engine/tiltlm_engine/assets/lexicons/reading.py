"""Reads words and numbers from any table: NRC VAD in both versions, and whatever a spreadsheet saves."""

import contextlib
import itertools
import json
import re
from pathlib import Path

from tiltlm_engine.base import tables
from tiltlm_engine.base.errors import TiltError, few
from tiltlm_engine.base.files import format_suffix, text_lines
from tiltlm_engine.base.tables import HEADER_LINES, NUMBER, Table, as_number, cell_text, open_table, places_named

WORD_COLUMNS = ("word", "term", "token", "lemma")
VALENCE_COLUMNS = ("valence", "v.mean.sum", "sentiment", "polarity", "score", "value")
NRC_VERSION_2 = ["term", "valence", "arousal", "dominance"]
NO_VALENCES = re.compile(r"(^|[\W_])(rank|id|index|count|n|no|freq|frequency|sd|std|stdev)($|[\W_\d])", re.IGNORECASE)

Entries = dict[str, tuple[float, str]]  # each word's number, and its place


def read_valences(path: Path, scale: tuple[float, float] | None, column: str | None) -> dict[str, float]:
    entries, guesses = _object_entries(path) if format_suffix(path) == ".json" else None, list[str]()
    with open_table(path, comment="# ") as table:
        entries = entries or _table_entries(table, column, guesses)
        low, high = scale or _scale({word: score for word, (score, _) in entries.items()}, table.header)
        for word, (score, place) in entries.items():
            if not min(low, high) <= score <= max(low, high):
                raise TiltError(f"{place}: {word!r} has {score:g}, outside the scale from {low:g} to {high:g}")
    if guesses := guesses + [f"{low:g} as the most negative and {high:g} as the most positive"] * (not scale):
        tables.tell_guess(path, "; ".join(guesses))
    return {word: (score - low) / (high - low) for word, (score, _) in entries.items()}


def _scale(scores: dict[str, float], header: list[str]) -> tuple[float, float]:
    """A total or a slip is left outside it, to be reported, and does not rescale the other words."""
    values = sorted([score for word, score in scores.items() if not tables.TOTAL.fullmatch(word)] or scores.values())
    strays, inside = max(1, len(values) // 100), [value for value in values if abs(value) <= 1]
    if len(values) - len(inside) <= strays and sum(value % 1 > 0 for value in inside) > 1:
        values = inside
    low, high = values[0], values[-1]
    for cut in range(1, strays + 1) if len(values) >= 8 else ():  # a stray is beyond a gap wider than all the rest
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


def _object_entries(path: Path) -> Entries | None:
    """If the file is one JSON object, such as {"good": 0.9}."""
    with text_lines(path) as lines:
        text, scores = "".join(lines), None
        with contextlib.suppress(ValueError, RecursionError):
            scores = json.loads(text)
        if not isinstance(scores, dict):
            return None
        return dict(_entry(f"entry {at}", [word, str(x)], 0, 1) for at, (word, x) in enumerate(scores.items(), 1))


def _table_entries(table: Table, column: str | None, guesses: list[str]) -> Entries:
    if not table.find_header(WORD_COLUMNS, [column] if column and not column.isdecimal() else VALENCE_COLUMNS):
        table.find_separator("\t;,| ", re.compile(r"\d").search)  # a comma may be a decimal one
    rows = ((row, [cell_text(row.cells.get(name)).strip() for name in table.header]) for row in table.rows())
    head = list(itertools.islice(rows, HEADER_LINES))
    cells = [own for _, own in head]
    if (first := next((at for at, own in enumerate(cells) if _is_entry(own)), None)) is None:
        fault = next((f" ({table.unit} {row.line}: {row.fault})" for row, _ in head if row.fault), "")
        raise TiltError(f"none of its first {HEADER_LINES} rows is a word and a number{fault}")
    start, header = (0, table.header) if table.has_names else _header(cells[:first], cells[first])
    if start:
        guesses.append(f"line {head[start - 1][0].line} as {'the header' if header else 'a title'}")
    word, *others = places_named(header, WORD_COLUMNS) or [at for at, x in enumerate(cells[first]) if _is_word(x)]
    guesses += [f"column {word + 1} as the words"] * bool(others)
    # From all the first rows, so that a fault in the very first does not pass the choice to the next column.
    score = _score_column(header, cells[start:], word, column)
    if not column and places_named(header, VALENCE_COLUMNS[:1]) != [score]:
        guesses.append(f"column {repr(header[score]) if header else score + 1} as the valences")
    return dict(_entry(table.checked_place(row), own, word, score) for row, own in itertools.chain(head[start:], rows))


def _entry(place: str, cells: list[str], word: int, score: int) -> tuple[str, tuple[float, str]]:
    if not cells[word] or not NUMBER.fullmatch(cells[score]):
        raise TiltError(f"{place} is not a word and a number: {few(cells)}")
    return cells[word], (as_number(cells[score]), place)


def _header(above: list[list[str]], first: list[str]) -> tuple[int, list[str]]:
    """Among the rows above the first whole entry: where the entries begin, and a header that lacks the usual names."""
    whole = [at for at, cells in enumerate(above) if all(x or not y for x, y in zip(cells[1:], first[1:], strict=True))]
    if known := [at for at in whole if places_named(above[at], WORD_COLUMNS + VALENCE_COLUMNS)]:
        return known[-1] + 1, above[known[-1]]  # a bad row right below it is then no title
    for at in whole:
        cells = [x for x, y in zip(above[at], first, strict=True) if x and NUMBER.fullmatch(y)]
        if any(NUMBER.match(x.split()[-1]) or tables.MISSING.fullmatch(x) for x in cells):
            return at, []  # an entry with a slip in its number
    return len(above), above[-1] if len(above) - 1 in whole else []


def _score_column(header: list[str], entries: list[list[str]], word: int, asked: str | None) -> int:
    numbers = sorted({at for cells in entries for at, x in enumerate(cells) if at != word and NUMBER.fullmatch(x)})
    names = {at: header[at] if any(header[at : at + 1]) else str(at + 1) for at in numbers}
    if asked:
        fitting = places_named(header, [asked]) or [at for at in numbers if str(at + 1) == asked]
    else:
        known = [at for name in VALENCE_COLUMNS for at in places_named(header, [name])]
        # A data frame's own index has no name.
        unnamed = [at for at in numbers if header[:1] not in ([""], ["column 1"]) or at]
        fitting = places_named(header, VALENCE_COLUMNS[:1]) or [at for at in known if at in numbers] or known or unnamed
        fitting = fitting[:1] if not header and _is_known_layout(entries, word, numbers) else fitting
    if len(fitting) == 1 and (
        asked or not (NO_VALENCES.search(names.get(fitting[0], "")) or _counts_up(entries, fitting[0]))
    ):
        return fitting[0]
    fault = f"no column of numbers is named {asked!r}" if asked else "it is not plain which column holds the valences"
    raise TiltError(f"{fault}; choose among {few(list(names.values()))} with --lexicon-column, or as FILE#COLUMN")


def _is_known_layout(entries: list[list[str]], word: int, numbers: list[int]) -> bool:
    """NRC VAD 1 has three fractions after each word, and VADER a mean, its spread and a list of ratings."""
    rows = [cells for cells in entries if len(cells) == 4]
    fractions = all(0 <= as_number(x) <= 1 for cells in rows for x in cells[1:] if NUMBER.fullmatch(x))
    is_vader = numbers == [1, 2] and all(cells[3].startswith("[") for cells in rows)
    return bool(rows) and word == 0 and (is_vader or (numbers == [1, 2, 3] and fractions))


def _counts_up(entries: list[list[str]], column: int) -> bool:
    """As a rank or an id does."""
    cells = [cells[column] for cells in entries]
    return len(cells) > 10 and all(x.isdecimal() and int(x) == int(cells[0]) + at for at, x in enumerate(cells))


def _is_entry(cells: list[str]) -> bool:
    return any(map(_is_word, cells)) and any(map(NUMBER.fullmatch, cells))


def _is_word(cell: str) -> bool:
    return bool(cell) and not NUMBER.fullmatch(cell)
