"""The file format of corpus indexes, heads, vectors and hidden states: safetensors with a version and a checksum."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import atomic_write, is_safetensors, refuse_lfs_pointer

VERSIONS = {"tiltlm-corpus": ["1"], "tiltlm-head": ["1"], "tiltlm-vector": ["1", "2"], "tiltlm-states": ["1"]}
MAX_HEADER_BYTES = 1 << 24
DAMAGED = "it is damaged or cut off; fetch or make it again"


def save_asset_file(path: str | os.PathLike[str], format: str, tensors: Mapping[str, Any], **metadata: str) -> None:
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    metadata = {"format_version": VERSIONS[format][-1], **metadata, "format": format, "crc32": _checksum(arrays)}
    try:
        with atomic_write(Path(path)) as temp_path:
            save_file(arrays, temp_path, metadata)
    except SafetensorError as error:
        raise TiltError(f"cannot write {path}: {error}") from None


def read_asset_file(path: Path, format: str, framework: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the tensors and metadata, after checking the format, its version and the checksum, if there is one."""
    with safe_open(path, framework) as file:
        metadata = file.metadata() or {}
        if (found := metadata.get("format", "")) not in VERSIONS:
            raise TiltError("tiltlm did not write it")
        if found != format:
            raise TiltError(f"it is a {found.removeprefix('tiltlm-').replace('states', 'file of hidden states')}")
        if (version := metadata.get("format_version")) not in VERSIONS[format]:
            raise TiltError(f"it has format version {version}; upgrade tiltlm to read it")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
    if "crc32" in metadata and metadata["crc32"] != _checksum(tensors):
        raise TiltError(DAMAGED)
    return tensors, metadata


@contextlib.contextmanager
def load_errors(path: str | os.PathLike[str], kind: str) -> Iterator[Path]:
    """Checks that the file exists. Errors in the `with` body become a `TiltError` that names it and its `kind`."""
    if not os.path.isfile(path):
        raise TiltError(f"there is no {kind} file {path}")
    refuse_lfs_pointer(path)
    try:
        yield Path(path)
    except (SafetensorError, LookupError, OSError, ValueError, TypeError, NotImplementedError) as error:
        cause = DAMAGED if isinstance(error, SafetensorError | LookupError) else error
        raise TiltError(f"{path} is not a readable {kind}: {cause}") from None


def read_format(path: Path) -> str | None:
    """Returns a file's format name, or None. It reads only the header, so that it works on a damaged file."""
    if not is_safetensors(path):
        return None
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES))
    try:
        return json.loads(header)["__metadata__"]["format"]
    except (ValueError, KeyError, TypeError):
        return None


def _checksum(tensors: Mapping[str, Any]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(np.ascontiguousarray(tensors[name]).data, total)
    return f"{total:08x}"
