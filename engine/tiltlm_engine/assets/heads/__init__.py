"""`Head`, a linear classifier over hidden states, and its file. docs/heads.md describes the format."""

import json
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tiltlm_engine.assets.identity import ModelAsset, ModelIdentity, finite_copy
from tiltlm_engine.base.asset_file import load_errors, read_asset_file, read_format
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.files import is_safetensors

FORMAT = "tiltlm-head"


@dataclass(frozen=True, eq=False, repr=False)
class Head(ModelAsset):
    """One linear layer on the mean of a model's final hidden states."""

    weight: Tensor  # [labels, H]
    bias: Tensor  # [labels]
    labels: tuple[str, ...]
    training: Mapping[str, Any] = field(default_factory=dict)  # how it was made, and its held-out accuracy
    _identity: ModelIdentity | None = None
    _kind = "head"

    def __post_init__(self) -> None:
        weight, bias = self.weight, self.bias
        if not (isinstance(weight, Tensor) and isinstance(bias, Tensor) and weight.ndim == 2 and len(weight) > 1):
            raise TiltError("a head needs a weight of shape [labels, width], with at least two labels, and a bias")
        if bias.shape != (len(weight),) or not len(weight) == len(self.labels) == len(set(self.labels)):
            raise TiltError(f"a weight of {len(weight)} rows needs as many biases and distinct labels")
        object.__setattr__(self, "weight", finite_copy(weight, "the head's weight"))
        object.__setattr__(self, "bias", finite_copy(bias, "the head's bias"))
        object.__setattr__(self, "labels", tuple(map(str, self.labels)))
        object.__setattr__(self, "width", weight.shape[1])

    def __repr__(self) -> str:
        return f"Head({', '.join(self.labels)}; for {self.model or 'an unrecorded model'})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the head atomically."""
        self._save(path, FORMAT, {"weight": self.weight, "bias": self.bias}, labels=json.dumps(self.labels))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Head":
        """Open a file that `save` wrote, a bare `weight` and `bias`, or a `.pt` head of the original PPLM program."""
        with load_errors(path, "head") as file:
            if read_format(file) != FORMAT:
                return _load_state_dict(file)
            tensors, metadata = read_asset_file(file, FORMAT, "pt")
            identity = ModelIdentity.from_file(metadata, tensors, tensors["weight"].shape[-1])
            labels, training = json.loads(metadata["labels"]), json.loads(metadata["training"])
            return cls(tensors["weight"], tensors["bias"], labels, training, identity)


def _load_state_dict(path: Path) -> Head:
    """Loads a head from a file with only a weight and a bias. Its labels are "0", "1" and so on."""
    if is_safetensors(path):
        with safe_open(path, "pt") as file:  # three tensors are enough to refuse a whole checkpoint
            state = {name: file.get_tensor(name) for name in list(file.keys())[:3]}
    else:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError):
            raise TiltError("it is neither safetensors nor a torch file that holds only tensors") from None
    tensors = state if isinstance(state, Mapping) else {}
    named = {str(name).rpartition(".")[2]: tensor for name, tensor in tensors.items()}  # PPLM's files say "mlp.weight"
    if len(tensors) != 2 or named.keys() != {"weight", "bias"}:
        raise TiltError("it must hold one weight and one bias, and nothing else")
    return Head(named["weight"], named["bias"], tuple(map(str, range(len(named["weight"])))))


@dataclass(frozen=True)
class HeadTarget:
    head: Head
    index: int  # of the class to steer toward

    @classmethod
    def from_label(cls, head: Head, label: str | int | None) -> "HeadTarget":
        """Resolves `label`. An integer is an index. A string is a name, in any letter case, or else an index."""
        indices = range(len(head.labels))
        matches = [index for index in indices if label == head.labels[index]]
        if isinstance(label, str):
            matches = matches or [index for index in indices if label.casefold() == head.labels[index].casefold()]
        matches = matches or [index for index in indices if str(label) == str(index)]
        if len(matches) != 1:
            problem = "a head needs a label" if label is None else f"the head has no label {label!r}"
            raise RequestError("label", f"{problem}; its labels are: {', '.join(head.labels)}")
        return cls(head, matches[0])

    @property
    def label(self) -> str:  # the name of the class to steer toward
        return self.head.labels[self.index]
