"""Matrix products: in our C, in oneDNN or in torch. Only this module uses `torch.ops.mkldnn`, which is not public."""

import platform
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from tiltlm_kernels import native_product

PACKED_ROWS = 32  # the batch that a weight's layout is chosen for; it serves any other too


class Linear:
    """x @ weight.T + bias. On x86 the weight is packed once, and only that is kept."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = _packed(weight), bias if bias is None else bias.to(weight.dtype).contiguous()

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        """[tokens, in] to [tokens, out], then GPT-2's tanh GELU if asked."""
        return product(x, self._weight, self._bias, gelu)

    def back(self, grad: Tensor) -> Tensor:
        """grad @ weight, from float32 to float32."""
        dtype = self._weight.dtype
        if dtype != torch.float16:
            return product(grad.to(dtype), self._transposed, wide=True)
        scale = grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # gradients lie below float16's range
        return product((grad / scale).to(dtype), self._transposed) * scale

    @cached_property
    def _transposed(self) -> Tensor:
        """A packed weight serves one direction, so the first gradient costs a second copy."""
        if _in_panels(self._weight):
            return _packed(native_product.from_panels(self._weight).T)
        return _packed(self._weight.to_dense().T) if self._weight.is_mkldnn else self._weight.T


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False, wide: bool = False) -> Tensor:
    """`weight` is plain or packed. `wide` gives float32."""
    if has_torch_function((x,)):  # so that `tiltlm bench` sees each product
        return handle_torch_function(product, (x,), x, weight, bias, gelu, wide)
    if _in_panels(weight):
        return native_product.product(x, weight, bias, gelu, wide)
    if weight.is_mkldnn:
        out = torch.ops.mkldnn._linear_pointwise(x, weight, bias, *(("gelu", [], "tanh") if gelu else ("none", [], "")))
    else:
        out = F.gelu(F.linear(x, weight, bias), approximate="tanh") if gelu else F.linear(x, weight, bias)
    return out.float() if wide else out


def _packed(weight: Tensor) -> Tensor:
    if native_product.takes(weight):
        return native_product.to_panels(weight)
    weight = weight.contiguous()
    return torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_ROWS) if _can_pack(weight) else weight


def _in_panels(weight: Tensor) -> bool:
    return weight.ndim == 4


def cpu_has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 natively, rather than by emulation."""
    return _has_onednn() and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and _has_onednn()):
        return False
    return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
