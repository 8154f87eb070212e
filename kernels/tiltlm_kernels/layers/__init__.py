"""A decoder layer's norms, activations and RoPE. Each `_vjp` function also returns a backward pass to its input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tiltlm_kernels import native

READING_SCALE = 2.0**20
NO_LAYER = -2
Backward = Callable[[Tensor], Tensor]  # maps the output's gradient to the input's
# Takes the norm output's gradient and the float32 residual's. Returns their sum, in float32 and in `gradient_dtype`.
NormBackward = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class Norm(NamedTuple):
    """A norm over the last dimension: LayerNorm if it has a bias, and otherwise RMSNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Rope:
    angles: Tensor  # [T, 1, D / 2] float32
    scale: Tensor | None  # [D / 2] float32: multiplies cos and sin, as YaRN's attention factor does
    dtype: torch.dtype  # the model's

    @cached_property
    def cos_sin(self) -> list[Tensor]:
        """The scaled cos and sin of the angles, computed once for all layers."""
        return [x if self.scale is None else x.mul_(self.scale) for x in (self.angles.cos(), self.angles.sin())]

    @cached_property
    def full_cos_sin(self) -> list[Tensor]:
        """`cos_sin` for a whole head, each [T, 1, D]. The first half of sin is negated, for `rotate_half`."""
        if native.supports(like := self.angles.new_empty(0, dtype=self.dtype)):  # one call in place of seven
            rows, _, half_dim = self.angles.shape
            tables = list(like.new_empty(2, rows, 1, 2 * half_dim))
            native.call("rope_cos_sin", [*tables, self.angles.contiguous(), self.scale], [rows, half_dim])
            return tables
        cos, sin = self.cos_sin
        return [torch.cat(halves, 2).to(self.dtype) for halves in ((cos, cos), (-sin, sin))]


def rope_angles(positions: Tensor, inv_freq: Tensor) -> Tensor:
    """Returns `Rope.angles`. In C it spares a tape a call into torch, whose code the weights have evicted."""
    if not (native.supports(inv_freq) and inv_freq.dtype == torch.float32):
        return positions[:, None, None] * inv_freq
    angles = inv_freq.new_empty(len(positions), 1, len(inv_freq))
    native.call("rope_angles", [angles, positions.contiguous(), inv_freq.contiguous()], [len(positions), len(inv_freq)])
    return angles


class QKVLayout(NamedTuple):
    """The heads of a fused QKV projection, and what is applied to q and k: first RMSNorm, and then RoPE."""

    num_heads: list[int]  # of q, k and v
    head_dim: int
    qk_norms: tuple[Norm, Norm] | None
    rope: Rope | None

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Splits a fused QKV projection's output into views q, k and v, each [T, its heads, head_dim]."""
        return qkv.view(qkv.shape[0], -1, self.head_dim).split_with_sizes(self.num_heads, 1)


class KVWrite(NamedTuple):
    """Where each token's key and value are stored, in one layer's KV blocks."""

    keys: Tensor  # [blocks, kv heads, D, block size]
    values: Tensor  # [blocks, kv heads, block size, D]
    slot_mapping: Tensor  # [T] int64: block * block size + offset, or -1 to skip the token


class Conditions(NamedTuple):
    """When each steering term acts. A term may have a probe, which reads r = d · h at one layer, before any steering.

    A probe's value is its last r or, if it pools, the mean r over the pooled positions so far. The term acts where that
    lies between two bounds, so it acts nowhere while the value is NaN. Layers below the probe's see the token before's.
    A pass may have several of a slot's tokens, unless a probe's value at one of them depends on its r at another.
    """

    # [slots, K, 8] float32: the position at which the term ends; the probe's row of `directions`, and its layer or -1;
    # `read_from`, the first position whose r is kept; the pooled positions' start and end; and the two bounds.
    settings: Tensor
    # [slots, K, 2] int64: the pooled r, times READING_SCALE so that their order is immaterial, and their count
    sums: Tensor
    readings: Tensor  # [slots, K, 2] float32: the last r that was kept, and the value then
    layer: int  # whose output h is. With NO_LAYER no probe reads, as for draft tokens


class SteeringArgs(NamedTuple):
    """The steering vectors for a decoder layer's output h. All terms are computed from the same h, and summed.

    A term adds `strength * d`, or if it ablates `-strength * (d · h) * d`, to the tokens from its first position on.
    """

    directions: Tensor  # [vectors, H] float32, with any row stride
    terms: Tensor  # [slots, K, 4] float32: a row of `directions`, the strength, the first position, and 1 to ablate
    num_terms: int  # how many of a slot's terms are read. One with a strength of 0 does nothing
    slots: Tensor  # [T] int64
    positions: Tensor  # [T] int64
    conditions: Conditions | None = None


class LayerOps(Protocol):
    """What `in_torch` and `in_triton` both implement. In Triton each function or backward pass is one launch."""

    def gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype in which this backend passes gradients from one matmul to the next, for a `dtype` model."""

    def add_norm(
        self, x: Tensor, branch: Tensor | None, norm: Norm, steering: SteeringArgs | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the residual x + branch, plus any steering vectors (these need a branch), and its LayerNorm/RMSNorm.

        It may overwrite x.
        """

    def add_norm_vjp(
        self, x: Tensor, branch: Tensor | None, norm: Norm, steering: SteeringArgs | None = None
    ) -> tuple[Tensor, Tensor, NormBackward]:
        """Returns the residual x + branch after steering, its norm, and a backward pass from the norm to that sum."""

    def gelu_vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        """Returns the tanh GELU and its backward pass. They may overwrite x and the gradient."""

    def gated_activation(self, x: Tensor, gelu: bool = False) -> Tensor:
        """Returns the SiLU, or the tanh GELU, of the first half of each row of x [T, 2 W], times its second half."""

    def gated_activation_vjp(self, x: Tensor, gelu: bool = False) -> tuple[Tensor, Backward]:
        """Returns SwiGLU or GeGLU of x [T, 2 W], and a function from the output's gradient to x's."""

    def apply_rope(self, qkv: Tensor, layout: QKVLayout, kv_write: KVWrite | None) -> tuple[Tensor, ...]:
        """Returns q, k and v [T, their heads, D] after the QK norms and RoPE. With `kv_write` it stores k and v."""

    def apply_rope_vjp(self, qkv: Tensor, layout: QKVLayout) -> tuple[tuple[Tensor, ...], Backward]:
        """Returns (q, k, v) after the QK norms and RoPE, and a backward pass from their joined gradients to qkv's."""
