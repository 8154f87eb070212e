"""File I/O: opens users' input files with clear errors, and writes output files atomically."""

import contextlib
import gzip
import hashlib
import io
import json
import logging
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
LFS_POINTER, TEMP_PREFIX = b"version https://git-lfs.github.com/spec/v1", ".tiltlm-draft-"
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}


class _InputFile(io.FileIO):
    def __init__(self, file: IO[bytes], on_read: Callable[[int], object] | None, since: os.stat_result | None) -> None:
        super().__init__(file.fileno(), closefd=False)
        self._on_read = on_read  # a progress callback, given the size of each read
        self._initial_stat = since or os.fstat(self.fileno())  # a read fails if the file has changed since this

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        before, now = self._initial_stat, os.fstat(self.fileno())
        if stat.S_ISREG(now.st_mode) and (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise TiltError("it was changed or cut short while it was read")
        if self._on_read and count:
            self._on_read(count)
        return count


@contextlib.contextmanager
def open_input(
    path: Path, on_read: Callable[[int], object] | None = None, since: os.stat_result | None = None, name: object = None
) -> Iterator[IO[bytes]]:
    """Opens a user's file, or stdin for "-". Errors in the `with` body become a `TiltError` that names the file.

    A read fails if the file has changed since the stat `since`, or else since now. `on_read` gets each read's size.
    """
    name = name or ("standard input" if path == STDIN else path)
    try:
        # Not sys.stdin itself, whose lock a waiting thread would hold as the interpreter exits.
        with (
            open(os.dup(0) if path == STDIN else path, "rb") as file,
            io.BufferedReader(_InputFile(file, on_read, since), 1 << 16) as raw,
        ):
            if raw.peek().startswith(LFS_POINTER):
                raise TiltError("this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")
            yield raw
    except UnicodeDecodeError:
        raise TiltError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (TiltError, OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise TiltError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def read_text(raw: IO[bytes]) -> str:
    """Returns the whole text of a small file that `open_input` opened."""
    if len(text := io.TextIOWrapper(raw, encoding="utf-8-sig").read(MAX_LINE + 1)) > MAX_LINE:
        raise TiltError(f"it is longer than the limit of {MAX_LINE:,} characters")
    return text


def refuse_lfs_pointer(path: str | os.PathLike[str]) -> None:
    """Raises if `path` is a regular file that is a Git LFS pointer. Meant for files that a library opens."""
    if os.path.isfile(path):
        with open_input(Path(path)):
            pass


def split_column(path: Path) -> tuple[Path, str | None]:
    """Splits `words.csv#score` into the file and the column, unless a file has that whole name."""
    name, _, column = path.name.rpartition("#")
    return (path.with_name(name), column) if name and column and not path.exists() else (path, None)


def decompressed(raw: IO[bytes], path: Path) -> IO[bytes]:
    opener = _DECOMPRESSORS.get(path.suffix.lower())
    return opener(raw) if opener else raw


def format_suffix(path: Path) -> str:
    """Returns the lower-case suffix without any compression suffix: `.csv` for `Rows.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def is_safetensors(path: Path) -> bool:
    """Checks the first bytes: such a file starts with its header's length in 8 bytes, and then a brace."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


@contextlib.contextmanager
def open_lines(path: Path, on_read: Callable[[int], object] | None = None) -> Iterator[Iterator[str]]:
    """Opens a UTF-8 file, which may be compressed, and yields an iterator over its lines."""
    with open_input(path, on_read) as raw:
        yield _checked_lines(io.TextIOWrapper(decompressed(raw, path), encoding="utf-8-sig"))


def _checked_lines(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise TiltError(f"line {number} is longer than {MAX_LINE:,} characters")
        if "\0" in line:
            raise TiltError(f"line {number} holds a NUL byte, so this is not UTF-8 text")
        yield line


def cache_folder() -> Path:
    """Returns the folder for what can be made again: $TILTLM_CACHE, or else `tiltlm` in the user's cache folder."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TILTLM_CACHE") or Path(user_cache, "tiltlm"))


def model_cache_path(folder: str, model: str, variant: Any) -> Path:
    """Returns a file in the cache for this `variant`, any JSON value, of a model's name or path."""
    location = os.path.realpath(model) if os.path.exists(model) else model
    label = "".join(x if x.isascii() and x.isalnum() else "-" for x in os.path.basename(location))[-60:]
    return cache_folder() / folder / f"{label}-{json_digest([location, variant])[:16]}.safetensors"


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def cache_lock(path: Path, waiting_message: str) -> Iterator[None]:
    """Makes other processes wait while this one makes a file of the cache. Where locks fail, they repeat its work."""
    lock = filelock.FileLock(path.with_suffix(".lock"))
    with contextlib.suppress(OSError, NotImplementedError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            logging.getLogger("tiltlm").info("%s", waiting_message)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which atomically replaces `path` if the `with` body succeeds."""
    remove_stale_temp_folders(path.parent)
    # In a folder, because safetensors writes a temporary file of its own beside the one it is given.
    folder = path.with_name(TEMP_PREFIX + secrets.token_hex(4))
    temp_path, lock = folder / path.name, filelock.FileLock(f"{folder}.lock")
    try:
        with contextlib.suppress(OSError, NotImplementedError):  # a file system with no locks keeps its stale folders
            path.parent.stat()  # or filelock would create it
            lock.acquire()
        folder.mkdir()
        temp_path.touch()
        default_mode = temp_path.stat().st_mode
        yield temp_path
        temp_path.chmod(default_mode)  # safetensors would leave it readable by its owner alone
        with temp_path.open("rb+") as written:
            os.fsync(written.fileno())
        temp_path.replace(path)
    except OSError as error:
        raise TiltError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        _remove_temp_folder(folder, lock)


def remove_stale_temp_folders(parent: Path) -> None:
    """Deletes the temporary folders of killed writes. A live write holds a lock from before its folder exists."""
    for folder in parent.glob(TEMP_PREFIX + "[0-9a-f]" * 8):
        with contextlib.suppress(OSError, NotImplementedError):
            (lock := filelock.FileLock(f"{folder}.lock")).acquire(timeout=0)
            _remove_temp_folder(folder, lock)


def _remove_temp_folder(folder: Path, lock: filelock.BaseFileLock) -> None:  # of an atomic write, with its lock file
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    with contextlib.suppress(OSError):
        os.unlink(lock.lock_file)


def check_writable(path: Path) -> None:
    """Raises if no file can be created beside `path`, so that a command fails before it does any work."""
    if not path.parent.is_dir():
        raise TiltError(f"the folder {path.parent} does not exist")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise TiltError(f"cannot write {path}: {error.strerror or error}") from None


def check_output(path: Path, kind: str, is_of_kind: Callable[[Path], object]) -> None:
    """Raises unless `path` is writable and is absent, empty, or of the kind that the command writes."""
    check_writable(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_of_kind(path))):
        raise TiltError(f"{path} exists and is not {kind}; choose another output")
