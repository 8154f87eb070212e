"""Reads a table of words and numbers: NRC VAD in both versions, and whatever a spreadsheet saves."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from tiltlm_engine.base.errors import TiltError, few
from tiltlm_engine.base.files import format_suffix, text_lines
from tiltlm_engine.base.records import HEADER_LINES, places_named, tab_cells, tell_guess

WORD_COLUMNS = ("word", "term", "token", "lemma")
VALENCE_COLUMNS = ("valence", "v.mean.sum", "sentiment", "polarity", "score", "value")
NRC_VERSION_2 = ["term", "valence", "arousal", "dominance"]
NO_VALENCES = re.compile(r"(^|[\W_])(rank|id|index|count|n|no|freq|frequency|sd|std|stdev)($|[\W_\d])", re.IGNORECASE)
SEPARATORS = "\t;,| "
NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")


def read_valences(path: Path, scale: tuple[float, float] | None, column: str | None) -> dict[str, float]:
    with text_lines(path) as lines:
        is_json = format_suffix(path) == ".json"
        scores, header, guesses = (_from_json("".join(lines)), [], []) if is_json else _from_table(lines, column)
        low, high = scale or _scale(list(scores.values()), header)
        valences = {word: (score - low) / (high - low) for word, score in scores.items()}
        if outside := [word for word, valence in valences.items() if not 0 <= valence <= 1]:
            raise TiltError(f"{outside[0]!r} has {scores[outside[0]]:g}, outside the scale from {low:g} to {high:g}")
    guesses += [] if scale else [f"{low:g} as the most negative and {high:g} as the most positive"]
    if guesses:
        tell_guess(path, "; ".join(guesses))
    return valences


def _scale(scores: list[float], header: list[str]) -> tuple[float, float]:
    inside = [score for score in scores if abs(score) <= 1]
    # A total, or a slip, among fractions is a fault to report and no reason to rescale the rest.
    strays = len(scores) - len(inside) <= max(1, len(scores) // 100) and sum(score % 1 > 0 for score in inside) > 1
    low, high = (min(inside), max(inside)) if strays else (min(scores), max(scores))
    if [name.casefold() for name in header] == NRC_VERSION_2 or -1 <= low < 0 and high <= 1:
        return -1, 1
    if low >= 0 and high <= 1:
        return 0, 1
    if low < 0:  # zero stays neutral
        low, high = min(low, -high), max(high, -low)
    if low == high:
        raise TiltError(f"every word has {low:g}, which tells no scale")
    return low, high


def _from_json(text: str) -> dict[str, float]:
    try:
        scores = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TiltError(f"it is not JSON ({error})") from None
    if not (isinstance(scores, dict) and scores and all(NUMBER.fullmatch(str(x)) for x in scores.values())):
        raise TiltError('it is not an object of words and numbers, such as {"good": 0.9}')
    return {word: _number(str(score)) for word, score in scores.items()}


def _from_table(lines: Iterator[str], column: str | None) -> tuple[dict[str, float], list[str], list[str]]:
    """The scores, the header, and what was guessed."""
    head = list(itertools.islice(lines, HEADER_LINES))
    start, separator = _first_entry(head)
    first = _cells(head[start], separator)
    start, header, guesses = _header(head[:start], separator, first)
    [word, *_] = places_named(header, WORD_COLUMNS) or [next(at for at, x in enumerate(first) if _is_word(x))]
    if not places_named(header, WORD_COLUMNS) and sum(map(_is_word, first)) > 1:
        guesses.append(f"column {word + 1} as the words")
    # From all the first lines, so that a fault in the very first does not pass the choice to the next column.
    entries = [_cells(line, separator) for line in head[start:] if not _is_comment(line)]
    score = _score_column(header, entries, word, column)
    if not column and places_named(header, VALENCE_COLUMNS[:1]) != [score]:
        guesses.append(f"column {repr(header[score]) if header[score:] else score + 1} as the valences")

    scores = {}
    for number, line in enumerate(itertools.chain(head[start:], lines), start + 1):
        cells = _cells(line, separator)
        if not any(cells) or _is_comment(line):
            continue
        if any(cells[len(header or first) :]):
            raise TiltError(f"line {number} has more cells than there are columns; is a quote missing?")
        if len(cells) <= max(word, score) or not cells[word] or not NUMBER.fullmatch(cells[score]):
            raise TiltError(f"line {number} is not a word and a number: {line.strip()[:80]!r}")
        scores[cells[word]] = _number(cells[score])
    return scores, header, guesses


def _header(above: list[str], separator: str, first: list[str]) -> tuple[int, list[str], list[str]]:
    """From the lines above the first whole entry: the line where entries begin, the header, and what was guessed."""
    rows = [
        (at, cells) for at, line in enumerate(above) if not _is_comment(line) and any(cells := _cells(line, separator))
    ]
    for at, cells in reversed(rows):
        if (
            len(cells) > 1
            and places_named(cells, WORD_COLUMNS + VALENCE_COLUMNS)
            and (separator != " " or len(cells) == len(first))
        ):
            return at + 1, cells, []  # a bad line right below it is then no title
    for at, cells in rows:
        if len(cells) == len(first) and any(
            NUMBER.match(x) and NUMBER.fullmatch(y) for x, y in zip(cells, first, strict=True)
        ):
            return at, [], []  # an entry with a slip in its number
    if rows and len(cells := rows[-1][1]) == len(first) and all(cells[1:]):
        return len(above), cells, [f"line {rows[-1][0] + 1} as the header"]
    return len(above), [], [f"line {len(above) + 1} as the first entry"] * bool(rows)


def _score_column(header: list[str], entries: list[list[str]], word: int, asked: str | None) -> int:
    numbers = sorted({at for cells in entries for at, x in enumerate(cells) if at != word and NUMBER.fullmatch(x)})
    names = {at: header[at] if any(header[at : at + 1]) else str(at + 1) for at in numbers}
    if asked:
        fitting = places_named(header, [asked]) or [at for at in numbers if str(at + 1) == asked]
    else:
        known = [at for name in VALENCE_COLUMNS for at in places_named(header, [name])]
        # A data frame's own index has no name.
        unnamed = [at for at in numbers if header[:1] != [""] or at]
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
    fractions = all(0 <= _number(x) <= 1 for cells in rows for x in cells[1:] if NUMBER.fullmatch(x))
    is_vader = numbers == [1, 2] and all(cells[3].startswith("[") for cells in rows)
    return bool(rows) and word == 0 and (is_vader or (numbers == [1, 2, 3] and fractions))


def _counts_up(entries: list[list[str]], column: int) -> bool:
    """As a rank or an id does."""
    cells = [cells[column] for cells in entries if cells[column:]]
    return len(cells) > 10 and all(x.isdecimal() and int(x) == int(cells[0]) + at for at, x in enumerate(cells))


def _first_entry(head: list[str]) -> tuple[int, str]:
    """The first line with a word and a number, and its separator. A title may hold both, but not between tabs."""
    shown = {
        separator: [at for at, line in enumerate(head) if not _is_comment(line) and _is_entry(_cells(line, separator))]
        for separator in SEPARATORS
    }
    for separator in SEPARATORS:
        if shown[separator] and 2 * len(shown[separator]) > max(map(len, shown.values())):
            return shown[separator][0], separator
    raise TiltError(f"none of its first {HEADER_LINES} lines is a word and a number")


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    if separator == "\t":
        return tab_cells(line.rstrip())
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error as error:
        raise TiltError(f"it is not a table ({error})") from None


def _is_comment(line: str) -> bool:
    return line.startswith("# ")


def _is_entry(cells: list[str]) -> bool:
    return any(map(_is_word, cells)) and any(map(NUMBER.fullmatch, cells))


def _is_word(cell: str) -> bool:
    return bool(cell) and not NUMBER.fullmatch(cell)


def _number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("−", "-"))
