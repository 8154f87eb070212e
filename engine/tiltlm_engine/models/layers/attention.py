"""The attention mixer."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tiltlm_engine.kv_cache.cache import KVCacheSpec
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.layers import Module
from tiltlm_engine.models.layers.rope import RotaryEmbedding
from tiltlm_kernels.attention import AttentionParams, CacheUpdate
from tiltlm_kernels.layers import Backward, KVWrite, LayerOps, Norm, QKVLayout, Rope


@dataclass(frozen=True)
class Attention:
    """A mixer: the QKV projection, QK norms, RoPE and attention. The decoder layer applies the output projection."""

    layer: int
    qkv_proj: Module
    cache_spec: KVCacheSpec
    params: AttentionParams
    rotary: RotaryEmbedding | None
    qk_norms: tuple[Norm, Norm] | None  # over each head
    ops: LayerOps

    def __call__(self, x: Tensor, batch: ForwardBatch, ropes: dict[Any, Rope]) -> Tensor:
        """Self-attention over the paged cache: x [T, H] to [T, heads * D]. `ropes` has this pass's RoPE angles."""
        group, cache, output = 0, None, None
        if batch.kv_cache and batch.kv_output:
            group, cache = batch.kv_cache.group_of[self.layer], batch.kv_cache.layers[self.layer]
            output = batch.kv_output.layers[self.layer]
        backend = batch.attention[group]
        write = KVWrite(*output, batch.slot_mapping[group]) if output and backend.ROPE_WRITES_KV else None
        q, k, v = self.ops.apply_rope(self.qkv_proj(x), self._layout(ropes), write)
        return backend.forward(q, k, v, cache, self.params, output).flatten(1)

    def vjp(
        self, x: Tensor, batch: ForwardBatch, ropes: dict[Any, Rope], update: CacheUpdate | None
    ) -> tuple[Tensor, Backward]:
        """Attention that stores no K or V. With `update`, its backward pass takes PPLM's gradient step on the cache."""
        group = batch.kv_cache.group_of[self.layer] if batch.kv_cache else 0
        cache = batch.kv_cache.layers[self.layer] if batch.kv_cache else None
        update = update and CacheUpdate(update.settings, update.norms[self.layer])
        qkv, qkv_backward = self.qkv_proj.vjp(x)
        (q, k, v), rope_backward = self.ops.apply_rope_vjp(qkv, self._layout(ropes))
        out, backward = batch.attention[group].vjp(q, k, v, cache, self.params, update)
        return out.flatten(1), lambda grad: qkv_backward(rope_backward(backward(grad)))

    def _layout(self, ropes: dict[Any, Rope]) -> QKVLayout:
        """Tells the fused RoPE kernel how to split the QKV output into heads, and which norms and angles to apply."""
        heads, kv_heads, head_dim, _ = self.cache_spec
        rope = ropes[self.rotary] if self.rotary else None
        return QKVLayout([heads, kv_heads, kv_heads], head_dim, self.qk_norms, rope)
