"""Opening users' files, and replacing our own."""

import contextlib
import gzip
import io
import lzma
import os
import secrets
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tiltlm_engine.base.errors import TiltError

MAX_LINE, STDIN = 8 << 20, Path("-")
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}


def open_bytes(path: Path) -> IO[bytes]:
    # Not sys.stdin itself, whose lock a waiting thread would hold as the interpreter exits.
    return open(os.dup(0) if path == STDIN else path, "rb")


def split_column(path: Path) -> tuple[Path, str | None]:
    """`words.csv#score` names a column of a file, unless a file has that whole name."""
    name, _, column = path.name.rpartition("#")
    return (path.with_name(name), column) if name and column and not path.exists() else (path, None)


def decompressed(raw: IO[bytes], path: Path) -> IO[bytes]:
    opener = _DECOMPRESSORS.get(path.suffix.lower())
    return opener(raw) if opener else raw


def format_suffix(path: Path) -> str:
    """The suffix that tells a file's format: `.csv` for `Rows.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def is_safetensors(path: Path) -> bool:
    """Such a file opens with its header's length in 8 bytes, and then a brace."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


@contextlib.contextmanager
def text_lines(path: Path, advance: Callable[[int], object] | None = None) -> Iterator[Iterator[str]]:
    """A text file's lines. A fault in the block names the file. `advance` is told how many more bytes were read."""
    try:
        with open_bytes(path) as raw, io.TextIOWrapper(decompressed(raw, path), encoding="utf-8-sig") as stream:
            yield _lines(stream, raw, advance)
    except UnicodeDecodeError:
        raise TiltError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (TiltError, *READ_ERRORS) as error:
        raise TiltError(f"{path}: {error}") from None


def filled_lines(path: Path) -> list[str]:
    with text_lines(path) as lines:
        filled = [line.strip() for line in lines if line.strip()]
        if not filled:
            raise TiltError("it is empty")
    return filled


def _lines(stream: IO[str], raw: IO[bytes], advance: Callable[[int], object] | None) -> Iterator[str]:
    reported = 0
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise TiltError(f"line {number} is longer than {MAX_LINE:,} characters")
        if "\0" in line:
            raise TiltError(f"line {number} holds a NUL byte, so this is not UTF-8 text")
        yield line
        if advance and raw.seekable() and (position := raw.tell()) > reported:
            advance(position - reported)
            reported = position


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` in one step if all goes well."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.touch()
        usual = draft.stat().st_mode
        yield draft
        draft.chmod(usual)  # safetensors would leave it readable by its owner alone
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    except OSError as error:
        raise TiltError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def check_writable(path: Path) -> None:
    """Before the work, so that none is wasted."""
    if not path.parent.is_dir():
        raise TiltError(f"the folder {path.parent} does not exist")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise TiltError(f"cannot write {path}: {error.strerror or error}") from None


def check_output(path: Path, kind: str, is_of_kind: Callable[[Path], object]) -> None:
    """A command replaces only an empty file, or one of the kind that it writes."""
    check_writable(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_of_kind(path))):
        raise TiltError(f"{path} exists and is not {kind}; choose another output")
