"""Turns named tensors from a weight source into the native model's layers, one tensor at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.layers.linear import Linear, TransposeCache
from tiltlm_engine.models.layers.lm_head import LMHead
from tiltlm_engine.models.loader.sharing import share_matrix
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.layers import LayerOps
from tiltlm_kernels.matmul import pack_weight
from tiltlm_kernels.quantised.quantiser import fits_int4, is_rotated, quantise

WeightSource = Mapping[str, Callable[[], Tensor]]  # for each name, a function that reads the tensor
CHUNK_ROWS = 4096  # of an embedding that are converted to float32 at a time


@dataclass(frozen=True)
class WeightLoader:
    source: WeightSource
    device: torch.device
    dtype: torch.dtype
    backend: str
    bits: int | None  # if the linear layers are quantised
    source_is_transposed: bool = False  # its matrices are [in, out]
    transpose_cache: TransposeCache = field(default_factory=TransposeCache)
    huge_pages: HugePages = field(default_factory=HugePages)
    keeps_int4: bool = False  # a matrix that 4 bits can hold as it is gets 4, whatever `bits` is
    # With `bits`: the matrices and embeddings by name, as the cache on disk had them or as they are made.
    quantised: dict[str, Any] = field(default_factory=dict)
    shared: Mapping[str, Tensor] = field(default_factory=dict)  # a loaded model's parameters that are read in place

    @property
    def ops(self) -> LayerOps:
        return load_backend(self.backend, self.device, "layers")

    def tensor(self, name: str) -> Tensor:
        return self.source[name]().to(self.device, self.dtype)

    def bias(self, module: str) -> Tensor | None:
        return self.tensor(f"{module}.bias") if f"{module}.bias" in self.source else None

    def embedding(self, name: str) -> Tensor:
        """Loads an embedding matrix in the model's dtype, or in 16 bits if the linear layers are quantised."""
        if not self.bits:
            return self.tensor(name)
        if name not in self.quantised:
            weight = self.source[name]()
            half = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float16
            self.quantised[name] = weight.to(self.device, half)
        return self.quantised[name]

    def read(self, name: str) -> Tensor:
        """Reads a part of a `matrix`. One that will be quantised keeps the dtype that it was stored in."""
        return self.source[name]().to(self.device, None if self.bits else self.dtype)

    def matrix(self, name: str, read: Callable[[], Tensor], is_qkv: bool = False) -> Any:
        """Packs the [outputs, inputs] matrix that `read` returns. `name` must be unique in the model.

        Quantising is deferred: the layer gets a function to call with its first inputs, which calibrate the rounding.
        """
        if not (bits := self.bits):
            return pack_weight(read(), self.huge_pages)

        def quantise_with(inputs: Tensor) -> Any:
            if name in self.quantised:  # the cache would give both the same weights
                raise RuntimeError(f"two matrices are named {name}")
            weight = read()
            has_levels = self.keeps_int4 and fits_int4(weight)
            width = 4 if has_levels else 6 if is_qkv and self._has_6_bits(inputs) else bits
            self.quantised[name] = self._quantise(weight, width, inputs, has_levels=has_levels)
            return self.quantised[name]

        return self.quantised.get(name, quantise_with)

    def linear(
        self,
        modules: Sequence[str],
        transform: Callable[[Tensor], Tensor] = lambda rows: rows,
        name: str = "",
        is_qkv: bool = False,
    ) -> Linear:
        """Loads these modules as one fused linear layer. `transform` may select, permute or scale weight and bias rows.

        `name` tells apart two layers that are made from the same first module.
        """
        names = [f"{module}.weight" for module in modules]
        biases = [bias for module in modules if (bias := self.bias(module)) is not None]

        def arrange(matrix: Tensor) -> Tensor:
            return transform(matrix.T if self.source_is_transposed else matrix)

        def read() -> Tensor:
            parts = list(map(self.read, names))
            return arrange(torch.cat(parts) if parts[1:] else parts[0])

        if all(x in self.shared for x in names):
            weight = share_matrix([self.shared[x] for x in names], arrange)
        else:
            weight = self.matrix(name or modules[0], read, is_qkv)
        bias = transform(torch.cat(biases)).contiguous() if biases else None
        return Linear(weight, bias, self.dtype, self.transpose_cache, self.ops.gradient_dtype(self.dtype))

    def lm_head(
        self, weight: Tensor, softcap: float, vocab_size: int, tied: bool, calibration: Tensor | None
    ) -> LMHead:
        """Builds the LM head from `vocab_size` rows. `calibration` has typical hidden states, for quantising it."""
        weight, padding, mean = weight[:vocab_size], logit_width(vocab_size) - vocab_size, None
        is_float32 = weight.dtype == torch.float32 and not self.bits
        unpacked = weight if tied and is_float32 else None  # the embedding keeps it anyway, and backward can use it
        # Subtracting the mean row moves the logits toward 0, where 16 bits are precise. GPT-2's lie near -100.
        if not (is_float32 or softcap):
            mean = torch.stack([rows.float().sum(0) for rows in weight.split(CHUNK_ROWS)]).sum(0) / vocab_size
        if self.bits:  # never 4 bits, since its errors go straight into the logits
            bits = 6 if self._has_6_bits(calibration) else 8
            self.quantised.pop("lm_head.weight", None)
            self.quantised["lm_head"] = self._quantise(weight, bits, calibration, mean, padding)
            self.quantised["lm_head.softcap"] = torch.tensor(softcap, dtype=torch.float64)
            self.quantised["lm_head.tied"] = torch.tensor(tied)
            self.quantised.update({} if mean is None else {"lm_head.mean": mean})
            return self.quantised_lm_head(vocab_size)[0]
        if padding or mean is not None:
            weight = F.pad(weight, (0, 0, 0, padding))  # a copy, even with no padding
        if mean is not None:
            for rows in weight[:vocab_size].split(CHUNK_ROWS):
                rows.sub_(mean)
        packed = pack_weight(weight, self.huge_pages)
        return LMHead(self._to_logits(packed, vocab_size), vocab_size, mean, softcap, unpacked)

    def quantised_lm_head(self, vocab_size: int) -> tuple[LMHead, bool]:
        """Returns the LM head that `quantised` holds, and whether it was made from the embedding."""
        projection, mean = self._to_logits(self.quantised["lm_head"], vocab_size), self.quantised.get("lm_head.mean")
        softcap, tied = float(self.quantised["lm_head.softcap"]), bool(self.quantised["lm_head.tied"])
        return LMHead(projection, vocab_size, mean, softcap, None), tied

    def _to_logits(self, weight: Any, vocab_size: int) -> Linear:
        bias = torch.zeros(logit_width(vocab_size), dtype=self.dtype, device=self.device)
        bias[vocab_size:] = -math.inf
        return Linear(weight, bias, self.dtype, self.transpose_cache)

    def _has_6_bits(self, calibration: Tensor | None) -> bool:
        """Whether the matrices that 4 bits harm the most get 6, which makes up for the others' larger groups."""
        return self.bits == 4 and is_rotated(self.backend, calibration)

    def _quantise(self, weight: Tensor, bits: int, *arguments: Any, **options: Any) -> Any:
        return self.huge_pages.copy_quantised(quantise(weight, bits, self.backend, *arguments, **options))


def pack_linears(model: Any) -> Any:
    """Replaces the matmuls of a transformers model with ours, in place. Its layers keep their weights too."""
    from transformers.pytorch_utils import Conv1D

    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D) and module.weight.is_cpu:
            weight = (module.weight.T if type(module) is Conv1D else module.weight).detach()
            layer = Linear(pack_weight(weight), module.bias, weight.dtype, TransposeCache())
            module.forward = lambda x, layer=layer: layer(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])
    return model
