"""Reads a bag of words."""

import itertools
import logging
import re
from pathlib import Path

from tiltlm_engine.base.files import filled_lines, format_suffix
from tiltlm_engine.base.records import HEADER_LINES, places_named, tell_guess

HEADERS = ("word", "words", "term", "terms")


def bag_words(path: Path) -> list[str]:
    """One a line, or several between separators as a spreadsheet saves a row; or the column under a header."""
    rows = [[cell.strip().strip('"') for cell in re.split("[\t,;]", line)] for line in filled_lines(path)]
    rows, is_table = [row for row in rows if any(row)], format_suffix(path) in (".csv", ".tsv")
    for place, row in enumerate(rows[: min(HEADER_LINES, len(rows) - 1)]):
        if (columns := places_named(row, HEADERS)) and (is_table or len(row) == 1):
            if not is_table:
                logging.getLogger("tiltlm").warning("%s: took %r as a header, and not as a word", path, row[0])
            return [word for below in rows[place + 1 :] for word in below[columns[0] : columns[0] + 1] if word]
        if any(cell.isalpha() for cell in row) and not (is_table and place == 0):  # a word, where no title would be
            break
    if is_table and any(map(any, (row[1:] for row in rows))):
        tell_guess(path, 'every cell as a word, since no column is named "word"')
    return list(filter(None, itertools.chain.from_iterable(rows)))
