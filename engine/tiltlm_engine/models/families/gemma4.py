"""Gemma 4: Gemma 3 with wider heads in its global layers, normed values, and a scale on each layer's output.

The small sizes add an embedding for each layer, and their later layers reuse K and V. 26B-A4B adds experts.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tiltlm_engine.models.decoder import CausalLM, DecoderLayer
from tiltlm_engine.models.families.gemma import Gemma3
from tiltlm_engine.models.families.gemma4_layers import (
    DenseAndExperts,
    PerLayerEmbedding,
    PerLayerInput,
    ResidualScale,
    ScaledExperts,
    SharedKV,
    ValueNorm,
)
from tiltlm_engine.models.families.llama import Llama
from tiltlm_engine.models.families.mixtral import load_experts, load_router
from tiltlm_engine.models.layers import Module
from tiltlm_engine.models.layers.attention import Attention
from tiltlm_engine.models.layers.norm import PostNorm
from tiltlm_engine.models.loader.weights import WeightLoader
from tiltlm_kernels.attention import AttentionParams
from tiltlm_kernels.layers import Norm


class Gemma4(Gemma3):
    title = "Gemma 4"
    no_cache_gradient: str | None = "the per-layer embeddings and shared K and V of E2B and E4B"

    def __init__(self, model: Any, loader: WeightLoader) -> None:
        super().__init__(model, loader)
        self.num_storing = self.config.num_hidden_layers - self.config.num_kv_shared_layers  # which compute K and V
        self.per_layer_embedding = self._per_layer_embedding()
        self._shared_kv: dict[str, SharedKV] = {}  # by layer type
        if not (self.per_layer_embedding or self.config.num_kv_shared_layers):
            self.no_cache_gradient = None

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        if config.num_kv_shared_layers >= config.num_hidden_layers:
            return "no layer with its own K and V"
        return super().unsupported_setting(config) if config.hidden_activation != "silu" else "the activation silu"

    def build(self, **options: Any) -> CausalLM:
        model = super().build(**options)
        model.context_makers += [self.per_layer_embedding] if self.per_layer_embedding else []
        return model

    def layer(self, i: int) -> DecoderLayer:
        layer, prefix, ops = super().layer(i), f"layers.{i}", self.loader.ops
        scale = self.float32(f"{prefix}.layer_scalar")
        if getattr(self.config, "enable_moe_block", False):  # whose three norms differ only in their weights
            layer = replace(layer, mlp_norm=self._unit_norm(self.config.hidden_size))
        if not self.per_layer_embedding:
            return replace(layer, mlp=_scale_output(layer.mlp, scale), epilogue=ResidualScale(scale))
        gate, projection = (self.loader.linear([f"{prefix}.per_layer_{name}"]) for name in ("input_gate", "projection"))
        out_proj = _scale_output(PostNorm(projection, self.norm(f"{prefix}.post_per_layer_input_norm"), ops), scale)
        return replace(layer, epilogue=PerLayerInput(self.per_layer_embedding, i, gate, out_proj, scale))

    def attention(self, i: int) -> Attention:
        attention, source = super().attention(i), self._kv_source(i)
        if source != i:
            return replace(
                attention,
                cache_layer=source,
                qkv_hook=self._shared_kv[self.config.layer_types[i]].reuse,
                stores_kv=False,
            )
        if any(self._kv_source(later) == i for later in range(self.num_storing, self.config.num_hidden_layers)):
            self._shared_kv[self.config.layer_types[i]] = shared = SharedKV(self.num_heads * self.head_dim(i))
            return replace(attention, qkv_hook=shared.keep)
        return attention

    def num_kv_heads(self, i: int) -> int:
        return self.num_heads // self.decoder.layers[i].self_attn.num_key_value_groups

    def head_dim(self, i: int = 0) -> int:
        return self.decoder.layers[i].self_attn.head_dim

    def attention_params(self, i: int) -> AttentionParams:
        return AttentionParams(1.0, self.sliding_window(i))

    def qk_norms(self, i: int) -> tuple[Norm, Norm]:
        return self.norm(f"layers.{i}.self_attn.q_norm"), self.norm(f"layers.{self._kv_source(i)}.self_attn.k_norm")

    def qkv_proj(self, i: int) -> Module:
        names = [name.format(i) for name in self.qkv]
        if i >= self.num_storing:
            return self.loader.linear(names[:1], is_qkv=True)
        k_is_v, norm = self.decoder.layers[i].self_attn.v_proj is None, self._unit_norm(self.head_dim(i))
        linear = self.loader.linear(names[:2] if k_is_v else names, is_qkv=True)
        return ValueNorm(
            linear,
            (self.num_heads + self.num_kv_heads(i)) * self.head_dim(i),
            self.num_kv_heads(i) * self.head_dim(i),
            norm,
            self.loader.ops,
        )

    def mlp(self, i: int) -> Module:
        dense, prefix, loader = super().mlp(i), f"layers.{i}", self.loader
        if not getattr(self.config, "enable_moe_block", False):
            return dense
        router_scale = loader.tensor(f"{prefix}.router.scale").float() * self.config.hidden_size**-0.5
        router = load_router(loader, [f"{prefix}.router.proj"], lambda rows: (rows * router_scale).to(rows.dtype))
        scales = self.float32(f"{prefix}.router.per_expert_scale")
        experts = load_experts(self, f"{prefix}.experts", self.config.top_k_experts, expert_scales=scales)
        weights = [loader.tensor(f"{prefix}.pre_feedforward_layernorm{x}.weight") for x in ("", "_2")]
        dense_norm, experts_norm = (self.norm(f"{prefix}.post_feedforward_layernorm_{x}") for x in "12")
        parts = (
            PostNorm(dense, dense_norm, loader.ops),
            PostNorm(ScaledExperts(router, experts, weights[1]), experts_norm, loader.ops),
        )
        return DenseAndExperts(*parts, weights[0])

    def norm(self, name: str) -> Norm:
        return Llama.norm(self, name)  # unlike Gemma 3's, it multiplies by the weight itself

    def _unit_norm(self, width: int) -> Norm:
        weight = torch.ones(width, dtype=self.loader.dtype, device=self.loader.device)
        return Norm(weight, None, self.config.rms_norm_eps)

    def _kv_source(self, i: int) -> int:
        """The layer whose K and V layer i attends to: itself, or the last of its type that computes them."""
        types = self.config.layer_types
        return max(j for j in range(min(i + 1, self.num_storing)) if types[j] == types[i])

    def _per_layer_embedding(self) -> "PerLayerEmbedding | None":
        if not (width := getattr(self.config, "hidden_size_per_layer_input", 0)):
            return None
        table, norm = self.loader.embedding("embed_tokens_per_layer.weight"), self.norm("per_layer_projection_norm")
        # The projection's output is scaled by hidden_size ** -0.5 before the norm, which is to scale its epsilon.
        norm = norm._replace(eps=norm.eps * self.config.hidden_size)
        return PerLayerEmbedding(
            table, self.loader.linear(["per_layer_model_projection"]), norm, width, self.loader.ops
        )


def _scale_output(module: Module, scale: Tensor) -> Module:
    assert isinstance(module, PostNorm)
    return replace(module, norm=module.norm._replace(weight=(module.norm.weight * scale).to(module.norm.weight.dtype)))
