"""Ministral 3: Mistral, with queries that grow with the logarithm of their position, as in Llama 4."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.families.llama import Mistral
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.layers import Context
from tiltlm_engine.models.layers.attention import Attention
from tiltlm_engine.models.loader.weights import WeightLoader
from tiltlm_kernels.layers import Backward


class Ministral3(Mistral):
    """Also the language model of Mistral Small 3, whose queries are not scaled."""

    title = "Ministral 3, Mistral Small 3"

    def __init__(self, model: Any, loader: WeightLoader) -> None:
        super().__init__(model, loader)
        rope, self.query_scale = self.config.rope_parameters, None
        if self.config.model_type == "ministral3":
            width = self.num_heads * self.head_dim()
            self.query_scale = QueryScale(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"], width)

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        is_known = config.model_type in ("ministral3", "mistral")
        return super().unsupported_setting(config) if is_known else f"a language model of the type {config.model_type}"

    def build(self, **options: Any) -> CausalLM:
        model = super().build(**options)
        model.context_makers += [self.query_scale] if self.query_scale else []
        return model

    def attention(self, i: int) -> Attention:
        return replace(super().attention(i), qkv_hook=self.query_scale.apply if self.query_scale else None)


@dataclass(frozen=True)
class QueryScale:
    beta: float
    original_len: int
    width: int  # of all query heads

    def __call__(self, batch: ForwardBatch, embeds: Tensor) -> Tensor:
        """Each token's scale, [T, 1]. Positions are clamped because padding tokens have -1."""
        return (batch.positions.clamp(min=0)[:, None] // self.original_len).log1p().mul_(self.beta).add_(1)

    def apply(self, qkv: Tensor, context: Context) -> tuple[Tensor, Backward]:
        """Scales q in place, which commutes with RoPE. The backward pass does the same to its gradient."""

        def scale(x: Tensor) -> Tensor:
            x[:, : self.width].mul_(context[self])
            return x

        return scale(qkv), scale
