"""Matmuls with quantised weights without Triton: in C where that is supported, and otherwise in torch operations."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels import cpu, native
from tiltlm_kernels.backends import cdiv
from tiltlm_kernels.quantised import PANEL, QuantisedWeight, runs_in_c
from tiltlm_kernels.quantised.quantiser import dequantise, panel_chunks, quantise

ISAS = "plain", "avx2", "avx-vnni", "avx512", "avx512-vnni", "amx"  # instruction sets, the best last
LINE_BYTES, GROUP_BYTES = 64, 8  # a row of x in 8 bits is whole cache lines, and a scale and a sum for each group
TILE_ROWS = 16  # the most that a microkernel takes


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


@functools.cache
def supported_isas() -> list[str]:
    """Returns the instruction sets that the C matmul can use on this CPU, the best last."""
    return cpu.usable_isas(ISAS, _amx_is_right)


def input_row_bytes(weight: QuantisedWeight) -> int:
    return cdiv(weight.inputs, LINE_BYTES) * LINE_BYTES + weight.scales.shape[1] * GROUP_BYTES


def input_buffer(num_rows: int, weight: QuantisedWeight) -> Tensor:
    """Returns room for rows of x in 8 bits. AMX reads a whole tile's rows, even past the last."""
    return torch.empty(num_rows * input_row_bytes(weight) + TILE_ROWS * LINE_BYTES, dtype=torch.int8, device="cpu")


def native_linear(
    x: Tensor, weight: QuantisedWeight, bias: Tensor | None, gelu: bool, out_f32: bool, isa: str | None = None
) -> Tensor:
    """Runs the matmul in C, which also quantises x. `isa` defaults to the best that this CPU has."""
    if isa and isa not in cpu.available_isas():
        raise ValueError(f"this CPU has {', '.join(cpu.available_isas())}, and not {isa}")
    out = x.new_empty(len(x), weight.outputs, dtype=torch.float32 if out_f32 else x.dtype)
    tensors = [
        x.contiguous(),
        weight.values,
        weight.scales,
        weight.zero_points,
        weight.input_scales,
        bias,
        out,
        input_buffer(len(x), weight),
    ]
    sizes = [*x.shape, weight.outputs, weight.bits, weight.group_size]
    native.call("matmul_quantised", tensors, [*sizes, gelu, out_f32, ISAS.index(isa or supported_isas()[-1])])
    return out


def _amx_is_right() -> bool:
    """Whether AMX gives the same bits as AVX-512, for a whole tile and a part of one, in every format."""
    x, weight = (torch.arange(75 * 1280, device="cpu") ** 2 % 997 / 500 - 1).float().view(75, 1280).split([27, 48])
    return all(
        torch.equal(*(native_linear(x, quantised, None, False, False, isa) for isa in ("amx", "avx512-vnni")))
        for quantised in (quantise(weight, bits, "torch", samples) for bits in (8, 6, 4) for samples in (None, x))
    )
