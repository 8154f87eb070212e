"""Tells models apart by their weights, since one model has many names and a folder's name says nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor

SAMPLE = 16  # rows and columns of the input embedding


@dataclass(frozen=True, eq=False)
class ModelIdentity:
    name: str
    layers: int
    width: int
    sample: Tensor  # float32

    @classmethod
    def of(cls, name: str, layers: int, embedding: Tensor) -> "ModelIdentity":
        sample = embedding[:SAMPLE, :SAMPLE].to("cpu", torch.float32, copy=True).contiguous()
        return cls(name, layers, embedding.shape[1], sample)

    def matches(self, other: "ModelIdentity") -> bool:
        """Up to the rounding of a 16-bit copy."""
        same_shape = (self.layers, self.width, self.sample.shape) == (other.layers, other.width, other.sample.shape)
        return same_shape and torch.allclose(self.sample, other.sample, rtol=0.01, atol=1e-6)
