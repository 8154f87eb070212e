"""`Vector`, a steering vector, and its files. docs/vectors.md describes the formats."""

import contextlib
import copy
import hashlib
import json
import logging
import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.identity import ModelAsset, ModelIdentity
from tiltlm_engine.assets.vectors.directions import MAX_LAYERS as MAX_LAYERS
from tiltlm_engine.assets.vectors.directions import as_directions, as_rows
from tiltlm_engine.assets.vectors.sae import read_feature, sae_files
from tiltlm_engine.assets.vectors.tensor_files import read_tensor_file
from tiltlm_engine.base.asset_file import load_errors, read_asset_file, read_format
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import atomic_write, is_safetensors, split_column

FORMAT = "tiltlm-vector"
ARCHITECTURE = "controlvector"  # of llama.cpp's GGUF files, whose `direction.N` is added to layer N's output


class Vector(ModelAsset):
    """A direction for each of some decoder layers (blocks), which are numbered from 0. It copies the tensors.

    A negative strength adds the `opposite` directions if it has them, and otherwise subtracts its own.
    """

    _kind = "vector"
    training: dict[str, Any]
    _num_rows: int | None = None  # of the bare tensor that it came from, which says nothing else of its blocks

    def __init__(
        self,
        directions: Mapping[Any, Any],
        training: Mapping[str, Any] | None = None,
        _identity: ModelIdentity | None = None,
        *,
        opposite: Mapping[Any, Any] | None = None,
    ) -> None:
        self._directions = as_directions(directions) if isinstance(directions, Mapping) else {}
        if not self._directions:
            raise TiltError("a vector needs at least one direction, as {block number: tensor}")
        self.width = len(next(iter(self._directions.values())))
        self.training, self._identity = dict(training or {}), _identity  # how it was made, and for which model
        self._opposite = None if opposite is None else as_directions(opposite)
        shapes = ({layer: x.shape for layer, x in side.items()} for side in (self._directions, self._opposite or {}))
        if opposite is not None and operator.ne(*shapes):
            raise TiltError("a vector's opposite directions must have the same blocks and width as its own")
        stacked = torch.stack([*self._directions.values(), *(self._opposite or {}).values()])
        self._digest = hashlib.sha256(repr(self.layers).encode() + stacked.numpy().tobytes()).digest()

    def __repr__(self) -> str:
        return f"Vector({len(self.layers)} blocks of width {self.width}; for {self.model or 'an unrecorded model'})"

    @property
    def directions(self) -> dict[int, Tensor]:
        """Copies of the directions by layer, at strength 1 and in float32."""
        return {layer: direction.clone() for layer, direction in self._directions.items()}

    @property
    def opposite(self) -> "Vector":
        """The vector that does at strength 1 what this one does at -1."""
        if self._opposite:
            return Vector(self._opposite, self.training, self._identity, opposite=self._directions)
        negated = Vector({layer: -x for layer, x in self._directions.items()}, self.training, self._identity)
        negated._num_rows = self._num_rows
        return negated

    @property
    def _axis(self) -> dict[int, Tensor]:
        """The attribute's own directions, for probes and ablation: half the way from the opposite to this side."""
        opposite = self._opposite
        return {i: (x - opposite[i]) / 2 for i, x in self._directions.items()} if opposite else self._directions

    @property
    def layers(self) -> list[int]:
        """The blocks that it has directions for. A bare direction, of shape [width], has none."""
        return [] if self._num_rows == 1 else list(self._directions)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it atomically: as llama.cpp's control vector if the name ends in .gguf, and else as safetensors."""
        if not self.layers:
            raise TiltError("the direction has no block to be saved with; end its path with one, such as #12")
        if Path(path).suffix.lower() != ".gguf":
            sides = {"direction": self._directions, "opposite": self._opposite or {}}
            tensors = {f"{name}.{layer}": x for name, side in sides.items() for layer, x in side.items()}
            return self._save(path, FORMAT, tensors, format_version="2" if self._opposite else "1")
        if self._opposite:
            message = "a GGUF file holds one side of the vector, for positive scales; `--opposite` converts the other"
            logging.getLogger("tiltlm").warning(message)
        with atomic_write(Path(path)) as temporary:
            _write_gguf(temporary, self._directions, self.model)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Vector":
        """Open a file that `save` wrote, a GGUF control vector, or a `.pt` or `.npy` tensor.

        `FILE#N` gives only block N. `FOLDER#N` gives feature N of a sparse autoencoder in SAELens's layout.
        """
        source, suffix = split_column(Path(path))
        if suffix is not None and not re.fullmatch(r"\d{1,9}", suffix):
            raise TiltError(f"there is no vector file {path}, and only a block's or a feature's number may follow #")
        number = None if suffix is None else int(suffix)
        if files := sae_files(source):
            with load_errors(files[1], "vector"):
                layer, direction, origin = read_feature(files[0], files[1], number)
                return cls({layer: direction}, origin)
        with load_errors(source, "vector") as file:
            vector = cls._read(file)
            return vector if number is None else vector._only(number)

    @classmethod
    def _read(cls, file: Path) -> "Vector":
        if is_gguf(file):
            return cls(_key_by_layer(_read_gguf(file)))
        if not is_safetensors(file):
            return as_vector(read_tensor_file(file))
        tensors, metadata = read_asset_file(file, FORMAT, "pt")
        opposite = {name.removeprefix("opposite."): tensors.pop(name) for name in [*tensors] if "opposite." in name}
        directions = _key_by_layer({name: x for name, x in tensors.items() if name != "embedding_sample"})
        vector = cls(directions, json.loads(metadata["training"]), opposite=opposite or None)
        vector._identity = ModelIdentity.from_file(metadata, tensors, vector.width)
        return vector

    def _only(self, layer: int) -> "Vector":
        """Returns its direction for one block. A lone direction may move to any."""
        directions = self._directions
        if len(directions) > 1 and layer not in directions:
            raise TiltError(f"it has no direction for block {layer}, only for {self.layers}")
        source = layer if layer in directions else min(directions)
        opposite = self._opposite and {layer: self._opposite[source]}
        return Vector({layer: directions[source]}, self.training, self._identity, opposite=opposite)

    def _for_model(self, model: ModelIdentity) -> "Vector":
        """Returns the vector itself, or for a bare direction, one that has it at each of the model's blocks."""
        if self.layers:
            return self
        placed = copy.copy(self)
        placed._directions, placed._num_rows = dict.fromkeys(range(model.layers), self._directions[0]), None
        return placed

    def _check_compatible(self, model: ModelIdentity) -> None:
        super()._check_compatible(model)
        if self._num_rows not in (None, 1, model.layers):
            hint = "; drop the first if it is the embeddings'" * (self._num_rows == model.layers + 1)
            raise TiltError(f"the vector has {self._num_rows} rows, and {model.name} has {model.layers} blocks{hint}")
        if (last := max(self._directions)) >= model.layers:
            raise TiltError(f"the vector steers block {last}, but the blocks of {model.name} end at {model.layers - 1}")


def as_vector(values: Any) -> Vector:
    """Makes a vector from directions by block, from [layers, width], or from a bare direction of shape [width]."""
    if isinstance(values, Mapping):
        return Vector(values)
    vector = Vector(dict(enumerate(rows := as_rows(values))))
    vector._num_rows = len(rows)
    return vector


def is_vector(path: Path) -> bool:
    """Returns whether the file is a vector in a format that `Vector.save` writes."""
    with contextlib.suppress(TiltError):
        return read_format(path) == FORMAT or (is_gguf(path) and bool(Vector.load(path)))
    return False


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
