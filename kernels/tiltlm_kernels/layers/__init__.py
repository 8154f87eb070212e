"""What a layer does between its products. Each `traced_` form also gives the way back to its input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Backward = Callable[[Tensor], Tensor]  # an output's gradient to the input's
# Takes the norm's gradient and the residual stream's so far, in float32. Gives their sum, and that sum for a product.
NormBackward = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class Norm(NamedTuple):
    """Over the last dimension: a layer norm with a bias, and an RMS norm without."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Rope:
    angles: Tensor  # [T, 1, D / 2] float32
    scale: float
    dtype: torch.dtype  # the model's

    @cached_property
    def waves(self) -> tuple[Tensor, Tensor]:
        return self.angles.cos(), self.angles.sin()

    @cached_property
    def factors(self) -> list[Tensor]:
        """The cosines and the sines, scaled, each [T, 1, D]. The first half of the sines is negated."""
        cos, sin = (wave * self.scale for wave in self.waves)
        return [torch.cat(halves, 2).to(self.dtype) for halves in ((cos, cos), (-sin, sin))]


class QKVLayout(NamedTuple):
    """What a layer does to its queries and keys: first the RMS norms, and then the rotation."""

    counts: list[int]  # of q, k and v
    dim: int
    norms: tuple[Norm, Norm] | None
    rotation: Rope | None

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.view(qkv.shape[0], -1, self.dim).split_with_sizes(self.counts, 1)


class KVWrite(NamedTuple):
    """Where each token's key and value go, in one layer's pages of P tokens."""

    keys: Tensor  # [pages, kv heads, D, P]
    values: Tensor  # [pages, kv heads, P, D]
    places: Tensor  # [T] int64: the page times P, plus the offset; or -1 for nowhere


class SteeringArgs(NamedTuple):
    """What each token's vectors do to a block's output h. Their changes are all taken from the same h, and summed.

    A term adds `strength * d`, or if it ablates `-strength * (d · h) * d`, to the tokens from its first position on.
    """

    directions: Tensor  # [vectors, H] float32, with any row stride
    terms: Tensor  # [owners, K, 4] float32: a row of `directions`, the strength, the first position, and 1 to ablate
    used: int  # of each owner's terms that are read. One with a strength of 0 does nothing
    owners: Tensor  # [T] int64
    positions: Tensor  # [T] int64


class LayerOps(Protocol):
    """What `in_torch` and `in_triton` both offer. In Triton each function is one launch, and so is each way back."""

    def gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of the gradients that pass between the products of a model in `dtype`."""

    def add_norm(
        self, x: Tensor, added: Tensor | None, norm: Norm, shift: SteeringArgs | None = None
    ) -> tuple[Tensor, Tensor]:
        """x + added, shifted, and its norm. It may overwrite x. A shift needs `added`."""

    def add_norm_vjp(
        self, x: Tensor, added: Tensor | None, norm: Norm, shift: SteeringArgs | None = None
    ) -> tuple[Tensor, Tensor, NormBackward]:
        """The way back ends at the shifted sum."""

    def gelu_vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        """The tanh GELU. It may overwrite x, and the way back its gradient."""

    def gated_activation(self, x: Tensor, gelu: bool = False) -> Tensor:
        """The SiLU, or the tanh GELU, of the first half of each row of x [T, 2 W], times its second half."""

    def gated_activation_vjp(self, x: Tensor, gelu: bool = False) -> tuple[Tensor, Backward]: ...

    def apply_rope(self, qkv: Tensor, heads: QKVLayout, target: KVWrite | None) -> tuple[Tensor, ...]:
        """q, k and v [T, their heads, D] from a product's output. It also stores k and v, if given a target."""

    def apply_rope_vjp(self, qkv: Tensor, heads: QKVLayout) -> tuple[tuple[Tensor, ...], Backward]:
        """The way back takes the gradients of q, k and v side by side: [T, all heads, D]."""
