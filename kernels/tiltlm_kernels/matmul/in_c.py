"""Matrix products in C: float32 in strips.c, and bfloat16 on x86 with AVX-512 in matmul.c.

A row's result does not depend on the other rows. One row in float32 runs nearly twice as fast as in oneDNN.
"""

import torch
from torch import Tensor

from tiltlm_kernels import native

STRIP, PANEL = 16, 32  # outputs that are packed together, in float32 and in bfloat16
INSTRUCTIONS = "plain", "avx2", "avx512"  # of the float32 product
BEST = {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0)
SMALL_WEIGHT = 1 << 16  # numbers. A library takes longer to set up a product with one than even plain C takes to do it


def takes(weight: Tensor) -> bool:
    """`weight` is [outputs, inputs]. On a CPU with AMX, bfloat16 is left to oneDNN, which uses those matrix units."""
    if not native.takes(weight):
        return False
    if weight.dtype == torch.float32:
        return len(weight) % STRIP == 0 and (BEST > 0 or weight.numel() <= SMALL_WEIGHT)
    return (
        hasattr(native.LIBRARY, "multiply")
        and len(weight) % PANEL == weight.shape[1] % 2 == 0
        and torch.cpu._is_avx512_bf16_supported()
        and not torch.cpu._is_amx_tile_supported()
    )


def pack(weight: Tensor) -> Tensor:
    """The weight in the order in which a product reads it. It must then be made contiguous."""
    if weight.dtype == torch.float32:
        return weight.reshape(len(weight) // STRIP, STRIP, -1).transpose(1, 2)  # [outputs / 16, inputs, 16]
    return weight.reshape(len(weight) // PANEL, PANEL, -1, 2).transpose(1, 2)  # [outputs / 32, inputs / 2, 32, 2]


def unpack(packed: Tensor) -> Tensor:
    return packed.transpose(1, 2).reshape(len(packed) * packed.shape[2], -1)


def linear(x: Tensor, packed: Tensor, bias: Tensor | None, gelu: bool, wide: bool, instructions: int = BEST) -> Tensor:
    """x @ weight.T + bias, then the tanh GELU if asked. `wide` gives the sums in float32."""
    (rows, inputs), outputs = x.shape, packed.shape[0] * packed.shape[2]
    if inputs * outputs != packed.numel() or x.dtype != packed.dtype:
        width = packed.numel() // outputs
        raise ValueError(f"x must be {packed.dtype} of width {width}, not {x.dtype} of width {inputs}")
    out = x.new_empty(rows, outputs, dtype=torch.float32 if wide else x.dtype)
    if x.dtype == torch.float32:
        native.call("multiply_float", [x.contiguous(), packed, bias, out], [rows, inputs, outputs, gelu, instructions])
    else:
        native.call("multiply", [x.contiguous(), packed, bias, out], [rows, inputs // 2, outputs, gelu, wide])
    return out
