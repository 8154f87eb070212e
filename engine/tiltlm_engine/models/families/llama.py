"""Llama's builder, from which all others derive; and those of Mistral, Phi-3, Qwen and SmolLM3, which differ little."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.cache import KVCacheSpec
from tiltlm_engine.models.decoder import CausalLM, DecoderLayer
from tiltlm_engine.models.layers import Module
from tiltlm_engine.models.layers.attention import Attention
from tiltlm_engine.models.layers.linear import Linear
from tiltlm_engine.models.layers.mlp import MLP
from tiltlm_engine.models.layers.rope import RotaryEmbedding
from tiltlm_engine.models.loader.weights import WeightLoader
from tiltlm_kernels.attention import AttentionParams
from tiltlm_kernels.layers import Norm

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class Llama:
    """Builds a `CausalLM` from a transformers model's configuration and from named weights."""

    activation_key, eps_key, gated, grouped_query = "hidden_act", "rms_norm_eps", True, True
    # Names of weights. {} stands for a layer's index.
    embedding, final_norm = "embed_tokens", "norm"
    input_norm, mlp_norm = "layers.{}.input_layernorm", "layers.{}.post_attention_layernorm"
    qkv = ["layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"]
    up = ["layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"]
    out, down = "layers.{}.self_attn.o_proj", "layers.{}.mlp.down_proj"

    def __init__(self, model: Any, loader: WeightLoader) -> None:
        self.config, self.loader, self.architecture = model.config.get_text_config(), loader, type(model).__name__
        self.tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        self.num_heads, self.head_dim = self.config.num_attention_heads, get_head_dim(self.config)
        self.num_kv_heads = self.config.num_key_value_heads if self.grouped_query else self.num_heads
        ropes = rope_parameters(model)
        self.rotary_dim = max((2 * len(inv_freq) for _, inv_freq, _ in ropes.values()), default=0)
        self.rotaries = {  # dimensions that do not rotate get a frequency of 0
            layer_type: RotaryEmbedding(
                F.pad(inv_freq, (0, self.head_dim // 2 - len(inv_freq))).to(loader.device), scale
            )
            for layer_type, (_, inv_freq, scale) in ropes.items()
        }

    def build(self, **options: Any) -> CausalLM:
        """Builds the model, except for its LM head. `options` are further fields of the `CausalLM`."""
        embedding, rotaries = self.loader.embedding(f"{self.embedding}.weight"), list(self.rotaries.values())
        layers, norm = list(map(self.layer, range(self.config.num_hidden_layers))), self.norm(self.final_norm)
        return CausalLM(embedding, layers, norm, rotaries, self.loader.ops, self.loader.dtype, self.tied, **options)

    def lm_head(self, model: CausalLM) -> tuple[Tensor, float]:
        """Returns the LM head's weight, and the soft cap of its logits."""
        return model.embed_tokens if self.tied else self.loader.embedding("lm_head.weight"), 0

    def layer(self, i: int) -> DecoderLayer:
        norms = self.norm(self.input_norm.format(i)), self.norm(self.mlp_norm.format(i))
        return DecoderLayer(norms[0], self.attention(i), self.output_linear(self.out.format(i)), norms[1], self.mlp(i))

    def attention(self, i: int) -> Attention:
        params = self.attention_params(i)
        spec = KVCacheSpec(self.num_heads, self.num_kv_heads, self.head_dim, params.sliding_window)
        return Attention(i, self.qkv_proj(i), spec, params, self.rotary(i), self.qk_norms(i), self.loader.ops)

    def attention_params(self, i: int) -> AttentionParams:
        return AttentionParams(self.head_dim**-0.5, self.sliding_window(i))

    def sliding_window(self, i: int) -> int | None:
        """Layer i's attention window as transformers' masks apply it, or None for full attention, as in Llama."""
        return None  # not read from its attention modules, whose own setting serves only FlashAttention

    def rotary(self, i: int) -> RotaryEmbedding | None:
        return self.rotaries.get(None)  # keyed by layer type; None is the RoPE that all layers share

    def qk_norms(self, i: int) -> tuple[Norm, Norm] | None:
        q_norm, k_norm = (f"layers.{i}.self_attn.{name}_norm" for name in "qk")
        return (self.norm(q_norm), self.norm(k_norm)) if f"{q_norm}.weight" in self.loader.source else None

    def qkv_proj(self, i: int) -> Module:
        return self.loader.linear([name.format(i) for name in self.qkv], self.permute_qkv)

    def permute_qkv(self, rows: Tensor) -> Tensor:
        """For partial RoPE, orders each head of q and k so that rotated pairs lie half a head apart.

        Applying one permutation to both q and k changes no score.
        """
        if self.rotary_dim in (0, self.head_dim):
            return rows
        pairs, half = self.rotary_dim // 2, self.head_dim // 2
        first_half = [*range(pairs), *range(2 * pairs, half + pairs)]
        order = [*first_half, *range(pairs, 2 * pairs), *range(half + pairs, 2 * half)]
        qk, v = rows.unflatten(0, (-1, self.head_dim)).split([self.num_heads + self.num_kv_heads, self.num_kv_heads])
        return torch.cat([qk[:, order], v]).flatten(0, 1)

    def mlp(self, i: int) -> Module:
        up, down = self.loader.linear([name.format(i) for name in self.up]), self.output_linear(self.down.format(i))
        return MLP(up, down, self.gated, getattr(self.config, self.activation_key) in TANH_GELUS, self.loader.ops)

    def output_linear(self, name: str) -> Linear:
        """The linear layer that ends a residual branch."""
        return self.loader.linear([name])

    def norm(self, name: str) -> Norm:
        return Norm(self.loader.tensor(f"{name}.weight"), self.loader.bias(name), getattr(self.config, self.eps_key))


class Mistral(Llama):
    def sliding_window(self, i: int) -> int | None:
        return self.config.sliding_window


class Phi3(Mistral):
    qkv, up = ["layers.{}.self_attn.qkv_proj"], ["layers.{}.mlp.gate_up_proj"]


class Qwen(Llama):
    """Also SmolLM3, in which some layers have no RoPE."""

    def sliding_window(self, i: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[i] == "sliding_attention" else None

    def rotary(self, i: int) -> RotaryEmbedding | None:
        """Layer i's RoPE. SmolLM3 has none in the layers whose entry in `no_rope_layers` is 0."""
        return super().rotary(i) if self.architecture != "SmolLM3ForCausalLM" or self.config.no_rope_layers[i] else None


def get_head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rope_parameters(model: Any) -> dict[str | None, tuple[str, Tensor, float]]:
    """The type, `inv_freq` and scale of RoPE: by layer type, or under None if all layers share them."""
    if (body := next((module for module in model.modules() if hasattr(module, "rotary_emb")), None)) is None:
        return {}
    rotary = type(body.rotary_emb)(body.config)  # built anew, since casting a model rounds its frequencies
    if isinstance(rotary.rope_type, str):
        return {None: (rotary.rope_type, rotary.inv_freq, rotary.attention_scaling)}
    return {
        name: (kind, getattr(rotary, f"{name}_inv_freq"), getattr(rotary, f"{name}_attention_scaling"))
        for name, kind in rotary.rope_type.items()
    }
