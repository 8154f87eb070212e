"""Opening users' files, and replacing our own."""

import contextlib
import gzip
import io
import lzma
import os
import secrets
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from tiltlm_engine.base.errors import TiltError

MAX_LINE, STDIN = 8 << 20, Path("-")
LFS_POINTER, DRAFTS = b"version https://git-lfs.github.com/spec/v1", ".tiltlm-draft-"
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}


class _InputFile(io.FileIO):
    """It raises in place of any bytes that were read after a regular file changed."""

    def __init__(self, file: IO[bytes], advance: Callable[[int], object] | None, since: os.stat_result | None) -> None:
        super().__init__(file.fileno(), closefd=False)
        self._advance, self._since = advance, since or os.fstat(self.fileno())

    def readinto(self, buffer: Any) -> int | None:
        count, then, now = super().readinto(buffer), self._since, os.fstat(self.fileno())
        if stat.S_ISREG(now.st_mode) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise TiltError("it was changed or cut short while it was read")
        if self._advance and count:
            self._advance(count)
        return count


@contextlib.contextmanager
def reading(
    path: Path, advance: Callable[[int], object] | None = None, since: os.stat_result | None = None, name: object = None
) -> Iterator[IO[bytes]]:
    """A user's file, which must stay as it is now, or as it was at `since`. A fault in the block names the file.

    `advance` is told how many more bytes were read.
    """
    name = name or ("standard input" if path == STDIN else path)
    try:
        # Not sys.stdin itself, whose lock a waiting thread would hold as the interpreter exits.
        with (
            open(os.dup(0) if path == STDIN else path, "rb") as file,
            io.BufferedReader(_InputFile(file, advance, since), 1 << 16) as raw,
        ):
            if raw.peek().startswith(LFS_POINTER):
                raise TiltError("this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
            yield raw
    except UnicodeDecodeError:
        raise TiltError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (TiltError, OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise TiltError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def refuse_lfs_pointer(path: str | os.PathLike[str]) -> None:
    """For a file that a library opens. Anything but a regular file passes."""
    if os.path.isfile(path):
        with reading(Path(path)):
            pass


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
    """As `reading`, for a text file's lines."""
    with reading(path, advance) as raw:
        yield _lines(io.TextIOWrapper(decompressed(raw, path), encoding="utf-8-sig"))


def _lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise TiltError(f"line {number} is longer than {MAX_LINE:,} characters")
        if "\0" in line:
            raise TiltError(f"line {number} holds a NUL byte, so this is not UTF-8 text")
        yield line


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` in one step if all goes well."""
    remove_stale_drafts(path.parent)
    # In a folder, because safetensors writes a temporary file of its own beside the draft.
    folder = path.with_name(DRAFTS + secrets.token_hex(4))
    draft, lock = folder / path.name, filelock.FileLock(f"{folder}.lock")
    try:
        with contextlib.suppress(OSError, NotImplementedError):  # a file system with no locks keeps its stale drafts
            path.parent.stat()  # or filelock would create it
            lock.acquire()
        folder.mkdir()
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
        _remove_draft(folder, lock)


def remove_stale_drafts(parent: Path) -> None:
    """Those of killed saves. A save takes its lock before it makes its folder, and a lock ends with its process."""
    for folder in parent.glob(DRAFTS + "[0-9a-f]" * 8):
        with contextlib.suppress(OSError, NotImplementedError):
            (lock := filelock.FileLock(f"{folder}.lock")).acquire(timeout=0)
            _remove_draft(folder, lock)


def _remove_draft(folder: Path, lock: filelock.BaseFileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    with contextlib.suppress(OSError):
        os.unlink(lock.lock_file)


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
