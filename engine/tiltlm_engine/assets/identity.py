"""Records which model a head or steering vector was trained for, by a sample of its weights, as names are ambiguous."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tiltlm_engine.base.asset_file import save_asset_file
from tiltlm_engine.base.errors import TiltError

SAMPLE_SIZE = 16  # rows and columns of the input embedding. In a GGUF file, such a row lies within one block
MAX_ROUNDING_STEPS = 1.5  # more than a half, since llama.cpp's quantisers clip a block's extremes


@dataclass(frozen=True, eq=False)
class ModelIdentity:
    name: str
    layers: int
    width: int
    sample: Tensor  # float32

    @classmethod
    def from_embedding(cls, name: str, layers: int, embedding: Tensor) -> Self:
        sample = embedding[:SAMPLE_SIZE, :SAMPLE_SIZE].to("cpu", torch.float32, copy=True).contiguous()
        return cls(name, layers, embedding.shape[1], sample)

    @classmethod
    def from_file(cls, metadata: Mapping[str, str], tensors: Mapping[str, Tensor], width: int) -> Self | None:
        """Returns the identity that `ModelAsset._save` wrote to a file, if there is one."""
        if "model" not in metadata:
            return None
        sample = tensors["embedding_sample"].to(torch.float32, copy=True)
        return cls(metadata["model"], int(metadata["model_layers"]), width, sample)

    def matches(self, other: "ModelIdentity") -> bool:
        """Returns whether both are the same model, allowing for the rounding of a 16-bit or a quantised copy."""
        if (self.layers, self.width, self.sample.shape) != (other.layers, other.width, other.sample.shape):
            return False
        rounding = MAX_ROUNDING_STEPS * (_level_steps(self.sample) + _level_steps(other.sample))
        return bool(((self.sample - other.sample).abs() <= 0.01 * other.sample.abs() + rounding + 1e-6).all())


def _level_steps(sample: Tensor) -> Tensor:
    """Returns each row's least gap between values, [rows, 1]: a quantised row's step, and next to nothing otherwise."""
    gaps = sample.sort(1).values.diff(dim=1)
    return gaps.where(gaps > 0, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)


class ModelAsset:
    """A head or a vector. It may record the model that it was trained for."""

    _kind: ClassVar[str]
    _identity: ModelIdentity | None
    training: Mapping[str, Any]
    width: int

    @property
    def model(self) -> str | None:  # the name of the model that it was trained for, if recorded
        return self._identity.name if self._identity else None

    def _check_compatible(self, model: ModelIdentity) -> None:
        if self._identity and not self._identity.matches(model):
            raise TiltError(
                f"the {self._kind} was trained for {self.model}, and this model, {model.name}, has other weights; "
                f"make one for it with `tiltlm {self._kind} train`"
            )
        if self.width != model.width:
            raise TiltError(f"the {self._kind} has width {self.width}, and {model.name} has width {model.width}")

    def _save(self, path: str | os.PathLike[str], format: str, tensors: dict[str, Tensor], **metadata: str) -> None:
        if self._identity:
            tensors = tensors | {"embedding_sample": self._identity.sample}
            metadata |= {"model": self._identity.name, "model_layers": str(self._identity.layers)}
        save_asset_file(path, format, tensors, training=json.dumps(dict(self.training)), **metadata)


def finite_copy(tensor: Tensor, description: str) -> Tensor:
    """Returns a float32 copy on the CPU. Raises if it has NaN or infinity."""
    tensor = tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
    if not tensor.isfinite().all():
        raise TiltError(f"{description} holds NaN or infinity")
    return tensor
