"""Qwen3.5, dense or with experts: Gated DeltaNet layers, between which a few have gated attention."""

from typing import Any

import torch
from torch import Tensor

from tiltlm_engine.models.families.llama import Llama
from tiltlm_engine.models.families.mixtral import load_experts, load_router
from tiltlm_engine.models.layers import Mixer, Module
from tiltlm_engine.models.layers.attention import GatedAttention
from tiltlm_engine.models.layers.gated_delta import GatedDeltaNet
from tiltlm_engine.models.layers.moe import MoE
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.gated_delta import GatedDeltaParams, pack_conv_weight
from tiltlm_kernels.layers import Norm


class Qwen3_5(Llama):
    title, no_cache_gradient = "Qwen3.5", "Gated DeltaNet layers"

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        if "full_attention" not in config.layer_types:
            return "no attention layer"
        return None if config.hidden_act == "silu" else f"the activation {config.hidden_act}"

    def mixer(self, i: int) -> tuple[Mixer, Module]:
        if self.config.layer_types[i] == "linear_attention":
            return self.gated_delta_net(i), self.output_linear(f"layers.{i}.linear_attn.out_proj")
        attention, q_proj = self.attention(i), self.qkv[0].format(i)
        gate_proj = self.loader.linear([q_proj], lambda rows: self._queries_and_gates(rows)[1], f"{q_proj}.gate")
        return GatedAttention(attention, gate_proj), self.output_linear(self.out.format(i))

    def gated_delta_net(self, i: int) -> GatedDeltaNet:
        config, prefix = self.config, f"layers.{i}.linear_attn"
        conv_weight, *vectors = (
            self.float32(f"{prefix}.{x}") for x in ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
        )
        sizes = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_key_head_dim
        a_log, dt_bias, norm_weight = vectors
        tensors = pack_conv_weight(conv_weight), a_log, dt_bias, norm_weight
        params = GatedDeltaParams(*tensors, config.rms_norm_eps, *sizes, config.linear_value_head_dim)
        in_proj = self.loader.linear([f"{prefix}.in_proj_{part}" for part in ("qkv", "z", "b", "a")])
        return GatedDeltaNet(i, in_proj, params, load_backend(self.loader.backend, self.loader.device, "gated_delta"))

    def permute_qkv(self, rows: Tensor) -> Tensor:
        """Also drops the gates' rows from `q_proj`."""
        size = 2 * self.num_heads * self.head_dim()
        return super().permute_qkv(torch.cat([self._queries_and_gates(rows[:size])[0], rows[size:]]))

    def norm(self, name: str) -> Norm:
        norm = super().norm(name)
        return norm._replace(weight=norm.weight + 1)  # it multiplies by 1 + weight

    def _queries_and_gates(self, rows: Tensor) -> Tensor:
        """Separates the rows of `q_proj`, in which each head's query is followed by its gate."""
        return rows.unflatten(0, (self.num_heads, 2, -1)).transpose(0, 1).flatten(1, 2)


class Qwen3_5Moe(Qwen3_5):
    title = "Qwen3.5 with experts"

    def mlp(self, i: int) -> Module:
        prefix, shared = f"layers.{i}.mlp", f"layers.{i}.mlp.shared_expert"
        return MoE(
            load_router(self.loader, [f"{prefix}.gate", f"{prefix}.shared_expert_gate"]),
            load_experts(self, f"{prefix}.experts", self.config.num_experts_per_tok),
            self.dense_mlp([f"{shared}.gate_proj", f"{shared}.up_proj"], f"{shared}.down_proj"),
        )
