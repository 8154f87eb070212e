"""Llama's builder, from which all others derive; and those of Mistral, Phi-3, Qwen and SmolLM3, which differ little."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.kv_cache.layout import KVCacheSpec
from tiltlm_engine.models.decoder import CausalLM, DecoderLayer
from tiltlm_engine.models.layers import Mixer, Module
from tiltlm_engine.models.layers.attention import Attention
from tiltlm_engine.models.layers.linear import Linear
from tiltlm_engine.models.layers.mlp import MLP
from tiltlm_engine.models.layers.rope import LongRope, RotaryEmbedding
from tiltlm_engine.models.loader.weights import WeightLoader
from tiltlm_kernels.attention import AttentionParams
from tiltlm_kernels.layers import Norm

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class Llama:
    """Builds a `CausalLM` from a transformers model's configuration and from named weights."""

    title = "Llama, SmolLM 2"  # in the manual's table of families
    no_cache_gradient: str | None = None  # as in `CausalLM`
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
        self.decoder, self.num_heads = model.get_decoder(), self.config.num_attention_heads
        self.ropes = rope_parameters(model)
        self.rotaries = {name: self._build_rotary(name, rope) for name, rope in self.ropes.items()}

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        """A setting of the language model's configuration that this builder would not honour, if there is one."""
        if (activation := getattr(config, cls.activation_key)) not in (*TANH_GELUS, "silu" if cls.gated else "gelu"):
            return f"the activation {activation}"
        return None

    def build(self, **options: Any) -> CausalLM:
        """Builds the model, except for its LM head. `options` are further fields of the `CausalLM`."""
        embedding, rotaries, loader = (
            self.loader.embedding(f"{self.embedding}.weight"),
            [*self.rotaries.values()],
            self.loader,
        )
        layers, norm = list(map(self.layer, range(self.config.num_hidden_layers))), self.norm(self.final_norm)
        options["short_rope_len"] = next((x.short_len for x in rotaries if isinstance(x, LongRope)), None)
        options["has_experts"] = any(".experts." in name for name in loader.source)
        options["no_cache_gradient"] = self.no_cache_gradient
        return CausalLM(embedding, layers, norm, [*rotaries], loader.ops, loader.dtype, self.tied, **options)

    def lm_head(self, model: CausalLM) -> tuple[Tensor, float]:
        """Returns the LM head's weight, and the soft cap of its logits."""
        return model.embed_tokens if self.tied else self.loader.embedding("lm_head.weight"), 0

    def layer(self, i: int) -> DecoderLayer:
        norms = self.norm(self.input_norm.format(i)), self.norm(self.mlp_norm.format(i))
        mixer, out_proj = self.mixer(i)
        return DecoderLayer(norms[0], mixer, out_proj, norms[1], self.mlp(i))

    def mixer(self, i: int) -> tuple[Mixer, Module]:
        """Layer i's mixer, and its output projection."""
        return self.attention(i), self.output_linear(self.out.format(i))

    def attention(self, i: int) -> Attention:
        params = self.attention_params(i)
        spec = KVCacheSpec(self.num_heads, self.num_kv_heads(i), self.head_dim(i), params.sliding_window)
        return Attention(i, self.qkv_proj(i), spec, params, self.rotary(i), self.qk_norms(i), self.loader.ops)

    def num_kv_heads(self, i: int) -> int:
        return self.config.num_key_value_heads if self.grouped_query else self.num_heads

    def head_dim(self, i: int = 0) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.num_heads

    def attention_params(self, i: int) -> AttentionParams:
        return AttentionParams(self.head_dim(i) ** -0.5, self.sliding_window(i))

    def sliding_window(self, i: int) -> int | None:
        """Layer i's attention window as transformers' masks apply it, or None for full attention, as in Llama."""
        return None  # not read from its attention modules, whose own setting serves only FlashAttention

    def rotary(self, i: int) -> RotaryEmbedding | None:
        """Layer i's RoPE, if the model has any. Under None is the one that all layers share."""
        return self.rotaries.get(None) or (self.rotaries[self.config.layer_types[i]] if self.rotaries else None)

    def qk_norms(self, i: int) -> tuple[Norm, Norm] | None:
        if f"layers.{i}.self_attn.q_norm.weight" not in self.loader.source:
            return None
        q_norm, k_norm = (self.norm(f"layers.{i}.self_attn.{name}_norm") for name in "qk")
        if order := self.rope_order():
            return q_norm._replace(weight=q_norm.weight[order]), k_norm._replace(weight=k_norm.weight[order])
        return q_norm, k_norm

    def qkv_proj(self, i: int) -> Module:
        return self.loader.linear([name.format(i) for name in self.qkv], self.permute_qkv, is_qkv=True)

    def rope_order(self) -> list[int] | None:
        """For partial RoPE, an order of a head's dimensions in which rotated pairs lie half a head apart."""
        pairs, half = max((len(rope.inv_freq) for rope in self.ropes.values()), default=0), self.head_dim() // 2
        if pairs in (0, half):
            return None
        return [
            *range(pairs),
            *range(2 * pairs, half + pairs),
            *range(pairs, 2 * pairs),
            *range(half + pairs, 2 * half),
        ]

    def permute_qkv(self, rows: Tensor) -> Tensor:
        """Puts each head of q and k in `rope_order`. One permutation of both changes no score."""
        if not (order := self.rope_order()):
            return rows
        heads = rows.unflatten(0, (-1, self.head_dim()))
        qk, v = heads.split([self.num_heads + self.num_kv_heads(0), self.num_kv_heads(0)])
        return torch.cat([qk[:, order], v]).flatten(0, 1)

    def mlp(self, i: int) -> Module:
        return self.dense_mlp([name.format(i) for name in self.up], self.down.format(i))

    def dense_mlp(self, up: list[str], down: str) -> MLP:
        return MLP(self.loader.linear(up), self.output_linear(down), self.gated, self.uses_tanh_gelu, self.loader.ops)

    @property
    def uses_tanh_gelu(self) -> bool:
        return getattr(self.config, self.activation_key) in TANH_GELUS

    def output_linear(self, name: str) -> Linear:
        """The linear layer that ends a residual branch."""
        return self.loader.linear([name])

    def norm(self, name: str) -> Norm:
        return Norm(self.loader.tensor(f"{name}.weight"), self.loader.bias(name), getattr(self.config, self.eps_key))

    def float32(self, name: str) -> Tensor:
        """Loads a small tensor that a kernel takes in float32, whatever the model's dtype."""
        return self.loader.source[name]().to(self.loader.device, torch.float32).contiguous()

    def _build_rotary(self, layer_type: str | None, rope: "RopeParameters") -> RotaryEmbedding:
        def whole_head(x: Tensor, value: float) -> Tensor:
            """Appends `value` for each pair of dimensions that does not rotate."""
            head_dim = self.head_dim(self.config.layer_types.index(layer_type) if layer_type else 0)
            return F.pad(x, (0, head_dim // 2 - len(x)), value=value).to(self.loader.device)

        scale = None if rope.scale == 1 else whole_head(torch.full_like(rope.inv_freq, rope.scale), 1)
        if rope.kind != "longrope":
            return RotaryEmbedding(whole_head(rope.inv_freq, 0), scale)
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        short_len = self.config.rope_parameters["original_max_position_embeddings"]
        long_inv_freq, _ = ROPE_INIT_FUNCTIONS["longrope"](self.config, seq_len=short_len + 1)
        return LongRope(whole_head(rope.inv_freq, 0), scale, whole_head(long_inv_freq, 0), short_len)


class Mistral(Llama):
    title = "Mistral"

    def sliding_window(self, i: int) -> int | None:
        return self.config.sliding_window


class Phi3(Mistral):
    title = "Phi-3, Phi-3.5, Phi-4"
    qkv, up = ["layers.{}.self_attn.qkv_proj"], ["layers.{}.mlp.gate_up_proj"]


class Qwen(Llama):
    """Also SmolLM3, in which some layers have no RoPE."""

    title = "Qwen 2, 2.5 and 3, SmolLM 3"

    def sliding_window(self, i: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[i] == "sliding_attention" else None

    def rotary(self, i: int) -> RotaryEmbedding | None:
        """Layer i's RoPE. SmolLM3 has none in the layers whose entry in `no_rope_layers` is 0."""
        return super().rotary(i) if self.architecture != "SmolLM3ForCausalLM" or self.config.no_rope_layers[i] else None


class RopeParameters(NamedTuple):
    kind: str
    inv_freq: Tensor
    scale: float


def rope_parameters(model: Any) -> dict[str | None, RopeParameters]:
    """A transformers model's RoPE: by layer type, or under None if all layers share it."""
    if not hasattr(decoder := model.get_decoder(), "rotary_emb"):
        return {}
    rotary = type(decoder.rotary_emb)(decoder.config)  # built anew, since casting a model rounds its frequencies
    if isinstance(rotary.rope_type, str):
        return {None: RopeParameters(rotary.rope_type, rotary.inv_freq, rotary.attention_scaling)}
    return {
        name: RopeParameters(kind, getattr(rotary, f"{name}_inv_freq"), getattr(rotary, f"{name}_attention_scaling"))
        for name, kind in rotary.rope_type.items()
    }
