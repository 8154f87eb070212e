"""A head, and its file. docs/heads.md describes the format."""

import json
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.files import is_safetensors, refuse_lfs_pointer
from tiltlm_engine.base.stored import check_whole, save_stored

FORMAT, FORMAT_VERSION = "tiltlm-head", 1


@dataclass(frozen=True, eq=False, repr=False)
class Head:
    """One linear layer on the mean of a model's final hidden states."""

    weight: Tensor  # [labels, H]
    bias: Tensor  # [labels]
    labels: tuple[str, ...]
    training: Mapping[str, Any] = field(default_factory=dict)  # how it was made, and its held-out accuracy
    _identity: ModelIdentity | None = None

    def __post_init__(self) -> None:
        weight, bias = self.weight, self.bias
        if not (isinstance(weight, Tensor) and isinstance(bias, Tensor) and weight.ndim == 2 and len(weight) > 1):
            raise TiltError("a head needs a weight of shape [labels, width], with at least two labels, and a bias")
        if bias.shape != (len(weight),) or not len(weight) == len(self.labels) == len(set(self.labels)):
            raise TiltError(f"a weight of {len(weight)} rows needs as many biases and distinct labels")
        for name, values in (("weight", weight), ("bias", bias)):
            values = values.detach().to("cpu", torch.float32, copy=True).contiguous()
            if not values.isfinite().all():
                raise TiltError(f"the head's {name} holds NaN or infinity")
            object.__setattr__(self, name, values)
        object.__setattr__(self, "labels", tuple(map(str, self.labels)))

    def __repr__(self) -> str:
        return f"Head({', '.join(self.labels)}; for {self.model or 'an unrecorded model'})"

    @property
    def model(self) -> str | None:
        return self._identity.name if self._identity else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the head atomically."""
        tensors = {"weight": self.weight, "bias": self.bias}
        metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
        metadata |= {"labels": json.dumps(self.labels), "training": json.dumps(dict(self.training))}
        if self._identity:
            tensors["embedding_sample"] = self._identity.sample
            metadata |= {"model": self._identity.name, "model_layers": str(self._identity.layers)}
        save_stored(path, tensors, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Head":
        """Our own file, a bare `weight` and `bias`, or a `.pt` head of the original PPLM program."""
        if not os.path.isfile(path):
            raise TiltError(f"there is no head file {path}")
        refuse_lfs_pointer(path)
        try:
            return _read_safetensors(path) if is_safetensors(Path(path)) else _read_state(path)
        except (OSError, SafetensorError, ValueError, KeyError, IndexError, TypeError) as error:
            raise TiltError(f"{path} is not a readable head: {error}") from None


def _read_safetensors(path: str | os.PathLike[str]) -> Head:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            return _bare({name: file.get_tensor(name) for name in list(file.keys())[:3]})
        if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
            raise TiltError(f"it has format version {version}; upgrade tiltlm to read it")
        check_whole({name: file.get_tensor(name) for name in file.keys()}, metadata)  # noqa: SIM118 (it is no dict)
        weight, identity = file.get_tensor("weight"), None
        if "model" in metadata:
            sample = file.get_tensor("embedding_sample").to(torch.float32, copy=True)
            identity = ModelIdentity(metadata["model"], int(metadata["model_layers"]), weight.shape[-1], sample)
        labels, training = json.loads(metadata["labels"]), json.loads(metadata["training"])
        return Head(weight, file.get_tensor("bias"), labels, training, identity)


def _read_state(path: str | os.PathLike[str]) -> Head:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise TiltError("it is neither safetensors nor a torch file that holds only tensors") from None
    return _bare(state if isinstance(state, Mapping) else {})


def _bare(tensors: Mapping[str, Tensor]) -> Head:
    named = {str(name).rpartition(".")[2]: tensor for name, tensor in tensors.items()}  # the original has mlp.weight
    if len(tensors) != 2 or named.keys() != {"weight", "bias"}:
        raise TiltError("it must hold one weight and one bias, and nothing else")
    return Head(named["weight"], named["bias"], tuple(map(str, range(len(named["weight"])))))


def fits(head: Head, model: ModelIdentity) -> bool:
    """A head that records no model can be checked only by its width."""
    return head._identity.matches(model) if head._identity else head.weight.shape[1] == model.width


@dataclass(frozen=True)
class Aim:
    """A head, and the class to steer toward."""

    head: Head
    index: int

    @classmethod
    def at(cls, head: Head, label: str | int | None) -> "Aim":
        """A number is an index. Text is a name, in any letter case, or failing that an index."""
        indexes = range(len(head.labels))
        found = [index for index in indexes if label == head.labels[index]]
        if isinstance(label, str):
            found = found or [index for index in indexes if label.casefold() == head.labels[index].casefold()]
        found = found or [index for index in indexes if str(label) == str(index)]
        if len(found) != 1:
            fault = "a head needs a label" if label is None else f"the head has no label {label!r}"
            raise RequestError("label", f"{fault}; its labels are: {', '.join(head.labels)}")
        return cls(head, found[0])

    @property
    def label(self) -> str:
        return self.head.labels[self.index]
