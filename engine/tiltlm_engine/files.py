"""Opening users' files, and replacing our own."""

import contextlib
import gzip
import lzma
import os
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

MAX_LINE = 8 << 20
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}


def decompressed(raw: IO[bytes], path: Path) -> IO[bytes]:
    opener = _DECOMPRESSORS.get(path.suffix.lower())
    return opener(raw) if opener else raw


def format_suffix(path: Path) -> str:
    """The suffix that tells a file's format: `.csv` for `Rows.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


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
    finally:
        draft.unlink(missing_ok=True)
