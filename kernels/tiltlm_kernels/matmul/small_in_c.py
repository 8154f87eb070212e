"""Float32 products with a small weight, in C. A library takes longer to set one up than this takes to do it."""

import torch
from torch import Tensor

from tiltlm_kernels import native

STRIP = 16  # outputs


def takes(weight: Tensor) -> bool:
    """`weight` is [outputs, inputs]."""
    return native.takes(weight) and weight.dtype == torch.float32 and len(weight) % STRIP == 0


def to_strips(weight: Tensor) -> Tensor:
    """[outputs / 16, inputs, 16]: the order in which a product reads it."""
    return weight.reshape(len(weight) // STRIP, STRIP, -1).mT.contiguous()


def from_strips(strips: Tensor) -> Tensor:
    return strips.mT.flatten(0, 1)


def product(x: Tensor, strips: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    """x @ weight.T + bias, then the tanh GELU if asked."""
    (rows, inputs), (count, wanted, _) = x.shape, strips.shape
    if inputs != wanted or x.dtype != torch.float32:
        raise ValueError(f"x must be float32 of width {wanted}, not {x.dtype} of width {inputs}")
    out = x.new_empty(rows, count * STRIP)
    native.call("multiply_small", [x.contiguous(), strips, bias, out], [rows, inputs, count * STRIP, gelu])
    return out
