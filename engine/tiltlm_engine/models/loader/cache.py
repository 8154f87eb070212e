"""The cache of quantised weights on disk: one safetensors file for each model and precision.

A matrix is NAME:shape, and a tensor such as NAME:values for each of its fields. Any other tensor, such as the
embedding, is stored under its own name.
"""

import functools
import hashlib
import json
import logging
import mmap
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tiltlm_engine.base.asset_file import MAX_HEADER_BYTES
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import atomic_write, json_digest, model_cache_path
from tiltlm_engine.models.loader.progress import progress_bar
from tiltlm_kernels import quantised
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.quantised import QuantisedWeight

FORMAT, FORMAT_VERSION = "tiltlm-weights", "1"
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "I8": torch.int8, "U8": torch.uint8}
DTYPES |= {"I64": torch.int64, "F64": torch.float64, "BOOL": torch.bool}
CHUNK_BYTES = 1 << 20  # read at a time, so that the checksum finds them in the CPU's cache
Weights = dict[str, Any]  # by name: a `QuantisedWeight` or a tensor
logger = logging.getLogger("tiltlm")


def file_stamps(paths: Iterable[str | os.PathLike[str]]) -> list[Any]:
    """Describes files without reading them. ctime shows a change even if the size and mtime were kept."""
    stats = {os.path.realpath(path): os.stat(path) for path in paths}
    return [[path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for path, stat in stats.items()]


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    key: str  # a digest of all that the weights depend on. A file with another key is stale

    @classmethod
    def of(cls, name: str, variant: Any, inputs: Any) -> Self:
        """Each `variant` of a model has a file of its own. When `inputs` change, that file is replaced."""
        return cls(model_cache_path("weights", name, variant), json_digest([variant, inputs, _code_digest()]))

    def read(self, device: torch.device, backend: str, huge_pages: HugePages) -> Weights:
        """Returns the stored weights, or none if the file is absent, stale or damaged."""
        if not os.path.isfile(self.path):
            return {}
        try:
            tensors = _read_tensors(self.path, self.key, device, huge_pages)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            logger.warning("quantising again, as %s is damaged or unreadable: %s", self.path, error)
            return {}
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        weights: Weights = {name: tensor for name, tensor in tensors.items() if ":" not in name}
        for name in (name.removesuffix(":shape") for name in tensors if name.endswith(":shape")):
            arrays = tensors[f"{name}:values"], tensors[f"{name}:scales"], tensors.get(f"{name}:zero_points")
            outputs, inputs = tensors[f"{name}:shape"].tolist()
            weights[name] = QuantisedWeight(*arrays, outputs, inputs, backend, tensors.get(f"{name}:input_scales"))
        return weights

    def write(self, weights: Mapping[str, Any]) -> None:
        """Stores the weights, or warns if it cannot."""
        tensors = {name: x.cpu().contiguous() for name, x in weights.items() if isinstance(x, Tensor)}
        for name, weight in weights.items():
            if isinstance(weight, QuantisedWeight):
                parts = weight.tensors | {"shape": torch.tensor([weight.outputs, weight.inputs])}
                tensors |= {f"{name}:{part}": x.cpu() for part, x in parts.items()}
        checksum = _checksum(tensors, {name: zlib.crc32(_bytes_of(x)) for name, x in tensors.items()})
        metadata = {"format": FORMAT, "format_version": FORMAT_VERSION, "key": self.key, "checksum": checksum}
        try:
            with atomic_write(self.path) as temp_path:
                save_file(tensors, temp_path, metadata)
        except (TiltError, SafetensorError) as error:
            logger.warning("the quantised weights were not cached: %s", error)
        else:
            size = sum(x.nbytes for x in tensors.values()) / 1e6
            logger.info("later starts reuse the quantised weights in %s (%s MB)", self.path, f"{size:,.0f}")


def _read_tensors(path: Path, key: str, device: torch.device, huge_pages: HugePages) -> dict[str, Tensor]:
    """Checks and returns a file's tensors, or none if it is stale. safetensors' own reader cannot fill huge pages.

    Every step streams the matrices, so they are copied. The rest is mapped, and only the rows in use take memory.
    """
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)))
        data_start, metadata = file.tell(), header.pop("__metadata__")
        if (metadata["format"], metadata["format_version"], metadata["key"]) != (FORMAT, FORMAT_VERSION, key):
            return {}
        mapped = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)[data_start:]
    tensors, crcs = {}, {}
    with (
        progress_bar("Reading quantised weights", len(mapped), "B") as bar,
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
    ):
        for name, info in header.items():
            (start, end), dtype, shape = info["data_offsets"], DTYPES[info["dtype"]], torch.Size(info["shape"])
            if not 0 <= start <= end <= len(mapped) or end - start != shape.numel() * dtype.itemsize:
                raise ValueError(f"{name} does not lie within it")
            copy = huge_pages.allocate(end - start) if ":" in name and device.type == "cpu" else None
            tensors[name] = (mapped[start:end] if copy is None else copy).view(dtype).view(shape)
            crcs[name] = pool.submit(_read_crc, path, data_start + start, end - start, copy, bar.update)
    if _checksum(tensors, {name: crc.result() for name, crc in crcs.items()}) != metadata["checksum"]:
        raise ValueError("its checksum is wrong")
    return tensors


def _read_crc(path: Path, offset: int, size: int, out: Tensor | None, on_read: Callable[[int], object]) -> int:
    """Returns the CRC-32 of a range of the file's bytes, and keeps them in `out` if that is given."""
    buffer, crc = memoryview(bytearray(min(size, CHUNK_BYTES))) if out is None else _bytes_of(out), 0
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, size, CHUNK_BYTES):
            chunk = buffer[0 if out is None else start :][: min(CHUNK_BYTES, size - start)]
            on_read(file.readinto(chunk))
            crc = zlib.crc32(chunk, crc)
    return crc


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _checksum(tensors: Mapping[str, Tensor], crcs: Mapping[str, int]) -> str:
    return json_digest({name: [str(x.dtype), list(x.shape), crcs[name]] for name, x in tensors.items()})


@functools.cache
def _code_digest() -> str:
    """A digest of the source files that lay out and round the matrices, so that no edit can leave an entry stale."""
    models, kernels = Path(__file__).parents[1], Path(quantised.__file__).parents[1]
    files = [*models.rglob("*.py"), *kernels.glob("*/__init__.py"), *kernels.glob("quantised/quantiser.*")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
