"""What a layer does between its products. Each `traced_` form also gives the way back to its input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Pullback = Callable[[Tensor], Tensor]  # an output's gradient to the input's
# Takes the norm's gradient and the residual stream's so far, in float32. Gives their sum, and that sum for a product.
NormBack = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class Norm(NamedTuple):
    """Over the last dimension: a layer norm with a bias, and an RMS norm without."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Rotation:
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


class Heads(NamedTuple):
    """What a layer does to its queries and keys: first the RMS norms, and then the rotation."""

    counts: list[int]  # of q, k and v
    dim: int
    norms: tuple[Norm, Norm] | None
    rotation: Rotation | None

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.view(qkv.shape[0], -1, self.dim).split_with_sizes(self.counts, 1)


class Target(NamedTuple):
    """Where each token's key and value go, in one layer's pages of P tokens."""

    keys: Tensor  # [pages, kv heads, D, P]
    values: Tensor  # [pages, kv heads, P, D]
    places: Tensor  # [T] int64: the page times P, plus the offset; or -1 for nowhere


class Shift(NamedTuple):
    """What each token's vectors do to a block's output h. Their changes are all taken from the same h, and summed.

    A term adds `strength * d`, or if it ablates `-strength * (d · h) * d`, to the tokens from its first position on.
    """

    directions: Tensor  # [vectors, H] float32, with any row stride
    terms: Tensor  # [owners, K, 4] float32: a row of `directions`, the strength, the first position, and 1 to ablate
    used: int  # of each owner's terms that are read. One with a strength of 0 does nothing
    owners: Tensor  # [T] int64
    positions: Tensor  # [T] int64


class Form(Protocol):
    """What `in_torch` and `in_triton` both offer. In Triton each function is one launch, and so is each way back."""

    def gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of the gradients that pass between the products of a model in `dtype`."""

    def add_norm(
        self, x: Tensor, added: Tensor | None, norm: Norm, shift: Shift | None = None
    ) -> tuple[Tensor, Tensor]:
        """x + added, shifted, and its norm. It may overwrite x. A shift needs `added`."""

    def traced_add_norm(
        self, x: Tensor, added: Tensor | None, norm: Norm, shift: Shift | None = None
    ) -> tuple[Tensor, Tensor, NormBack]:
        """The way back ends at the shifted sum."""

    def traced_gelu(self, x: Tensor) -> tuple[Tensor, Pullback]:
        """The tanh GELU. It may overwrite x, and the way back its gradient."""

    def gated(self, x: Tensor, gelu: bool = False) -> Tensor:
        """The SiLU, or the tanh GELU, of the first half of each row of x [T, 2 W], times its second half."""

    def traced_gated(self, x: Tensor, gelu: bool = False) -> tuple[Tensor, Pullback]: ...

    def turned(self, qkv: Tensor, heads: Heads, target: Target | None) -> tuple[Tensor, ...]:
        """q, k and v [T, their heads, D] from a product's output. It also stores k and v, if given a target."""

    def traced_turned(self, qkv: Tensor, heads: Heads) -> tuple[tuple[Tensor, ...], Pullback]:
        """The way back takes the gradients of q, k and v side by side: [T, all heads, D]."""
