"""The Gated DeltaNet mixer of Qwen3.5, between its two projections.

`in_torch` and `in_triton` each have `gated_delta(x, params, cache, metadata)`. x is [T, >= 2 Hk Dk + 2 Hv Dv + 2 Hv],
with adjacent columns q, k, v, z, b and a, in float32, bfloat16 or float16. The result is [T, Hv Dv], in x's dtype.
Each key head serves Hv / Hk consecutive value heads. For one token and value head, in float32:

    q, k, v = silu(causal convolution of q, k, v)
    q, k = l2norm(q) / sqrt(Dk), l2norm(k)
    S = exp(-exp(A_log) * softplus(a + dt_bias)) * S
    S = S + outer(k, sigmoid(b) * (v - k @ S))
    out = rms_norm(q @ S) * norm_weight * silu(z)

`in_torch` also takes no cache, for whole texts, and has `gated_delta_vjp` for that case.
"""

from typing import NamedTuple

from torch import Tensor

L2_EPS = 1e-6  # added to the squared norms of q and k


class GatedDeltaParams(NamedTuple):
    """One layer's parameters. The tensors are contiguous float32."""

    conv_weight: Tensor  # from `pack_conv_weight`
    A_log: Tensor  # [Hv]
    dt_bias: Tensor  # [Hv]
    norm_weight: Tensor  # [Dv]
    eps: float
    num_k_heads: int
    num_v_heads: int
    k_dim: int
    v_dim: int


class RecurrentCache(NamedTuple):
    """One layer's states. A state that was never written may hold anything."""

    states: Tensor  # [N, >= state_size] float32, contiguous
    indices: Tensor  # [rows, Hv] int64, with any row stride: each value head's row of `states`


class RecurrentMetadata(NamedTuple):
    """The layout of one forward pass's T tokens. All tensors are contiguous int64.

    A decode token takes one step on its row's state, which at position 0 is zeros. In Triton a padding token, at
    position -1, touches no state. Segments cover the other tokens. A segment starts from its source row's state (-1:
    zeros), runs its tokens, and writes the state to its target row (-1: nowhere), so one of length 0 is a copy.
    The decode tokens run first, and then the tensors of `segments` in order. Within one tensor, no segment reads or
    writes a row that another writes.
    """

    rows: Tensor  # [T]: each token's row of `indices`. Only those of decode tokens are read
    positions: Tensor  # [T], likewise
    num_decodes: int  # leading tokens that are in no segment
    segments: list[Tensor]  # each [n, 4]: first token, length, source row, target row
    updates_state: bool = True  # if not, decode tokens only read their states, and several may share a row


def pack_conv_weight(weight: Tensor) -> Tensor:
    """Turns a convolution's [channels, W] or [channels, 1, W] into float32 [W, channels]."""
    return weight.flatten(1).T.float().contiguous()


def state_size(params: GatedDeltaParams) -> int:
    """The floats of one value head's state: S [Dk, Dv], then the convolution's last inputs [W - 1, 2 Dk + Dv].

    Value heads that share a key head each keep a copy of its inputs, so no head reads what another writes.
    """
    return params.k_dim * params.v_dim + (len(params.conv_weight) - 1) * (2 * params.k_dim + params.v_dim)
