"""A layer's weight and bias, and how a model's parameters reach the engine's device and precision, one at a time."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PagedCache
from tiltlm_engine.kv_cache.pool import PagePool
from tiltlm_engine.models.unread import read
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.layers import Form, Pullback
from tiltlm_kernels.matmul import Weight, packed, product, transposed
from tiltlm_kernels.quantised.rounding import quantise

BITS = {"int8": 8, "int4": 4}


class Linear:
    """x @ weight.T + bias. On x86 the weight is packed once, and only that is kept."""

    def __init__(
        self,
        weight: Weight | Callable[[Tensor], Weight],
        bias: Tensor | None,
        place: "Placing",
        grad_dtype: torch.dtype = torch.float32,
    ) -> None:
        """A function in place of the weight quantises it for the first x, which tells where it must be exact."""
        self._weight: Any = packed(weight, place.pages) if isinstance(weight, Tensor) else weight
        self._bias = bias if bias is None else bias.to(place.dtype).contiguous()
        self._is_lazy, self._place, self._grad_dtype = callable(weight), place, grad_dtype

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        """[tokens, in] to [tokens, out], then GPT-2's tanh GELU if asked."""
        if self._is_lazy:
            self._weight, self._is_lazy = self._weight(x), False
        return product(x, self._weight, self._bias, gelu)

    def traced(self, x: Tensor) -> tuple[Tensor, Pullback]:
        return self(x), self.back

    def back(self, grad: Tensor) -> Tensor:
        """grad @ weight, in `grad_dtype`: float32 or bfloat16."""
        dtype, weight = self._place.dtype, self._place.transposes.get(self._weight)
        if dtype != torch.float16:
            return product(grad.to(dtype), weight, wide=self._grad_dtype == torch.float32)
        scale = grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # gradients lie below float16's range
        return product((grad / scale).to(dtype), weight) * scale


class TransposeCache:
    """The transposed weights that a backward pass reads, kept within the memory budget.

    On a CPU a packed weight's transpose is a copy. One that the budget has no room for is made at each use.
    """

    def __init__(self, budget: int | None = None) -> None:
        """`budget` is the bytes that the copies and the KV cache may take together."""
        self._budget, self._room, self._warned = budget, budget or math.inf, False
        self._kept: dict[int, Weight] = {}  # by the weight's id
        self._sizes: dict[int, int] = {}  # of every copy that was asked for, kept or not

    @property
    def nbytes(self) -> int:
        return sum(self._sizes[key] for key in list(self._kept))  # a list, since training may run beside a step

    def get(self, weight: Weight) -> Weight:
        if (copy := self._kept.get(id(weight))) is None:
            copy = transposed(weight)
            self._sizes[id(weight)] = size = 0 if _is_view(copy, weight) else copy.nbytes
            if self.nbytes + size <= self._room:
                self._kept[id(weight)] = copy
        return copy

    def fit(self, cache: PagedCache, pool: PagePool, used: int) -> None:
        """Running sequences, which take `used` bytes, have the first claim, then the copies, then cached prefixes."""
        if not (self._budget and cache.keys.is_cpu):
            return
        free, wanted = self._budget - used, sum(list(self._sizes.values()))
        cache.release(pool.evict(keep=max(free - wanted, 0) // cache.page_bytes))
        self._room = free - pool.free_resident * cache.page_bytes
        if wanted > free:
            while self.nbytes > free:
                self._kept.popitem()
            if not self._warned:
                self._warned, message = True, "PPLM runs slowly, as its transposed weights need %s more cache_memory"
                logging.getLogger("tiltlm").warning(message, f"{wanted - free:,} bytes")


def _is_view(copy: Weight, weight: Weight) -> bool:
    if isinstance(copy, Tensor) and isinstance(weight, Tensor):
        return weight.ndim == 2 and not weight.is_mkldnn
    return not isinstance(copy, Tensor) and copy.transposed


@dataclass(frozen=True)
class Placing:
    device: torch.device
    dtype: torch.dtype
    backend: str = "torch"
    bits: int | None = None  # of the layers' matrices, if they are quantised
    transposes: TransposeCache = field(default_factory=TransposeCache)
    pages: HugePages | None = None

    @property
    def form(self) -> Form:
        return load_backend(self.backend, self.device, "layers")

    def __call__(self, parameter: Tensor) -> Tensor:
        return read(parameter).to(self.device, self.dtype)

    def embedding(self, parameter: Tensor) -> Tensor:
        """Only single rows of it are read, so beside quantised matrices it is kept in 16 bits."""
        if not self.bits:
            return self(parameter)
        return read(parameter).to(self.device, torch.bfloat16 if parameter.dtype == torch.bfloat16 else torch.float16)

    def linear(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        transposed: bool = False,
        change: Callable[[Tensor], Tensor] = lambda joined: joined,
    ) -> Linear:
        """One product for the outputs of all these layers. `change` may reorder or scale those, as rows."""
        given = [self(bias) for bias in biases if bias is not None]
        bias, bits = change(torch.cat(given)) if given else None, self.bits

        def joined() -> Tensor:
            parts = [read(weight).to(self.device) if bits else self(weight) for weight in weights]
            return change(torch.cat(parts) if parts[1:] else parts[0].T if transposed else parts[0])

        weight = (lambda seen: self.quantised(joined(), bits, seen)) if bits else joined()
        return Linear(weight, bias, self, self.form.gradient_dtype(self.dtype))

    def quantised(self, weight: Tensor, bits: int, *arguments: Any) -> Weight:
        assert self.pages
        return self.pages.keep(quantise(weight, bits, self.backend, *arguments))


def pack_products(model: Any) -> Any:
    """Gives a transformers model the engine's matrix products, which some CPUs run several times as fast.

    It alters the model, so it is only for our own. Layers keep their weights, which some models read.
    """
    from transformers.pytorch_utils import Conv1D

    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D) and module.weight.is_cpu:
            weight = module.weight.T if type(module) is Conv1D else module.weight
            linear = Linear(weight.detach(), module.bias, Placing(weight.device, weight.dtype))

            def forward(x: Tensor, linear: Linear = linear) -> Tensor:
                return linear(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])

            module.forward = forward
    return model
