"""Reads a table of words and numbers: NRC VAD in both versions, and whatever a spreadsheet saves."""

import csv
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import format_suffix, text_lines
from tiltlm_engine.base.records import HEADER_LINES, places_named, tab_cells

WORD_COLUMNS = ("word", "term", "token", "lemma")
VALENCE_COLUMNS = ("valence", "v.mean.sum", "sentiment", "polarity", "score", "value")
NRC_VERSION_2 = ["term", "valence", "arousal", "dominance"]
SEPARATORS = "\t;,| "
NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?")


def read_valences(path: Path, scale: tuple[float, float] | None) -> dict[str, float]:
    with text_lines(path) as lines:
        scores, header = (_from_json("".join(lines)), []) if format_suffix(path) == ".json" else _from_table(lines)
        low, high = scale or _scale(list(scores.values()), header, path)
        valences = {word: (score - low) / (high - low) for word, score in scores.items()}
        if outside := [word for word, valence in valences.items() if not 0 <= valence <= 1]:
            raise TiltError(f"{outside[0]!r} has {scores[outside[0]]:g}, outside the scale from {low:g} to {high:g}")
    return valences


def _scale(scores: list[float], header: list[str], path: Path) -> tuple[float, float]:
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
    logging.getLogger("tiltlm").info("%s: taking %g as the most negative and %g as the most positive", path, low, high)
    return low, high


def _from_json(text: str) -> dict[str, float]:
    try:
        scores = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TiltError(f"it is not JSON ({error})") from None
    if not (isinstance(scores, dict) and scores and all(NUMBER.fullmatch(str(x)) for x in scores.values())):
        raise TiltError('it is not an object of words and numbers, such as {"good": 0.9}')
    return {word: _number(str(score)) for word, score in scores.items()}


def _from_table(lines: Iterator[str]) -> tuple[dict[str, float], list[str]]:
    head = list(itertools.islice(lines, HEADER_LINES))
    start, separator = _first_entry(head)
    first = _cells(head[start], separator)
    header: list[str] = []
    for at, cells in enumerate(_cells(line, separator) for line in head[:start]):
        if len(cells) > 1 and places_named(cells, WORD_COLUMNS + VALENCE_COLUMNS) and separator != " ":
            header, start = cells, at + 1  # a bad line right below it is then no title
    [word, *_] = places_named(header, WORD_COLUMNS) or [next(at for at, x in enumerate(first) if _is_word(x))]
    # From all the first lines, so that a fault in the very first does not pass the choice to the next column.
    entries = [_cells(line, separator) for line in head[start:] if not _is_comment(line)]
    numbers = sorted({at for cells in entries for at, x in enumerate(cells) if at != word and NUMBER.fullmatch(x)})
    [score, *_] = places_named(header, VALENCE_COLUMNS) or [at for at in numbers if at > word] or numbers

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
    return scores, header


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
