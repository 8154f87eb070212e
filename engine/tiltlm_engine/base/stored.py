"""What indexes, heads and vectors share as files: safetensors with a format, its version and a checksum."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import is_safetensors, replacing

LONGEST_HEADER = 1 << 24


def save_stored(path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: dict[str, str]) -> None:
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        with replacing(Path(path)) as draft:
            save_file(arrays, draft, metadata | {"crc32": _checksum(arrays)})
    except SafetensorError as error:
        raise TiltError(f"cannot write {path}: {error}") from None


def check_whole(tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """The first release wrote no checksum."""
    if "crc32" in metadata and metadata["crc32"] != _checksum(tensors):
        raise TiltError("it is damaged")


def stored_format(path: Path) -> str | None:
    """From its header alone, so that a damaged file is still known."""
    if not is_safetensors(path):
        return None
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), LONGEST_HEADER))
    try:
        return json.loads(header)["__metadata__"]["format"]
    except (ValueError, KeyError, TypeError):
        return None


def _checksum(tensors: Mapping[str, Any]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(np.ascontiguousarray(tensors[name]).data, total)
    return f"{total:08x}"
