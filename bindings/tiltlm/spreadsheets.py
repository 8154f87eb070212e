"""Writes tables that a spreadsheet opens rightly."""

import csv
from collections.abc import Iterable
from pathlib import Path


def write_rows(path: Path, rows: Iterable[Iterable[str]], separator: str = ",") -> None:
    """Excel needs the byte-order mark. Every cell is quoted, so that a semicolon starts no cell in any locale."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(rows)


def as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula."""
    cell = cell.replace("\0", "\ufffd")
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
