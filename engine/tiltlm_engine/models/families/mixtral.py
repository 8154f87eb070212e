"""Mixtral and Qwen3-MoE: Mistral with a mixture of experts in place of the MLP."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.families.llama import Llama, Mistral
from tiltlm_engine.models.layers import Module
from tiltlm_engine.models.layers.linear import Linear
from tiltlm_engine.models.layers.moe import Experts, MoE
from tiltlm_engine.models.loader.weights import WeightLoader
from tiltlm_kernels.moe import Activation

ROUTER_ALIGNMENT = 32  # outputs, as the C matmuls need


class Mixtral(Mistral):
    title = "Mixtral"

    def mlp(self, i: int) -> Module:
        if f"layers.{i}.mlp.gate.weight" not in self.loader.source:  # Qwen3-MoE may have dense layers
            return super().mlp(i)
        renormalise = getattr(self.config, "norm_topk_prob", True)
        experts = load_experts(
            self, f"layers.{i}.mlp.experts", self.config.num_experts_per_tok, renormalise=renormalise
        )
        return MoE(load_router(self.loader, [f"layers.{i}.mlp.gate"]), experts)


class Qwen3Moe(Mixtral):
    title = "Qwen3-MoE"


def load_router(
    loader: WeightLoader, modules: list[str], transform: Callable[[Tensor], Tensor] = lambda x: x
) -> Linear:
    """Loads a router. It is never quantised, since a small error in its logits can choose another expert."""

    def padded(rows: Tensor) -> Tensor:
        return F.pad(transform(rows), (0, 0) * (rows.ndim - 1) + (0, -len(rows) % ROUTER_ALIGNMENT))

    return replace(loader, bits=None).linear(modules, padded)


def load_experts(family: Llama, name: str, top_k: int, **options: Any) -> Experts:
    """Loads experts that transformers holds as [E, 2 I, H] and [E, H, I]. `options` are those of `Experts.load`."""
    readers = (partial(family.loader.read, f"{name}.{part}") for part in ("gate_up_proj", "down_proj"))
    num_experts, activation = family.decoder.get_submodule(name).num_experts, Activation(gelu=family.uses_tanh_gelu)
    return Experts.load(
        family.loader, name, next(readers), next(readers), num_experts, top_k, activation=activation, **options
    )
