"""The layers that families share. Each `vjp` also returns a backward pass to its input, but not to its weights."""

from typing import Any, Protocol

from torch import Tensor

from tiltlm_engine.kv_cache.layout import CacheSpec
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_kernels.attention import CacheUpdate
from tiltlm_kernels.layers import Backward

# What the layers of one pass share, under the object that made it: RoPE's angles, or K and V that later layers reuse.
Context = dict[Any, Any]


class Module(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...  # any layer's forward pass, on each token of x [T, features] alone

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]: ...  # the output, and a map from its gradient to x's


class Mixer(Protocol):
    """The part of a decoder layer that mixes tokens, up to its output projection."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Tensor, batch: ForwardBatch, context: Context) -> Tensor: ...

    def vjp(
        self, x: Tensor, batch: ForwardBatch, context: Context, update: CacheUpdate | None
    ) -> tuple[Tensor, Backward]:
        """Stores nothing in the cache. With `update`, the backward pass takes PPLM's gradient step on that."""
