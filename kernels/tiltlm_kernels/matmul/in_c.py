"""Matmuls in C: float32 in float32.c, and bfloat16 on x86 with AVX-512 in bfloat16.c.

A row's result does not depend on the other rows. One row in float32 runs nearly twice as fast as in oneDNN.
"""

import torch
from torch import Tensor

from tiltlm_kernels import cpu, native

F32_PANEL, BF16_PANEL = 16, 32  # outputs that are packed together, in float32 and in bfloat16
ISAS = "plain", "avx2", "avx512"  # the float32 kernel's instruction sets
BEST_ISA = max((ISAS.index(name) for name in cpu.available_isas() if name in ISAS), default=0)
SMALL_WEIGHT = 1 << 16  # elements. Up to this, oneDNN's setup takes longer than the whole matmul in plain C


def can_multiply(weight: Tensor) -> bool:
    """Whether C can multiply by `weight` [outputs, inputs] on this CPU. Outputs are packed in whole panels."""
    if not native.supports(weight):
        return False
    if weight.dtype == torch.float32:
        return len(weight) % F32_PANEL == 0
    return (
        hasattr(native.LIBRARY, "matmul_bf16")
        and len(weight) % BF16_PANEL == weight.shape[1] % 2 == 0
        and torch.cpu._is_avx512_bf16_supported()
    )


def supports(weight: Tensor) -> bool:
    """Whether C can multiply by `weight`, and is the fastest. Without AVX2 it wins only if the weight is small."""
    if weight.dtype == torch.float32:
        return can_multiply(weight) and (BEST_ISA > 0 or weight.numel() <= SMALL_WEIGHT)
    return can_multiply(weight) and not torch.cpu._is_amx_tile_supported()  # with AMX, bfloat16 is left to oneDNN


def pack(weight: Tensor) -> Tensor:
    """Returns a view of the weight as panels (groups of outputs), in the kernel's order. It must be made contiguous."""
    if weight.dtype == torch.float32:
        return weight.unflatten(0, (-1, F32_PANEL)).transpose(1, 2)  # [panels, inputs, 16]
    return weight.unflatten(0, (-1, BF16_PANEL)).unflatten(2, (-1, 2)).transpose(1, 2)  # [panels, inputs / 2, 32, 2]


def unpack(panels: Tensor) -> Tensor:
    """Restores the plain [outputs, inputs] matrix from the kernel's packed layout, which groups output rows."""
    return panels.transpose(1, 2).reshape(len(panels) * panels.shape[2], -1)


def linear(x: Tensor, panels: Tensor, bias: Tensor | None, gelu: bool, out_f32: bool, isa: int = BEST_ISA) -> Tensor:
    """Returns x @ weight.T + bias for a weight that `pack` made into `panels`. `gelu` fuses the tanh GELU after it."""
    (rows, inputs), outputs = x.shape, panels.shape[0] * panels.shape[2]
    if inputs * outputs != panels.numel() or x.dtype != panels.dtype:
        width = panels.numel() // outputs
        raise ValueError(f"x must be {panels.dtype} of width {width}, not {x.dtype} of width {inputs}")
    out = x.new_empty(rows, outputs, dtype=torch.float32 if out_f32 else x.dtype)
    if x.dtype == torch.float32:
        native.call("matmul_f32", [x.contiguous(), panels, bias, out], [rows, inputs, outputs, gelu, isa])
    else:
        native.call("matmul_bf16", [x.contiguous(), panels, bias, out], [rows, inputs // 2, outputs, gelu, out_f32])
    return out
