"""Gemma 2 and 3: a norm on both sides of each branch, scaled embeddings, and sliding layers between full ones."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from tiltlm_engine.models.decoder import CausalLM, DecoderLayer
from tiltlm_engine.models.families.llama import Qwen
from tiltlm_engine.models.layers.norm import PostNorm
from tiltlm_kernels.attention import AttentionParams
from tiltlm_kernels.layers import Norm


class Gemma3(Qwen):
    title = "Gemma 3"
    activation_key, mlp_norm = "hidden_activation", "layers.{}.pre_feedforward_layernorm"

    def build(self, **options: Any) -> CausalLM:
        return super().build(embedding_scale=self.config.hidden_size**0.5)

    def lm_head(self, model: CausalLM) -> tuple[Tensor, float]:
        is_capped = self.architecture != "Gemma3ForConditionalGeneration"  # in which transformers ignores the setting
        return super().lm_head(model)[0], float(is_capped and self.config.final_logit_softcapping or 0)

    def layer(self, i: int) -> DecoderLayer:
        layer, ops = super().layer(i), self.loader.ops
        out_proj = PostNorm(layer.out_proj, self.norm(f"layers.{i}.post_attention_layernorm"), ops)
        mlp = PostNorm(layer.mlp, self.norm(f"layers.{i}.post_feedforward_layernorm"), ops)
        return replace(layer, out_proj=out_proj, mlp=mlp)

    def attention_params(self, i: int) -> AttentionParams:
        return AttentionParams(self.config.query_pre_attn_scalar**-0.5, self.sliding_window(i))

    def norm(self, name: str) -> Norm:
        norm = super().norm(name)
        return norm._replace(weight=norm.weight + 1)  # Gemma's RMSNorm multiplies by 1 + weight


class Gemma2(Gemma3):
    title = "Gemma 2"

    def attention_params(self, i: int) -> AttentionParams:
        return super().attention_params(i)._replace(softcap=float(self.config.attn_logit_softcapping or 0))
