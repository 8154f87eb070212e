"""A mixture of experts without Triton."""

from torch import Tensor

from tiltlm_kernels.matmul import Weight
from tiltlm_kernels.moe import Routing, torch_ops

route, activate = torch_ops.route, torch_ops.activate


def grouped_linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    starts: Tensor,
    tokens: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    return torch_ops.grouped_linear(x, weight, bias, starts, tokens, transposed)


def weighted_sum(
    y: Tensor, routing: Routing, width: int, shared: Tensor | None = None, gates: Tensor | None = None
) -> Tensor:
    return torch_ops.weighted_sum(y, routing, width, shared, gates)
