"""Granite: Llama with multipliers, which are folded into the weights where possible."""

from typing import Any

from torch import Tensor

from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.families.llama import Llama
from tiltlm_engine.models.layers.linear import Linear
from tiltlm_kernels.attention import AttentionParams


class Granite(Llama):
    title = "Granite"

    def build(self, **options: Any) -> CausalLM:
        return super().build(embedding_scale=self.config.embedding_multiplier)

    def lm_head(self, model: CausalLM) -> tuple[Tensor, float]:
        weight, scale = super().lm_head(model)[0], 1 / self.config.logits_scaling
        model.tied &= scale == 1  # a scaled head no longer equals the embedding
        return weight if scale == 1 else weight * scale, 0  # 0: no soft cap on the logits

    def attention_params(self, i: int) -> AttentionParams:
        return AttentionParams(self.config.attention_multiplier)

    def output_linear(self, name: str) -> Linear:
        return self.loader.linear([name], lambda rows: rows * self.config.residual_multiplier)
