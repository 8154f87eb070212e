"""Reads a list of words or phrases from any table."""

import logging
import re
from pathlib import Path

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import split_column
from tiltlm_engine.base.tables import NUMBER, Table, as_string, open_table, tell_guess

COLUMNS = ("word", "words", "phrase", "phrases", "term", "terms")


def read_phrases(path: Path) -> list[str]:
    """A line of plain text is one phrase, commas and all. `FILE#COLUMN` names a column."""
    return _read_list(path, is_bag=False)


def read_words(path: Path) -> list[str]:
    """As `read_phrases`, but a line may hold several words between separators."""
    words = (word.strip().strip('"') for entry in _read_list(path, is_bag=True) for word in re.split("[\t,;|]", entry))
    return list(filter(None, words))


def _read_list(given: Path, is_bag: bool) -> list[str]:
    path, column = split_column(given)
    with open_table(path) as table:
        names = [column] if column else COLUMNS
        separators = "\t" if is_bag and not (table.format or column) else ""  # "word, key" is two of a bag's words
        table.find_header(names, last_line=None if column else _first_entry(table, is_bag), separators=separators)
        if table.has_names or column:
            name = table.column(names, "FILE#COLUMN", or_only=not column)
            if not (table.format or column):
                logging.getLogger("tiltlm").warning("%s: took %r as a header, and not as an entry", path, name)
            cells = [(place, cell) for place, [cell] in table.select(name)]
        else:
            if table.format in ("csv", "tsv"):
                tell_guess(path, 'every cell as an entry, since no column is named "word" or "phrase"')
            if table.format and not is_bag:
                table.find_separator()
            cells = [(place, x) for place, row in table.records() for x in row.values()]
            cells = [(place, x) for place, x in cells if not (table.header[1:] and NUMBER.fullmatch(str(x).strip()))]
        if entries := [text.replace("\xa0", " ") for place, cell in cells if (text := as_string(place, cell))]:
            return entries
        raise TiltError("it is empty")


def _first_entry(table: Table, is_bag: bool) -> int | None:
    """The first line that cannot be a title: any in a plain list of phrases, and otherwise a lone word."""
    if not (is_bag or table.format):
        return table.obvious_header_line()
    words = (number for number, line in enumerate(table.head(), 1) if line.strip(' ,;\t\n"').isalpha())
    return next((number for number in words if not (table.format and number == table.first_line)), None)
