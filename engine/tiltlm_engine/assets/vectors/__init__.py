"""`Vector`, a steering vector, and its safetensors and GGUF files. docs/vectors.md describes the formats."""

import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.identity import ModelAsset, ModelIdentity, finite_copy
from tiltlm_engine.base.asset_file import load_errors, read_asset_file, read_format
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Index, check
from tiltlm_engine.base.files import atomic_write, is_safetensors

FORMAT = "tiltlm-vector"
MAX_LAYERS = 1024
ARCHITECTURE = "controlvector"  # of llama.cpp's GGUF files, whose `direction.N` is added to layer N's output


class Vector(ModelAsset):
    """A direction for each of some decoder layers (blocks), which are numbered from 0. It copies the tensors."""

    _kind = "vector"
    training: dict[str, Any]

    def __init__(
        self,
        directions: Mapping[int, Tensor | np.ndarray],
        training: Mapping[str, Any] | None = None,
        _identity: ModelIdentity | None = None,
    ) -> None:
        if not (isinstance(directions, Mapping) and directions):
            raise TiltError("a vector needs at least one direction, as {block number: tensor}")
        layers = [check("a block's number", layer, Index, lt=MAX_LAYERS) for layer in directions]
        self._directions = dict(sorted(zip(layers, map(_check_direction, layers, directions.values()), strict=True)))
        if len(widths := {len(direction) for direction in self._directions.values()}) > 1:
            raise TiltError(f"a vector's directions must have one width, not {sorted(widths)}")
        self.width = widths.pop()
        self.training, self._identity = dict(training or {}), _identity  # how it was made, and for which model
        stacked = torch.stack(list(self._directions.values()))
        self._digest = hashlib.sha256(repr(self.layers).encode() + stacked.numpy().tobytes()).digest()

    def __repr__(self) -> str:
        return f"Vector({len(self.layers)} blocks of width {self.width}; for {self.model or 'an unrecorded model'})"

    @property
    def directions(self) -> dict[int, Tensor]:
        """Copies of the directions by layer, at strength 1 and in float32."""
        return {layer: direction.clone() for layer, direction in self._directions.items()}

    @property
    def layers(self) -> list[int]:
        return list(self._directions)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it atomically: as llama.cpp's control vector if the name ends in .gguf, and else as safetensors."""
        if Path(path).suffix.lower() != ".gguf":
            return self._save(path, FORMAT, {f"direction.{layer}": x for layer, x in self._directions.items()})
        with atomic_write(Path(path)) as temporary:
            _write_gguf(temporary, self._directions, self.model)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Vector":
        """Open a file that `save` wrote, or a GGUF control vector."""
        with load_errors(path, "vector") as file:
            if is_gguf(file):
                return cls(_key_by_layer(_read_gguf(file)))
            if not is_safetensors(file):
                raise TiltError("it is neither safetensors nor GGUF" if file.stat().st_size else "it is empty")
            tensors, metadata = read_asset_file(file, FORMAT, "pt")
            directions = _key_by_layer({name: x for name, x in tensors.items() if name != "embedding_sample"})
            vector = cls(directions, json.loads(metadata["training"]))
            vector._identity = ModelIdentity.from_file(metadata, tensors, vector.width)
            return vector

    def _check_compatible(self, model: ModelIdentity) -> None:
        super()._check_compatible(model)
        if (last := self.layers[-1]) >= model.layers:
            raise TiltError(f"the vector steers block {last}, but the blocks of {model.name} end at {model.layers - 1}")


def is_vector(path: Path) -> bool:
    with contextlib.suppress(TiltError):
        return read_format(path) == FORMAT or bool(Vector.load(path))
    return False


def _check_direction(layer: int, direction: Any) -> Tensor:
    if not isinstance(direction, Tensor | np.ndarray) or direction.ndim != 1 or not len(direction):
        raise TiltError(f"the direction of block {layer} must be a tensor or an array of shape [width]")
    tensor = torch.tensor(direction) if isinstance(direction, np.ndarray) else direction
    return finite_copy(tensor, f"the direction of block {layer}")


def _key_by_layer(tensors: Mapping[str, Any]) -> dict[int, Any]:
    """Returns the tensors by N, where each must be named `direction.N`."""
    if others := [name for name in tensors if not re.fullmatch(r"direction\.\d+", name)]:
        raise TiltError(f"it holds the tensor {others[0]!r}, and not only ones named direction.N")
    return {int(name.removeprefix("direction.")): tensor for name, tensor in tensors.items()}


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _read_gguf(path: Path) -> dict[str, np.ndarray]:
    import gguf

    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise TiltError(f"it is cut off or damaged ({error})") from None
    field = reader.get_field("general.architecture")
    if (architecture := field and field.contents()) != ARCHITECTURE:
        raise TiltError(f"its architecture is {architecture}, and not {ARCHITECTURE}")
    # The reader gives quantised types and bfloat16 as bytes, and the others as they are.
    return {
        x.name: np.array(gguf.dequantize(x.data, x.tensor_type) if x.data.dtype == np.uint8 else x.data, "f4")
        for x in reader.tensors
    }


def _write_gguf(path: Path, directions: Mapping[int, Tensor], model: str | None) -> None:
    import gguf

    steered = {layer: direction for layer, direction in directions.items() if layer}
    if not steered:
        raise TiltError("llama.cpp cannot steer block 0, and the vector has no other")
    if 0 in directions:
        logging.getLogger("tiltlm").warning("llama.cpp cannot steer block 0, so the GGUF file leaves it out")
    writer = gguf.GGUFWriter(path, ARCHITECTURE)
    writer.add_string(f"{ARCHITECTURE}.model_hint", model or "unknown")  # repeng requires one
    writer.add_uint32(f"{ARCHITECTURE}.layer_count", len(steered))
    for layer, direction in steered.items():
        writer.add_tensor(f"direction.{layer}", direction.numpy())
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
