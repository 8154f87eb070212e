"""The frequencies of rotary position embeddings."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    inv_freq: Tensor  # [head_dim / 2] float32
    scale: float
