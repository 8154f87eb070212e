"""Products with quantised weights: in C where that takes them, and otherwise in torch, a stretch of rows at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.quantised import PANEL, Quantised, in_c
from tiltlm_kernels.quantised.rounding import restored, stretches


def linear(x: Tensor, weight: Quantised, bias: Tensor | None, gelu: bool, wide: bool) -> Tensor:
    if in_c.takes(x) and not weight.transposed:
        return in_c.linear(x, weight, bias, gelu, wide)
    inputs, stored = x.float(), weight.T if weight.transposed else weight
    parts = stretches(len(stored.values), stored.inputs, x.is_cpu)
    if weight.transposed:
        out = inputs.new_zeros(len(x), weight.outputs)
        for part in parts:
            out.addmm_(inputs[:, part.start * PANEL : part.stop * PANEL], restored(stored, part))
    else:
        out = torch.cat([F.linear(inputs, restored(stored, part)) for part in parts], 1)
    out = out if bias is None else out.add_(bias)
    out = F.gelu(out, approximate="tanh") if gelu else out
    return out if wide else out.to(x.dtype)
