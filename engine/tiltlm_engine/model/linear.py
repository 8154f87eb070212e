"""Matrix products. The only module that reaches oneDNN, through `torch.ops.mkldnn`, which is not public API."""

import platform
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

PACKED_ROWS = 32  # the batch that a weight's layout is chosen for; it serves any other too


class Linear:
    """x @ weight.T + bias. On x86 the weight is packed once, and only that is kept."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = _packed(weight.contiguous()), bias

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        """[tokens, in] to [tokens, out], then GPT-2's tanh GELU if asked."""
        return product(x, self._weight, self._bias, gelu)

    def back(self, grad: Tensor) -> Tensor:
        """grad @ weight, from float32 to float32."""
        dtype = self._weight.dtype
        if dtype != torch.float16:
            return product(grad.to(dtype), self._transposed).float()
        scale = grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # gradients lie below float16's range
        return product((grad / scale).to(dtype), self._transposed) * scale

    @cached_property
    def _transposed(self) -> Tensor:
        """A packed weight serves one direction, so the first gradient costs a second copy."""
        return _packed(self._weight.to_dense().T.contiguous()) if self._weight.is_mkldnn else self._weight.T


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_ROWS) if _can_pack(weight) else weight


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(
            x, weight, bias, *(("gelu", [], "tanh") if gelu else ("none", [], ""))
        )
    return F.gelu(F.linear(x, weight, bias), approximate="tanh") if gelu else F.linear(x, weight, bias)


def cpu_has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 natively, rather than by emulation."""
    return _has_onednn() and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and _has_onednn()):
        return False
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
