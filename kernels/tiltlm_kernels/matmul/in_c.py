"""Matrix products in C, for bfloat16 on x86 with AVX-512. A row's result does not depend on the other rows."""

import torch
from torch import Tensor

from tiltlm_kernels import native

PANEL = 32  # outputs


def takes(weight: Tensor) -> bool:
    """`weight` is [outputs, inputs]. A CPU with AMX is left to oneDNN, which uses those matrix units."""
    return (
        native.takes(weight)
        and hasattr(native.LIBRARY, "multiply")
        and weight.dtype == torch.bfloat16
        and len(weight) % PANEL == weight.shape[1] % 2 == 0
        and torch.cpu._is_avx512_bf16_supported()
        and not torch.cpu._is_amx_tile_supported()
    )


def to_panels(weight: Tensor) -> Tensor:
    """[outputs / 32, inputs / 2, 32, 2]: the order in which a product reads it."""
    return weight.reshape(len(weight) // PANEL, PANEL, -1, 2).transpose(1, 2).contiguous()


def from_panels(panels: Tensor) -> Tensor:
    return panels.transpose(1, 2).reshape(len(panels) * PANEL, -1)


def product(x: Tensor, panels: Tensor, bias: Tensor | None, gelu: bool, wide: bool) -> Tensor:
    """x @ weight.T + bias, then the tanh GELU if asked. `wide` gives the sums in float32."""
    (rows, inputs), (count, pairs, _, _) = x.shape, panels.shape
    if inputs != 2 * pairs or x.dtype != torch.bfloat16:
        raise ValueError(f"x must be bfloat16 of width {2 * pairs}, not {x.dtype} of width {inputs}")
    out = torch.empty(rows, count * PANEL, dtype=torch.float32 if wide else x.dtype, device=x.device)
    native.call("multiply", [x.contiguous(), panels, bias, out], [rows, pairs, count * PANEL, gelu, wide])
    return out
