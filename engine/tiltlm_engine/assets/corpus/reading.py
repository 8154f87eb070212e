"""Streams the text of corpus files: plain text, JSON Lines, CSV and TSV, compressed or not."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tiltlm_engine.assets.corpus.sentences import unwrapped
from tiltlm_engine.base.errors import TiltError, few
from tiltlm_engine.base.files import format_suffix, text_lines
from tiltlm_engine.base.records import (
    HEADER_LINES,
    JSON_SUFFIXES,
    find_header,
    json_records,
    places_named,
    table_rows,
    tell_guess,
    value_at,
)

TABLE_SUFFIXES = (".csv", ".tsv")
FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", "", ".jsonl", ".ndjson", *TABLE_SUFFIXES)


def corpus_files(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, with folders opened in name order; and the folders' files that are of no known format."""
    files, skipped = [], []
    for path in paths:
        if path.is_dir():
            inside = (file for file in sorted(path.rglob("*")) if file.is_file())
            visible = [file for file in inside if not any(part[0] == "." for part in file.relative_to(path).parts)]
            known = [file for file in visible if format_suffix(file) in FOLDER_SUFFIXES]
            if not known:
                raise TiltError(f"{path} holds no text, JSON Lines or CSV file")
            files += known
            skipped += [file for file in visible if format_suffix(file) not in FOLDER_SUFFIXES]
        elif path.exists():
            files.append(path)
        else:
            raise TiltError(f"{path} does not exist")
    return files, skipped


def read_texts(path: Path, field: str, advance: Callable[[int], object]) -> Iterator[str]:
    """The file's lines, or its records' `field`. `advance` is told how many more of its bytes have been read."""
    suffix = format_suffix(path)
    with text_lines(path, advance) as lines:
        if suffix in JSON_SUFFIXES:
            yield from _json_texts(lines, field)
        elif suffix in TABLE_SUFFIXES:
            yield from _table_texts(lines, field, path)
        else:
            yield from unwrapped(lines)


def _json_texts(lines: Iterator[str], field: str) -> Iterator[str]:
    for number, record in json_records(lines):
        try:
            text = value_at(record, field)
        except KeyError:
            raise TiltError(
                f"line {number} has no field {field!r}, only {few(list(record))}; choose one with --field"
            ) from None
        if not isinstance(text, str | None):
            raise TiltError(f"line {number}: {field!r} is not text")
        # JSON can spell half a surrogate pair, which no tokenizer takes.
        yield (text or "").encode(errors="replace").decode()


def _table_texts(lines: Iterator[str], field: str, path: Path) -> Iterator[str]:
    head = list(itertools.islice(lines, HEADER_LINES))
    found = find_header(head, [[field]], format_suffix(path))
    if not found:
        first = next((line.strip() for line in head if line.strip()), "")
        raise TiltError(f"no column is named {field!r} (it begins {first[:80]!r}); choose one with --field")
    start, separator, header = found
    if not start:
        tell_guess(path, "its first line as text, and not as a header")
    columns = places_named(header, [field])
    if len(columns) > 1:
        raise TiltError(f"line {start} has {len(columns)} columns named {field!r}")
    for _, cells in table_rows(itertools.chain(head[start:], lines), start, separator, len(header)):
        yield cells[columns[0]]
