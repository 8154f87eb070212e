"""A layer's weight and bias, and the way back through them."""

from functools import cached_property

import torch
from torch import Tensor

from tiltlm_kernels.matmul import packed, product, transposed


class Linear:
    """x @ weight.T + bias. On x86 the weight is packed once, and only that is kept."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = packed(weight), bias if bias is None else bias.to(weight.dtype).contiguous()

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        """[tokens, in] to [tokens, out], then GPT-2's tanh GELU if asked."""
        return product(x, self._weight, self._bias, gelu)

    def back(self, grad: Tensor, wanted: torch.dtype = torch.float32) -> Tensor:
        """grad @ weight, in float32 or, if that is `wanted`, in bfloat16."""
        dtype = self._weight.dtype
        if dtype != torch.float16:
            return product(grad.to(dtype), self._transposed, wide=wanted == torch.float32)
        scale = grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # gradients lie below float16's range
        return product((grad / scale).to(dtype), self._transposed) * scale

    @cached_property
    def _transposed(self) -> Tensor:
        return transposed(self._weight)
