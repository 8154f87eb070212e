"""A layer's weight and bias, and the way back through them."""

from collections.abc import Callable

import torch
from torch import Tensor

from tiltlm_engine.models.transposes import TransposeCache
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.matmul import Weight, packed, product


class Linear:
    """x @ weight.T + bias. On x86 the weight is packed once, and only that is kept."""

    def __init__(
        self,
        weight: Weight,
        bias: Tensor | None,
        dtype: torch.dtype | None = None,
        pages: HugePages | None = None,
        transposes: TransposeCache | None = None,
    ) -> None:
        """`dtype` is that of x, which a quantised weight does not tell."""
        self._weight = packed(weight, pages) if isinstance(weight, Tensor) else weight
        self._dtype = weight.dtype if isinstance(weight, Tensor) else dtype
        self._bias = bias if bias is None else bias.to(self._dtype).contiguous()
        self._transposes = transposes or TransposeCache()

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        """[tokens, in] to [tokens, out], then GPT-2's tanh GELU if asked."""
        return product(x, self._weight, self._bias, gelu)

    def back(self, grad: Tensor, wanted: torch.dtype = torch.float32) -> Tensor:
        """grad @ weight, in float32 or, if that is `wanted`, in bfloat16."""
        dtype, weight = self._dtype, self._transposes.get(self._weight)
        if dtype != torch.float16:
            return product(grad.to(dtype), weight, wide=wanted == torch.float32)
        scale = grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # gradients lie below float16's range
        return product((grad / scale).to(dtype), weight) * scale


class UnreadLinear(Linear):
    """Its weight is read and rounded when it gets its first inputs, which tell where the weight must be exact."""

    def __init__(
        self,
        rounded_for: Callable[[Tensor], Weight],
        bias: Tensor | None,
        dtype: torch.dtype,
        transposes: TransposeCache | None = None,
    ) -> None:
        self._rounded_for: Callable[[Tensor], Weight] | None = rounded_for
        self._bias, self._dtype = bias if bias is None else bias.to(dtype).contiguous(), dtype
        self._transposes = transposes or TransposeCache()

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        if self._rounded_for:
            self._weight, self._rounded_for = self._rounded_for(x), None
        return product(x, self._weight, self._bias, gelu)
