"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

import torch
from torch import Tensor

from tiltlm_engine.models.families.llama import Qwen
from tiltlm_engine.models.families.mixtral import load_router
from tiltlm_engine.models.layers import Module
from tiltlm_engine.models.layers.moe import Experts, MoE
from tiltlm_kernels.attention import AttentionParams
from tiltlm_kernels.moe import Activation


class GptOss(Qwen):
    title = "gpt-oss"

    def attention_params(self, i: int) -> AttentionParams:
        return super().attention_params(i)._replace(sinks=self.float32(f"layers.{i}.self_attn.sinks"))

    def mlp(self, i: int) -> Module:
        loader, name, module = self.loader, f"layers.{i}.mlp.experts", self.decoder.layers[i].mlp.experts
        experts = Experts.load(
            loader,
            name,
            lambda: _gate_first(loader.read(f"{name}.gate_up_proj").mT),  # transformers holds [E, inputs, outputs]
            lambda: loader.read(f"{name}.down_proj").mT,
            self.config.num_local_experts,
            self.config.num_experts_per_tok,
            activation=Activation(alpha=module.alpha, limit=module.limit),
            gate_up_bias=_gate_first(loader.tensor(f"{name}.gate_up_proj_bias")),
            down_bias=loader.tensor(f"{name}.down_proj_bias"),
        )
        return MoE(load_router(loader, [f"layers.{i}.mlp.router"]), experts)


def _gate_first(x: Tensor) -> Tensor:
    """Reorders each expert's outputs [E, 2 I, ...], in which the gate's alternate with the up projection's."""
    return torch.cat([x[:, ::2], x[:, 1::2]], 1)
