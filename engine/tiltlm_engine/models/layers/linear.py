"""The linear layer, and the transposed weights that its backward pass needs."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.layers import Backward
from tiltlm_kernels.matmul import Weight, linear, transpose_weight


class TransposeCache:
    def __init__(self) -> None:
        self._max_bytes, self._warned = math.inf, False
        self._transposes: dict[int, Weight] = {}  # transposed weights cached for backward passes, by the weight's id
        self._sizes: dict[int, int] = {}  # bytes of every one asked for, kept or not; on a CPU each is a copy

    @property
    def nbytes(self) -> int:
        return sum(self._sizes[key] for key in list(self._transposes))  # a copy, as another thread may add to it

    @property
    def bytes_wanted(self) -> int:
        """The bytes that it would take to cache every transposed weight that a backward pass has asked for."""
        return sum(list(self._sizes.values()))

    def get(self, weight: Any) -> Weight:
        """Returns the transposed weight for a backward pass, and caches it if it fits the memory budget."""
        if (copy := self._transposes.get(id(weight))) is None:
            copy = transpose_weight(weight)
            is_view = weight.ndim == 2 and not weight.is_mkldnn if isinstance(copy, Tensor) else copy.transposed
            self._sizes[id(weight)] = size = 0 if is_view else copy.nbytes
            if self.nbytes + size <= self._max_bytes:
                self._transposes[id(weight)] = copy
        return copy

    def limit_to(self, nbytes: int) -> None:
        """Sets the budget, evicts copies beyond it, and warns once if not all of them fit."""
        self._max_bytes = nbytes
        if (shortfall := self.bytes_wanted - nbytes) > 0:
            while self.nbytes > nbytes:
                self._transposes.popitem()
            if not self._warned:
                self._warned, message = True, "PPLM runs slowly, as its transposed weights need %s more cache_memory"
                logging.getLogger("tiltlm").warning(message, f"{shortfall:,} bytes")


@dataclass
class Linear:
    """x @ weight.T + bias, with the weight packed or quantised."""

    weight: Any  # or, until the first call, a function that quantises it with that call's input for calibration
    bias: Tensor | None
    dtype: torch.dtype
    transpose_cache: TransposeCache
    grad_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        self._awaits_quantising = callable(self.weight)  # a function that quantises it, given the first input

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        """Applies the layer, followed by a fused tanh GELU if `gelu` is set."""
        if self._awaits_quantising:  # `weight` is still a function, which quantises with `x` as calibration data
            self.weight, self._awaits_quantising = self.weight(x), False
        return linear(x, self.weight, self.bias, gelu)

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        return self(x), self.backward

    def backward(self, grad: Tensor) -> Tensor:
        """grad @ weight, in `grad_dtype`."""
        weight = self.transpose_cache.get(self.weight)
        if self.dtype != torch.float16:
            return linear(grad.to(self.dtype), weight, out_f32=self.grad_dtype == torch.float32)
        scale = grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # gradients underflow in float16
        return linear((grad / scale).to(self.dtype), weight) * scale
