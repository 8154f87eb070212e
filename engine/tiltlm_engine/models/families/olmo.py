"""OLMo 2 and 3: norms after the branches instead of before them, and QK norms over all heads at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tiltlm_engine.models.decoder import DecoderLayer
from tiltlm_engine.models.families.llama import Llama, Qwen
from tiltlm_engine.models.layers import Module
from tiltlm_engine.models.layers.norm import PostNorm
from tiltlm_kernels.layers import Backward


class Olmo2(Llama):
    title = "OLMo 2"

    def layer(self, i: int) -> DecoderLayer:
        out_proj = self._normed(self.output_linear(self.out.format(i)), f"layers.{i}.post_attention_layernorm")
        mlp = self._normed(self.mlp(i), f"layers.{i}.post_feedforward_layernorm")
        return DecoderLayer(None, self.attention(i), out_proj, None, mlp)  # None: no norm before a branch

    def qk_norms(self, i: int) -> None:
        """There are no norms over each head; those over all heads are part of `qkv_proj`."""

    def qkv_proj(self, i: int) -> Module:
        q, k, v = (self.loader.linear([name.format(i)], is_qkv=True) for name in self.qkv)
        prefix = f"layers.{i}.self_attn"
        return Concat((self._normed(q, f"{prefix}.q_norm"), self._normed(k, f"{prefix}.k_norm"), v))

    def _normed(self, module: Module, norm: str) -> Module:
        return PostNorm(module, self.norm(norm), self.loader.ops)


class Olmo3(Olmo2, Qwen):
    title = "OLMo 3"  # which adds sliding layers, as in Qwen


@dataclass(frozen=True)
class Concat:
    modules: tuple[Module, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([module(x) for module in self.modules], 1)  # separate Q, K and V projections, as if fused

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        outs, backwards = zip(*(module.vjp(x) for module in self.modules), strict=True)
        widths = [out.shape[1] for out in outs]

        def backward(grad: Tensor) -> Tensor:
            pairs = zip(backwards, grad.split(widths, 1), strict=True)
            return torch.stack([part_backward(part.contiguous()) for part_backward, part in pairs]).sum(0)

        return torch.cat(outs, 1), backward
