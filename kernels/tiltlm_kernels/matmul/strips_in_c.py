"""Float32 products in C. At one row they read the weights nearly twice as fast as oneDNN's."""

import torch
from torch import Tensor

from tiltlm_kernels import native

STRIP = 16  # outputs
INSTRUCTIONS = "plain", "avx2", "avx512"
BEST = {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0)
SMALL_WEIGHT = 1 << 16  # numbers. A library takes longer to set up a product with one than even plain C takes to do it


def takes(weight: Tensor) -> bool:
    """`weight` is [outputs, inputs]."""
    fits = native.takes(weight) and weight.dtype == torch.float32 and len(weight) % STRIP == 0
    return fits and (BEST > 0 or weight.numel() <= SMALL_WEIGHT)


def to_strips(weight: Tensor) -> Tensor:
    """[outputs / 16, inputs, 16]: the order in which a product reads it. It must then be made contiguous."""
    return weight.reshape(len(weight) // STRIP, STRIP, -1).mT


def from_strips(strips: Tensor) -> Tensor:
    return strips.mT.flatten(0, 1)


def product(x: Tensor, strips: Tensor, bias: Tensor | None, gelu: bool, instructions: int = BEST) -> Tensor:
    """x @ weight.T + bias, then the tanh GELU if asked."""
    (rows, inputs), (count, wanted, _) = x.shape, strips.shape
    if inputs != wanted or x.dtype != torch.float32:
        raise ValueError(f"x must be float32 of width {wanted}, not {x.dtype} of width {inputs}")
    out = x.new_empty(rows, count * STRIP)
    native.call(
        "multiply_float", [x.contiguous(), strips, bias, out], [rows, inputs, count * STRIP, gelu, instructions]
    )
    return out
