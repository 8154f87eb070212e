"""A layer's norms, activations and rotation in C. Weights are contiguous and of x's type; gradients are float32."""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.layers import Norm, Shift


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _by_row("norm", x, x.new_empty(x.shape), weight, bias, eps=eps)


def add_norm_(x: Tensor, added: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Adds to x, which is contiguous, and gives its norm."""
    return _by_row("add_norm", x, x.new_empty(x.shape), weight, bias, added.contiguous(), eps)


def add_shift_norm_(x: Tensor, added: Tensor, norm: Norm, shift: Shift) -> Tensor:
    out, (directions, terms, count, owners, positions) = x.new_empty(x.shape), shift
    tensors = [x, norm.weight, norm.bias, added.contiguous(), out, directions, terms, owners, positions]
    sizes = [*x.shape, directions.stride(0), terms.shape[1], count]
    native.call("add_shift_norm", tensors, sizes, norm.eps)
    return out


def norm_back(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, grad: Tensor) -> Tensor:
    return _by_row("norm_back", x, x.new_empty(x.shape, dtype=torch.float32), weight, bias, grad.contiguous(), eps)


def gelu(x: Tensor) -> Tensor:
    return _by_row("gelu", x, x.new_empty(x.shape))


def gelu_back(x: Tensor, grad: Tensor) -> Tensor:
    """Gives x's type, which the next product takes."""
    return _by_row("gelu_back", x, x.new_empty(x.shape), grad=grad.contiguous())


def gated(x: Tensor, gelu: bool = False) -> Tensor:
    return _by_row("gelu_gated" if gelu else "gated", x, x.new_empty(len(x), x.shape[1] // 2))


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (tokens, heads, dim), out = x.shape, x.new_empty(x.shape)
    x = x if x.stride()[1:] == (dim, 1) else x.contiguous()
    native.call("rotated", [x, cos, sin, None, out], [tokens, heads * dim, x.stride(0), dim], 0)
    return out


def _by_row(
    name: str,
    x: Tensor,
    out: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    grad: Tensor | None = None,
    eps: float = 0,
) -> Tensor:
    width = out.shape[-1]
    native.call(name, [x.contiguous(), weight, bias, grad, out], [out.numel() // width, width, x.shape[-1], 0], eps)
    return out
