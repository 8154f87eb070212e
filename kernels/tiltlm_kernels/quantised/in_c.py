"""Products with quantised weights in C, in the best instruction set that this CPU has."""

import functools

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.quantised import Quantised

INSTRUCTIONS = "plain", "avx2", "avx-vnni", "avx512", "avx512-vnni"  # the best last
BLOCK_WORDS = 18  # of 32 bits: a block of rounded inputs, with its scale and its sum


def takes(x: Tensor) -> bool:
    return native.takes(x) or (native.QUANTISED_ALONE is not None and x.is_cpu and x.dtype != torch.float16)


@functools.cache
def runnable() -> list[str]:
    library = native.LIBRARY or native.QUANTISED_ALONE
    return [name for place, name in enumerate(INSTRUCTIONS) if library and library.runnable_forms() >> place & 1]


def linear(
    x: Tensor, weight: Quantised, bias: Tensor | None, gelu: bool, wide: bool, instructions: str | None = None
) -> Tensor:
    if instructions and instructions not in runnable():
        raise ValueError(f"this CPU has {', '.join(runnable())}, and not {instructions}")
    out = x.new_empty(len(x), weight.outputs, dtype=torch.float32 if wide else x.dtype)
    rounded = x.new_empty(len(x) * weight.values.shape[1] * BLOCK_WORDS, dtype=torch.int32)
    tensors = [x.contiguous(), weight.values, weight.scales, weight.offsets, bias, out, rounded]
    form = INSTRUCTIONS.index(instructions or runnable()[-1])
    native.call("multiply_quantised", tensors, [*x.shape, weight.outputs, gelu, wide, form])
    return out
