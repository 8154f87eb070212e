"""The attention mixer, plain or with a gate on its output."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tiltlm_engine.kv_cache.layout import KVCacheSpec
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.layers import Context, Module
from tiltlm_engine.models.layers.rope import RotaryEmbedding
from tiltlm_kernels.attention import AttentionParams, CacheUpdate
from tiltlm_kernels.layers import Backward, KVWrite, LayerOps, Norm, QKVLayout

QKVHook = Callable[[Tensor, Context], tuple[Tensor, Backward]]  # returns a new qkv [T, all heads * D], and its backward


@dataclass(frozen=True)
class Attention:
    """A mixer: the QKV projection, QK norms, RoPE and attention. The decoder layer applies the output projection."""

    cache_layer: int  # whose K and V it reads: its own index, unless it shares an earlier layer's
    qkv_proj: Module
    spec: KVCacheSpec
    params: AttentionParams
    rotary: RotaryEmbedding | None
    qk_norms: tuple[Norm, Norm] | None  # over each head
    ops: LayerOps
    qkv_hook: QKVHook | None = None  # applied to the projection's output
    stores_kv: bool = True

    @property
    def cache_spec(self) -> KVCacheSpec | None:
        return self.spec if self.stores_kv else None

    def __call__(self, x: Tensor, batch: ForwardBatch, context: Context) -> Tensor:
        """Self-attention over the paged cache: x [T, H] to [T, heads * D]."""
        group, cache, output, qkv = 0, None, None, self.qkv_proj(x)
        if batch.kv_cache and batch.kv_output:
            group, cache = batch.kv_cache.layout.group_of[self.cache_layer], batch.kv_cache.layers[self.cache_layer]
            output = batch.kv_output.layers[self.cache_layer] if self.stores_kv else None
        backend, qkv = batch.attention[group], self.qkv_hook(qkv, context)[0] if self.qkv_hook else qkv
        write = KVWrite(*output, batch.slot_mapping[group]) if output and backend.ROPE_WRITES_KV else None
        q, k, v = self.ops.apply_rope(qkv, self._layout(context), write)
        return backend.forward(q, k, v, cache, self.params, output).flatten(1)

    def vjp(
        self, x: Tensor, batch: ForwardBatch, context: Context, update: CacheUpdate | None
    ) -> tuple[Tensor, Backward]:
        """Attention that stores no K or V. With `update`, its backward pass takes PPLM's gradient step on the cache."""
        group = batch.kv_cache.layout.group_of[self.cache_layer] if batch.kv_cache else 0
        cache = batch.kv_cache.layers[self.cache_layer] if batch.kv_cache else None
        update = update and CacheUpdate(update.settings, update.norms[self.cache_layer])
        qkv, qkv_backward = self.qkv_proj.vjp(x)
        qkv, hook_backward = self.qkv_hook(qkv, context) if self.qkv_hook else (qkv, lambda grad: grad)
        (q, k, v), rope_backward = self.ops.apply_rope_vjp(qkv, self._layout(context))
        out, backward = batch.attention[group].vjp(q, k, v, cache, self.params, update)
        return out.flatten(1), lambda grad: qkv_backward(hook_backward(rope_backward(backward(grad))))

    def _layout(self, context: Context) -> QKVLayout:
        """Tells the fused RoPE kernel how to split the QKV output into heads, and which norms and angles to apply."""
        heads, kv_heads, head_dim, _ = self.spec
        rope = context[self.rotary] if self.rotary else None
        return QKVLayout([heads, kv_heads, kv_heads], head_dim, self.qk_norms, rope)


@dataclass(frozen=True)
class GatedAttention:
    """Attention whose output is multiplied by the sigmoid of another projection of its input."""

    attention: Attention
    gate_proj: Module

    @property
    def cache_spec(self) -> KVCacheSpec | None:
        return self.attention.cache_spec

    def __call__(self, x: Tensor, batch: ForwardBatch, context: Context) -> Tensor:
        return self.attention(x, batch, context).mul_(self.gate_proj(x).sigmoid_())

    def vjp(
        self, x: Tensor, batch: ForwardBatch, context: Context, update: CacheUpdate | None
    ) -> tuple[Tensor, Backward]:
        (out, attention_backward), (gate, gate_backward) = (
            self.attention.vjp(x, batch, context, update),
            self.gate_proj.vjp(x),
        )
        gate = gate.sigmoid()

        def backward(grad: Tensor) -> Tensor:
            return attention_backward(grad * gate) + gate_backward(grad * out * gate * (1 - gate))

        return out * gate, backward
