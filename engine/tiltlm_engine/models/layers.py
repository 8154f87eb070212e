"""The layers that all families share. Each `vjp` also returns a backward pass to its input, but not to its weights."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.cache import KVCacheSpec
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_kernels.attention import AttentionParams, CacheUpdate
from tiltlm_kernels.layers import Backward, KVWrite, LayerOps, Norm, QKVLayout, Rope
from tiltlm_kernels.layers.torch_ops import softcap
from tiltlm_kernels.matmul import Weight, linear, transpose_weight


class Module(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...  # any layer's forward pass, on each token of x [T, features] alone

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]: ...  # the output, and a map from its gradient to x's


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


@dataclass(frozen=True)
class MLP:
    up_proj: Linear  # if gated, its outputs are the gate's and then the up projection's
    down_proj: Linear
    gated: bool
    tanh_gelu: bool  # otherwise a gated MLP uses SiLU, and a plain one the exact GELU
    ops: LayerOps

    def __call__(self, x: Tensor) -> Tensor:
        if self.gated:
            return self.down_proj(self.ops.gated_activation(self.up_proj(x), self.tanh_gelu))
        return self.down_proj(self.up_proj(x, gelu=True) if self.tanh_gelu else F.gelu(self.up_proj(x)))

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        if self.gated:
            activated, backward = self.ops.gated_activation_vjp(self.up_proj(x), self.tanh_gelu)
        else:
            activated, backward = (self.ops.gelu_vjp if self.tanh_gelu else _exact_gelu_vjp)(self.up_proj(x))
        return self.down_proj(activated), lambda grad: self.up_proj.backward(backward(self.down_proj.backward(grad)))


def _exact_gelu_vjp(x: Tensor) -> tuple[Tensor, Backward]:
    return F.gelu(x), lambda grad: torch.ops.aten.gelu_backward(grad, x.to(grad.dtype))


@dataclass(frozen=True)
class PostNorm:
    module: Module
    norm: Norm
    ops: LayerOps

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.add_norm(self.module(x), None, self.norm)[1]  # norm(module(x)), with no residual to add

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        out, backward = self.module.vjp(x)
        _, normed, norm_backward = self.ops.add_norm_vjp(out, None, self.norm)
        return normed, lambda grad: backward(norm_backward(grad.contiguous(), None)[1])


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    inv_freq: Tensor  # [head_dim / 2] float32
    scale: float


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


@dataclass(frozen=True)
class Logits:
    values: Tensor  # [B, padded vocabulary]; a centred LM head shifts each row by a constant, which changes no softmax
    offsets: Callable[[], Tensor] | None = None  # computes those constants, [B, 1]

    def unshifted(self) -> Tensor:
        """The true logits in float32: adds back each row's constant, if the LM head took one off for precision."""
        return self.values + self.offsets() if self.offsets else self.values.float()


@dataclass
class LMHead:
    projection: Linear  # its outputs past `vocab_size` are padding, with a bias of -inf
    vocab_size: int
    mean: Tensor | None  # [H]: the mean row, if that was subtracted from the weight
    softcap: float
    plain_weight: Tensor | None  # an unpacked float32 weight that exists anyway, and spares `backward` a copy
    probe: Tensor | None = None  # [vocab_size]: if set, receives each call's first row, even from inside a graph

    def __call__(self, hidden_states: Tensor) -> Logits:
        """The LM head. Any `mean` row was taken off its weight for precision, so `Logits` gets a way to add it back."""
        values, mean = self.projection(hidden_states), self.mean
        if self.softcap:
            values[:, : self.vocab_size] = softcap(values[:, : self.vocab_size].float(), self.softcap)
        if self.probe is not None:  # a buffer from which warm-up checks read the logits, even those of a CUDA graph
            self.probe.copy_(values[0, : self.vocab_size])
        return Logits(values, None if mean is None else lambda: hidden_states.float() @ mean[:, None])

    def backward(self, grad: Tensor, logits: Tensor) -> Tensor:
        """The hidden states' gradient. Each row of `grad` must sum to 0, as it does after a softmax."""
        if self.softcap:
            grad = grad * (1 - (logits.float() / self.softcap).square()).clamp_(min=0)  # clamped for the -inf padding
        return self._times_weight(grad)

    def expected_embedding(self, probs: Tensor) -> Tensor:
        """The probability-weighted average of the LM head's rows: probs @ weight, for rows of probs that sum to 1."""
        expected = self._times_weight(probs)
        return expected if self.mean is None else expected.add_(self.mean)  # the stored weight lacks its mean row

    def _times_weight(self, x: Tensor) -> Tensor:
        """x [B, vocabulary] @ the LM head's weight, from the unpacked weight if there is one, to spare a transpose."""
        return self.projection.backward(x) if self.plain_weight is None else x[:, : self.vocab_size] @ self.plain_weight
