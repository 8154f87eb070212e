"""GPT-2: learned positions, layer norms, an ungated MLP, and weights that are stored as [in, out]."""

from dataclasses import replace
from typing import Any

from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.families.llama import Llama
from tiltlm_kernels.attention import AttentionParams


class GPT2(Llama):
    title = "GPT-2"
    activation_key, eps_key, gated, grouped_query = "activation_function", "layer_norm_epsilon", False, False
    embedding, final_norm, input_norm, mlp_norm = "wte", "ln_f", "h.{}.ln_1", "h.{}.ln_2"
    qkv, out, up, down = ["h.{}.attn.c_attn"], "h.{}.attn.c_proj", ["h.{}.mlp.c_fc"], "h.{}.mlp.c_proj"

    def build(self, **options: Any) -> CausalLM:
        self.loader = replace(self.loader, source_is_transposed=True)
        return super().build(embed_positions=self.loader.tensor("wpe.weight"))

    def attention_params(self, i: int) -> AttentionParams:
        scale = self.head_dim() ** -0.5 if self.config.scale_attn_weights else 1.0
        return AttentionParams(scale / (i + 1) if self.config.scale_attn_by_inverse_layer_idx else scale)
