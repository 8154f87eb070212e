"""A mixture of experts: routing, grouped products and the weighted sum.

Each of T tokens goes to K of E experts, which gives T * K rows. The rows are sorted by expert, and then by token, so
that each expert multiplies one range of them. All experts' weights are one matrix [E * outputs, inputs], in any of the
formats of `matmul` but oneDNN's.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tiltlm_kernels.matmul import Weight
from tiltlm_kernels.quantised import QuantisedWeight

ALIGNMENT = 32  # an expert's outputs are a multiple of this, so that no format's panel spans two experts


class Activation(NamedTuple):
    """gate * sigmoid(alpha * gate) * up, which by default is SwiGLU."""

    gelu: bool = False  # the tanh GELU of the gate, times up
    alpha: float = 1.0
    limit: float = 0.0  # if set, gpt-oss's form: the gate is at most this, and up is clamped to within it, plus 1


class Routing(NamedTuple):
    weights: Tensor  # [T, K] float32
    experts: Tensor  # [T, K] int32, the likeliest first
    rows: Tensor  # [T, K] int32: where each lies among the sorted rows
    tokens: Tensor  # [T * K] int32: each sorted row's token
    starts: Tensor  # [E + 1] int32: each expert's first row

    @classmethod
    def empty(cls, logits: Tensor, num_experts: int, top_k: int) -> "Routing":
        """Allocates the routing of these logits, after checking that it can be made."""
        if not 0 < top_k <= num_experts <= logits.shape[1]:
            raise ValueError(f"cannot take {top_k} of {num_experts} experts by {logits.shape[1]} logits")
        shapes = (len(logits), top_k), (len(logits), top_k), (len(logits) * top_k,), (num_experts + 1,)
        weights = logits.new_empty(shapes[0], dtype=torch.float32)
        return cls(weights, *(logits.new_empty(shape, dtype=torch.int32) for shape in shapes))


class MoEOps(Protocol):
    """What `in_torch` and `in_triton` both implement."""

    def route(self, logits: Tensor, num_experts: int, top_k: int, renormalise: bool, scales: Tensor | None) -> Routing:
        """Takes the top k of a float32 softmax over the first E columns of `logits`. Ties go to the lower expert.

        `renormalise` makes a token's weights sum to 1, and then `scales` [E] float32 multiplies them. A token with a
        NaN logit gets K experts like any other, and weights of NaN.
        """

    def grouped_linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        starts: Tensor,
        tokens: Tensor | None = None,
        transposed: bool = False,
    ) -> Tensor:
        """Returns each sorted row @ its expert's weight.T + its expert's `bias` [E, outputs], in x's dtype.

        Row i is x[tokens[i]], or without `tokens` x[i]. `transposed` gives row @ weight, for the backward pass. It
        makes no copy of the whole weight, x may be float32 whatever the weight is, and x may lack the last columns.
        """

    def activate(self, gate_up: Tensor, activation: Activation, grad: Tensor | None = None) -> Tensor:
        """Returns the activation [rows, I] of `gate_up` [rows, 2 I]. Given that output's `grad`, returns gate_up's."""

    def weighted_sum(
        self, y: Tensor, routing: Routing, width: int, shared: Tensor | None = None, gates: Tensor | None = None
    ) -> Tensor:
        """Returns [T, width]: the sum of each token's rows of y [T * K, >= width], times their weights.

        `shared` [T, width] is added too, times the sigmoid of `gates` [T], which may have any stride.
        """


def expert_shape(weight: Weight, num_experts: int, x: Tensor, transposed: bool) -> tuple[int, int]:
    """Returns one expert's outputs and inputs, after checking that `grouped_linear` can multiply x by it."""
    if isinstance(weight, QuantisedWeight):
        rows, inputs = weight.outputs, weight.inputs
    else:
        rows = len(weight) * (weight.shape[2] if weight.ndim > 2 else 1)  # the C kernels' layouts are in panels
        inputs = weight.numel() // rows
        if x.dtype != weight.dtype and not transposed:
            raise ValueError(f"x must be {weight.dtype}, not {x.dtype}")
    if rows % (num_experts * ALIGNMENT):
        raise ValueError(f"{rows} outputs are not a multiple of {ALIGNMENT} for each of {num_experts} experts")
    outputs = rows // num_experts
    if x.shape[1] > outputs if transposed else x.shape[1] != inputs:
        raise ValueError(f"x must have width {outputs if transposed else inputs}, not {x.shape[1]}")
    return outputs, inputs


def weight_tensors(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns a weight's values, scales, zero points and input scales. One that is not quantised has only the first."""
    if isinstance(weight, Tensor):
        return weight, None, None, None
    return weight.values, weight.scales, weight.zero_points, weight.input_scales
