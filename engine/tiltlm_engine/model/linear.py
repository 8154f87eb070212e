"""Matrix products. The only module that reaches oneDNN, through `torch.ops.mkldnn`, which is not public API."""

import platform
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]  # [tokens, in] -> [tokens, out]

PACKED_ROWS = 32  # the batch that a weight's layout is chosen for; it serves any other too


def make_linear(weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Linear:
    """x @ weight.T + bias, then GPT-2's tanh GELU if asked. On x86 the weight is packed once, and only that is kept."""
    weight = weight.contiguous()
    if not _can_pack(weight):
        return lambda x: F.gelu(F.linear(x, weight, bias), approximate="tanh") if gelu else F.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_ROWS)
    after: tuple[str, list[float], str] = ("gelu", [], "tanh") if gelu else ("none", [], "")
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, *after)


def cpu_has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 natively, rather than by emulation."""
    return _has_onednn() and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and _has_onednn()):
        return False
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
