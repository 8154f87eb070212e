"""What a layer does between its products. Each `traced_` form also gives the way back to its input."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.layers import in_c, in_torch

Pullback = Callable[[Tensor], Tensor]  # an output's gradient to the input's, both in float32


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last dimension: a layer norm with a bias, and an RMS norm without."""
    return (in_c if native.takes(x) else in_torch).norm(x, weight, bias, eps)


def traced_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Pullback]:
    if native.takes(x):
        return in_c.norm(x, weight, bias, eps), partial(in_c.norm_back, x, weight, bias, eps)
    return (
        in_torch.traced_rms_norm(x, weight, eps) if bias is None else in_torch.traced_layer_norm(x, weight, bias, eps)
    )


def traced_gelu(x: Tensor) -> tuple[Tensor, Pullback]:
    """The tanh GELU. It may overwrite x, and the way back its gradient."""
    return (in_c.gelu(x), partial(in_c.gelu_back, x)) if native.takes(x) else in_torch.traced_gelu(x)


def gated(x: Tensor) -> Tensor:
    """The SiLU of the first half of each row of x [T, 2 W], times its second half."""
    return (in_c if native.takes(x) else in_torch).gated(x)


def traced_gated(x: Tensor) -> tuple[Tensor, Pullback]:
    return in_torch.traced_gated(x)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [T, heads, D], and the others [T, 1, D]. The first half of `sin` is negated."""
    return (in_c if native.takes(x) else in_torch).rotated(x, cos, sin)
