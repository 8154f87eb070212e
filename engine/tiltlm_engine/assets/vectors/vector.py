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
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.assets.vectors.gguf_file import is_gguf, read_gguf, write_gguf
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Index, check
from tiltlm_engine.base.files import is_safetensors, refuse_lfs_pointer, replacing
from tiltlm_engine.base.stored import check_whole, save_stored, stored_format

FORMAT, FORMAT_VERSION = "tiltlm-vector", 1
MAX_BLOCKS = 1024


class Vector:
    """A direction for each of some blocks of a model, which are numbered from 0. It keeps copies of the tensors."""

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

    @property
    def width(self) -> int:
        return len(next(iter(self._directions.values())))

    @property
    def model(self) -> str | None:
        return self._identity.name if self._identity else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it atomically: as llama.cpp's control vector if the name ends in .gguf, and else as safetensors."""
        if Path(path).suffix.lower() != ".gguf":
            return _write_safetensors(path, self)
        with replacing(Path(path)) as draft:
            write_gguf(draft, self._directions, self.model)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Vector":
        """Our own file, or a GGUF control vector."""
        if not os.path.isfile(path):
            raise TiltError(f"there is no vector file {path}")
        refuse_lfs_pointer(path)
        try:
            if is_gguf(Path(path)):
                return cls(_by_block(read_gguf(Path(path))))
            if is_safetensors(Path(path)):
                return _read_safetensors(path)
            raise TiltError("it is neither safetensors nor GGUF" if os.path.getsize(path) else "it is empty")
        except SafetensorError as error:
            raise TiltError(f"{path} is not a readable vector: it is cut off or damaged ({error})") from None
        except (OSError, ValueError, KeyError, TypeError, NotImplementedError) as error:
            raise TiltError(f"{path} is not a readable vector: {error}") from None


def is_vector(path: Path) -> bool:
    with contextlib.suppress(TiltError):
        return stored_format(path) == FORMAT or bool(Vector.load(path))
    return False


def check_fit(vector: Vector, model: ModelIdentity) -> None:
    """A vector that records no model can be checked only by its width and depth."""
    if vector._identity and not vector._identity.matches(model):
        raise TiltError(
            f"the vector was made for {vector.model}, and this model, {model.name}, has other weights; "
            "make one for it with `tiltlm vector train`"
        )
    if vector.width != model.width:
        raise TiltError(f"the vector has width {vector.width}, and this model, {model.name}, has {model.width}")
    if (last := vector.layers[-1]) >= model.layers:
        raise TiltError(f"the vector steers block {last}, but the blocks of {model.name} end at {model.layers - 1}")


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


def _write_safetensors(path: str | os.PathLike[str], vector: Vector) -> None:
    tensors = {f"direction.{block}": own for block, own in vector._directions.items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "training": json.dumps(vector.training)}
    if identity := vector._identity:
        tensors["embedding_sample"] = identity.sample
        metadata |= {"model": identity.name, "model_layers": str(identity.layers)}
    save_stored(path, tensors, metadata)


def _read_safetensors(path: str | os.PathLike[str]) -> Vector:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if (kind := metadata.get("format", "")) != FORMAT:
            own = f"it is a {kind.removeprefix('tiltlm-')}" if kind.startswith("tiltlm-") else "tiltlm did not write it"
            raise TiltError(own)
        if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
            raise TiltError(f"it has format version {version}; upgrade tiltlm to read it")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    check_whole(tensors, metadata)
    sample = tensors.pop("embedding_sample", None)
    vector = Vector(_by_block(tensors), json.loads(metadata["training"]))
    if sample is not None:
        sample = sample.to(torch.float32, copy=True)
        vector._identity = ModelIdentity(metadata["model"], int(metadata["model_layers"]), vector.width, sample)
    return vector
