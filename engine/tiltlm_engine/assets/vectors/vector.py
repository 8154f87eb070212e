"""A steering vector, and its file. docs/vectors.md describes the format."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.identity import ModelAsset, ModelIdentity
from tiltlm_engine.assets.vectors.gguf_file import is_gguf, read_gguf, write_gguf
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Index, check
from tiltlm_engine.base.files import is_safetensors, replacing
from tiltlm_engine.base.stored import loading, read_stored, stored_format

FORMAT = "tiltlm-vector"
MAX_BLOCKS = 1024


class Vector(ModelAsset):
    """A direction for each of some blocks of a model, which are numbered from 0. It keeps copies of the tensors."""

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
        blocks = [check("a block's number", block, Index, lt=MAX_BLOCKS) for block in directions]
        self._directions = dict(sorted(zip(blocks, map(_direction, blocks, directions.values()), strict=True)))
        if len(widths := {len(own) for own in self._directions.values()}) > 1:
            raise TiltError(f"a vector's directions must have one width, not {sorted(widths)}")
        self.width = widths.pop()
        self.training, self._identity = dict(training or {}), _identity  # how it was made, and for which model
        stacked = torch.stack(list(self._directions.values()))
        self._digest = hashlib.sha256(repr(self.layers).encode() + stacked.numpy().tobytes()).digest()

    def __repr__(self) -> str:
        return f"Vector({len(self.layers)} blocks of width {self.width}; for {self.model or 'an unrecorded model'})"

    @property
    def directions(self) -> dict[int, Tensor]:
        """At strength 1, in float32."""
        return {block: own.clone() for block, own in self._directions.items()}

    @property
    def layers(self) -> list[int]:
        return list(self._directions)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it atomically: as llama.cpp's control vector if the name ends in .gguf, and else as safetensors."""
        if Path(path).suffix.lower() != ".gguf":
            return self._save(path, FORMAT, {f"direction.{block}": x for block, x in self._directions.items()})
        with replacing(Path(path)) as draft:
            write_gguf(draft, self._directions, self.model)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Vector":
        """Our own file, or a GGUF control vector."""
        with loading(path, "vector") as file:
            if is_gguf(file):
                return cls(_by_block(read_gguf(file)))
            if not is_safetensors(file):
                raise TiltError("it is neither safetensors nor GGUF" if file.stat().st_size else "it is empty")
            tensors, metadata = read_stored(file, FORMAT, "pt")
            directions = _by_block({name: x for name, x in tensors.items() if name != "embedding_sample"})
            vector = cls(directions, json.loads(metadata["training"]))
            vector._identity = ModelIdentity.stored(metadata, tensors, vector.width)
            return vector

    def _check_fit(self, model: ModelIdentity) -> None:
        super()._check_fit(model)
        if (last := self.layers[-1]) >= model.layers:
            raise TiltError(f"the vector steers block {last}, but the blocks of {model.name} end at {model.layers - 1}")


def is_vector(path: Path) -> bool:
    with contextlib.suppress(TiltError):
        return stored_format(path) == FORMAT or bool(Vector.load(path))
    return False


def _direction(block: Any, given: Any) -> Tensor:
    if not isinstance(given, Tensor | np.ndarray) or given.ndim != 1 or not len(given):
        raise TiltError(f"the direction of block {block} must be a tensor or an array of shape [width]")
    own = torch.tensor(given) if isinstance(given, np.ndarray) else given.detach()
    own = own.to("cpu", torch.float32, copy=True).contiguous()
    if not own.isfinite().all():
        raise TiltError(f"the direction of block {block} holds NaN or infinity")
    return own


def _by_block(tensors: Mapping[str, Any]) -> dict[int, Any]:
    """Both formats name a tensor `direction.N`."""
    if foreign := [name for name in tensors if not name.removeprefix("direction.").isdecimal() or "." not in name]:
        raise TiltError(f"it holds the tensor {foreign[0]!r}, and not only ones named direction.N")
    return {int(name.removeprefix("direction.")): tensor for name, tensor in tensors.items()}
