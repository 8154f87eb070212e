"""The Gated DeltaNet mixer: linear attention, with a recurrent state of fixed size in place of K and V."""

from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from tiltlm_engine.kv_cache.layout import StateSpec
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.layers import Context, Module
from tiltlm_kernels.attention import CacheUpdate
from tiltlm_kernels.gated_delta import GatedDeltaParams, in_torch, state_size
from tiltlm_kernels.layers import Backward


@dataclass(frozen=True)
class GatedDeltaNet:
    layer: int
    in_proj: Module  # gives q, k, v, the output gate z, and the gates b and a of the delta rule
    params: GatedDeltaParams
    ops: ModuleType

    @property
    def cache_spec(self) -> StateSpec:
        return StateSpec(self.params.num_v_heads, state_size(self.params))

    def __call__(self, x: Tensor, batch: ForwardBatch, context: Context) -> Tensor:
        ops, cache = (self.ops, batch.kv_cache.recurrent[self.layer]) if batch.kv_cache else (in_torch, None)
        return ops.gated_delta(self.in_proj(x), self.params, cache, batch.recurrent)

    def vjp(
        self, x: Tensor, batch: ForwardBatch, context: Context, update: CacheUpdate | None
    ) -> tuple[Tensor, Backward]:
        """Only for whole texts with no cache, as in training."""
        assert not batch.kv_cache
        projected, in_backward = self.in_proj.vjp(x)
        out, backward = in_torch.gated_delta_vjp(projected, self.params, batch.recurrent)
        return out, lambda grad: in_backward(backward(grad))
