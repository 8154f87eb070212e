"""Finds a GGUF model's files, reads their headers, and decodes their tensors.

The `gguf` package decodes the blocks. Its reader is not used, as it takes over ten seconds for a large vocabulary.
"""

import math
import mmap
import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import refuse_lfs_pointer

MAGIC, VERSIONS, DEFAULT_ALIGNMENT = b"GGUF", (2, 3), 32
STRING, ARRAY = 8, 9  # value types. The others are numbers, with these `struct` codes:
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
FLOAT_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}  # by ggml type
SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
CHUNK_WEIGHTS = 1 << 18  # decoded at a time, so that the temporaries stay in a CPU's cache
CUT_OFF = "the file is cut off or damaged; fetch it again"


@dataclass(frozen=True)
class StoredTensor:
    path: str
    offset: int  # in bytes, from the start of the file
    shape: tuple[int, ...]  # in torch's order
    ggml_type: int

    @property
    def is_quantised(self) -> bool:
        return self.ggml_type not in FLOAT_TYPES

    @property
    def nbytes(self) -> int:
        from gguf import GGML_QUANT_SIZES

        block_weights, block_bytes = GGML_QUANT_SIZES[self.ggml_type]  # type: ignore[index]
        return math.prod(self.shape) // block_weights * block_bytes

    def rows(self, start: int, count: int) -> Self:
        return replace(self, offset=self.offset + start * self.nbytes // self.shape[0], shape=(count, *self.shape[1:]))

    def read(self) -> Tensor:
        """Returns floats as they are stored, and quantised weights in float16, which is far finer than their levels."""
        from gguf import GGMLQuantizationType, dequantize

        if not self.is_quantised:
            return torch.from_numpy(self._bytes()).view(FLOAT_TYPES[self.ggml_type]).view(self.shape)
        out = torch.empty(self.shape, dtype=torch.float16).view(-1, self.shape[-1])
        matrix, step = replace(self, shape=tuple(out.shape)), max(CHUNK_WEIGHTS // self.shape[-1], 1)

        def decode(start: int) -> np.ndarray:
            data = matrix.rows(start, min(step, len(out) - start))._bytes()
            return dequantize(data, GGMLQuantizationType(self.ggml_type))

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for rows, values in zip(out.split(step), pool.map(decode, range(0, len(out), step)), strict=True):
                rows.copy_(torch.from_numpy(values).view(rows.shape))
        return out.view(self.shape)

    def _bytes(self) -> np.ndarray:
        if len(data := np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)) < self.nbytes:
            raise TiltError(CUT_OFF)
        return data


@dataclass(frozen=True)
class GGUFFile:
    """A model in one file, or in all the parts of a split one."""

    paths: list[str]
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @classmethod
    def open(cls, name: str | os.PathLike[str], revision: str | None) -> Self:
        """Reads the headers. `name` is a path, or `repo:file.gguf`, which is downloaded."""
        paths = [_find_file(part, revision) for part in part_names(name)]
        headers = [_read_header(path) for path in paths]
        metadata, tensors = headers[0][0], {name: x for _, tensors in headers for name, x in tensors.items()}
        if (count := metadata.get("split.count") or 1) != len(paths):
            raise TiltError(f"it is split into {count} files, whose names must end as in -00001-of-{count:05}.gguf")
        return cls(paths, metadata, tensors)


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Whether a model's name is that of a GGUF file. A local file may lack the suffix, as Ollama's do."""
    if os.fspath(name).lower().endswith(".gguf"):
        return not os.path.isdir(name)
    if not (os.path.isfile(name) and os.access(name, os.R_OK)):
        return False
    with open(name, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def part_names(name: str | os.PathLike[str]) -> list[str]:
    """Returns the names of all parts of a split file, given any one of them, or else just that name."""
    if not (match := SPLIT_SUFFIX.search(name := os.fspath(name))):
        return [name]
    return [f"{name[: match.start()]}-{i + 1:05}-of-{match[1]}{match[2]}" for i in range(max(int(match[1]), 1))]


def _find_file(name: str, revision: str | None) -> str:
    from transformers.utils import cached_file

    if os.path.isfile(name):
        refuse_lfs_pointer(name)
        return name
    repo, _, file = name.rpartition(":")
    if not repo:
        raise TiltError(f"there is no file {name}; one on Hugging Face is named as in owner/repo:file.gguf")
    return cached_file(repo, file, revision=revision)


def _read_header(path: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    from gguf import GGML_QUANT_SIZES

    with open(path, "rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise TiltError(f"{os.path.basename(path)} is not a GGUF file")
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with data:
        try:
            metadata, entries = _parse_header(data)
            start = data.tell() + -data.tell() % metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        except (struct.error, KeyError, OverflowError, ZeroDivisionError, TypeError, RecursionError):
            raise TiltError(CUT_OFF) from None
        size = len(data)
    tensors = {name: StoredTensor(path, start + offset, shape, kind) for name, shape, kind, offset in entries}
    for name, tensor in tensors.items():
        if tensor.ggml_type not in GGML_QUANT_SIZES:
            raise TiltError(f"its tensor {name} has the type {tensor.ggml_type}, which the gguf package does not know")
    if (needed := max((x.offset + x.nbytes for x in tensors.values()), default=0)) > size:
        raise TiltError(f"{os.path.basename(path)} is cut off, at {size:,} of {needed:,} bytes; fetch it again")
    return metadata, tensors


def _parse_header(data: mmap.mmap) -> tuple[dict[str, Any], list[tuple[str, tuple[int, ...], int, int]]]:
    """Returns the metadata, and each tensor's name, shape, type and offset."""

    def numbers(code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", data.read(count * struct.calcsize(code)))

    def number(code: str) -> int:
        return numbers(code, 1)[0]

    def string() -> str:
        return data.read(*struct.unpack("<Q", data.read(8))).decode(errors="replace")

    def values(kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [string() for _ in range(count)]
        if kind == ARRAY:
            return [values(number("I"), number("Q")) for _ in range(count)]
        return list(numbers(NUMBER_CODES[kind], count))

    data.seek(len(MAGIC))
    if (version := number("I")) not in VERSIONS:
        raise TiltError(f"it has the GGUF version {version}, and only 2 and 3, little-endian, can be read")
    num_tensors, num_keys = numbers("Q", 2)
    metadata = {string(): values(number("I"), 1)[0] for _ in range(num_keys)}
    entries = [(string(), numbers("Q", number("I"))[::-1], number("I"), number("Q")) for _ in range(num_tensors)]
    return metadata, entries
