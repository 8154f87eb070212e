"""Writes CSV files that spreadsheet programs open correctly and safely."""

import csv
from collections.abc import Iterable
from pathlib import Path


def write_csv(path: Path, rows: Iterable[Iterable[str]], separator: str = ",") -> None:
    """Writes a CSV with the byte-order mark that Excel needs. All cells are quoted, so no locale splits one at ";"."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(rows)


def escape_formula(cell: str) -> str:
    """Prefixes an apostrophe to a cell that a spreadsheet would run as a formula, and replaces NULs."""
    cell = cell.replace("\0", "\ufffd")
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
