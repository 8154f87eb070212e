"""Matmuls with quantised weights without Triton: in C where that is supported, and otherwise in torch operations."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.quantised import PANEL, QuantisedWeight
from tiltlm_kernels.quantised.quantiser import dequantise, panel_chunks

ISAS = "plain", "avx2", "avx-vnni", "avx512", "avx512-vnni"  # instruction sets, the best last
BLOCK_WORDS = 18  # of 32 bits: a block of quantised inputs, with its scale and its sum


def linear(x: Tensor, weight: QuantisedWeight, bias: Tensor | None, gelu: bool, out_f32: bool) -> Tensor:
    """Returns x @ weight.T + bias. Outside C, the weight is dequantised a few PANELs of rows at a time."""
    if runs_in_c(x) and not weight.transposed:
        return native_linear(x, weight, bias, gelu, out_f32)
    inputs, stored = x.float(), weight.T if weight.transposed else weight
    chunks = panel_chunks(len(stored.values), stored.inputs, x.is_cpu)
    if weight.transposed:
        out = inputs.new_zeros(len(x), weight.outputs)
        for chunk in chunks:
            out.addmm_(inputs[:, chunk.start * PANEL : chunk.stop * PANEL], dequantise(stored, chunk))
    else:
        out = torch.cat([F.linear(inputs, dequantise(stored, chunk)) for chunk in chunks], 1)
    out = out if bias is None else out.add_(bias)
    out = F.gelu(out, approximate="tanh") if gelu else out
    return out if out_f32 else out.to(x.dtype)


def runs_in_c(x: Tensor) -> bool:
    return native.supports(x) or (native.QUANTISED_LIBRARY is not None and x.is_cpu and x.dtype != torch.float16)


@functools.cache
def supported_isas() -> list[str]:
    """Returns the instruction sets that the C matmul can use on this CPU, the best last."""
    library = native.LIBRARY or native.QUANTISED_LIBRARY
    return [name for bit, name in enumerate(ISAS) if library and library.supported_isas() >> bit & 1]


def native_linear(
    x: Tensor, weight: QuantisedWeight, bias: Tensor | None, gelu: bool, out_f32: bool, isa: str | None = None
) -> Tensor:
    """Runs the matmul in C, which also quantises x. `isa` defaults to the best that this CPU has."""
    if isa and isa not in supported_isas():
        raise ValueError(f"this CPU has {', '.join(supported_isas())}, and not {isa}")
    out = x.new_empty(len(x), weight.outputs, dtype=torch.float32 if out_f32 else x.dtype)
    quantised_x = x.new_empty(len(x) * weight.values.shape[1] * BLOCK_WORDS, dtype=torch.int32)
    tensors = [x.contiguous(), weight.values, weight.scales, weight.zero_points, bias, out, quantised_x]
    isa_index = ISAS.index(isa or supported_isas()[-1])
    native.call("matmul_quantised", tensors, [*x.shape, weight.outputs, gelu, out_f32, isa_index])
    return out
