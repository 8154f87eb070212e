"""Streams the text of corpus files: plain text, or a column of a table."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tiltlm_engine.assets.corpus.sentences import unwrapped
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import format_suffix, text_lines
from tiltlm_engine.base.tables import BY_SUFFIX, as_string, open_table, tell_guess

FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", "", ".jsonl", ".ndjson", ".csv", ".tsv")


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
    if format_suffix(path) not in BY_SUFFIX:
        with text_lines(path, advance) as lines:
            yield from unwrapped(lines)
        return
    with open_table(path, advance) as table:
        if table.find_header([field]) and not table.has_names:
            tell_guess(path, "its first row as text, and not as a header")
        is_array_of_texts = table.unit == "row" and not table.has_names
        for place, [cell] in table.select(table.column([field], "--field", or_only=is_array_of_texts)):
            yield as_string(place, cell)
