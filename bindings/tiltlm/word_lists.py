"""Reads a list of words or phrases from a text file or a table."""

import logging
import re
from pathlib import Path

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import split_column
from tiltlm_engine.base.tables import NUMBER, Table, log_guess, open_table, parse_text

COLUMNS = ("word", "words", "phrase", "phrases", "term", "terms")


def read_phrases(path: Path) -> list[str]:
    """Returns a file's phrases. A line of plain text is one, commas included. `FILE#COLUMN` picks a column."""
    return _read_entries(path, single_words=False)


def read_words(path: Path) -> list[str]:
    """Returns a file's words, as `read_phrases` does, but also splits a line at tabs, commas, semicolons and bars."""
    parts = (part for entry in _read_entries(path, single_words=True) for part in re.split("[\t,;|]", entry))
    return [word for part in parts if (word := part.strip().strip('"'))]


def _read_entries(source: Path, single_words: bool) -> list[str]:
    """Returns the non-empty cells of the word column, or else of all. `single_words` is false for phrases."""
    path, column = split_column(source)
    with open_table(path) as table:
        names = [column] if column else COLUMNS
        # `format` is None for plain text. There only tabs may split a header, as the line "word, key" is two entries.
        separators = "\t" if single_words and not (table.format or column) else ""
        last_line = None if column else _header_search_limit(table, single_words)
        table.find_header(names, last_line=last_line, separators=separators)
        if table.has_column_names or column:
            name = table.column(names, "FILE#COLUMN", allow_single=not column)
            if not (table.format or column):
                logging.getLogger("tiltlm").warning("%s: took %r as a header, and not as an entry", path, name)
            cells = [(location, cell) for location, [cell] in table.select(name)]
        else:
            if table.format in ("csv", "tsv"):
                log_guess(path, 'every cell as an entry, since no column is named "word" or "phrase"')
            if table.format and not single_words:
                table.find_separator()
            cells = [(location, cell) for location, row in table.records() for cell in row.values()]
            cells = [pair for pair in cells if not (table.header[1:] and NUMBER.fullmatch(str(pair[1]).strip()))]
        if entries := [text.replace("\xa0", " ") for location, cell in cells if (text := parse_text(location, cell))]:
            return entries
        raise TiltError("it is empty")


def _header_search_limit(table: Table, single_words: bool) -> int | None:
    """Returns the last line to search for a header (None: no limit), so that an entry is not mistaken for one.

    `single_words` is false for a list of phrases. `table.format` is None for plain text.
    """
    if not (single_words or table.format):
        return table.first_line_if_headerlike()  # 0, so no search, if that line has a space
    # The search ends at the first one-word line, as that is an entry. In a CSV, the first line may be a title instead.
    words = (number for number, line in enumerate(table.head(), 1) if line.strip(' ,;\t\n"').isalpha())
    return next((number for number in words if not (table.format and number == table.first_line)), None)
