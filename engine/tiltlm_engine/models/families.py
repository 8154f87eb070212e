"""Builds a `Decoder` from a transformers model, if it honours that model in full."""

from typing import Any

from tiltlm_engine.models.blocks import GatedMlp, GeluMlp
from tiltlm_engine.models.decoder import Decoder, Layer
from tiltlm_engine.models.linear import Linear
from tiltlm_engine.models.placing import Placing
from tiltlm_kernels.layers import Norm

LLAMA_FAMILY = {f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")}
FAST_MODELS = "GPT-2 and the Llama family (Llama, SmolLM, Mistral, Qwen), without quantisation, adapters or hooks"
FIXED_ROTARY = ("default", "linear", "llama3", "yarn")  # the other kinds change with the length of the batch
PLAIN_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils")


def fits_fast_path(model: Any) -> bool:
    config, name = model.config, type(model).__name__
    # Quantised layers, adapters, subclasses and hooks all compute something that the weights alone do not tell.
    for module in model.modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        foreign = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]
        if foreign or not type(module).__module__.startswith(PLAIN_MODULES) or "forward" in vars(module):
            return False
    if not getattr(config, "is_causal", True) or getattr(model.get_output_embeddings(), "bias", None) is not None:
        return False
    if name == "GPT2LMHeadModel":
        return config.activation_function in ("gelu_new", "gelu_pytorch_tanh") and not config.add_cross_attention
    if name not in LLAMA_FAMILY:
        return False
    rotary, head_dim = model.model.rotary_emb, model.model.layers[0].self_attn.head_dim
    return config.hidden_act == "silu" and rotary.rope_type in FIXED_ROTARY and 2 * len(rotary.inv_freq) == head_dim


def build_decoder(model: Any, place: Placing) -> Decoder:
    return (_gpt2 if type(model).__name__ == "GPT2LMHeadModel" else _llama)(model, place)


def _gpt2(model: Any, place: Placing) -> Decoder:
    config, body = model.config, model.transformer
    head_dim = config.n_embd // config.n_head

    def norm(module: Any) -> Norm:
        return Norm(place(module.weight), place(module.bias), module.eps)

    def linear(module: Any) -> Linear:
        return place.linear([module.weight], [module.bias], transposed=True)

    def layer(number: int, block: Any) -> Layer:
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        return Layer(
            attention_norm=norm(block.ln_1),
            qkv=linear(block.attn.c_attn),
            attention_out=linear(block.attn.c_proj),
            mlp_norm=norm(block.ln_2),
            mlp=GeluMlp(linear(block.mlp.c_fc), linear(block.mlp.c_proj)),
            scale=scale / (number + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )

    return Decoder(
        embedding=place.embedding(body.wte.weight),
        layers=[layer(number, block) for number, block in enumerate(body.h)],
        final_norm=norm(body.ln_f),
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        tied=model.lm_head.weight is body.wte.weight,
        backend=place.backend,
        dtype=place.dtype,
        learned_positions=place(body.wpe.weight),
    )


def _llama(model: Any, place: Placing) -> Decoder:
    config, body = model.config, model.model

    def norm(module: Any) -> Norm:
        return Norm(place(module.weight), None, module.variance_epsilon)

    def linear(*modules: Any) -> Linear:
        return place.linear([module.weight for module in modules], [module.bias for module in modules])

    def layer(block: Any) -> Layer:
        attention = block.self_attn
        # Mistral's window is the whole model's; Qwen and SmolLM3 set one layer by layer.
        window = config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
        return Layer(
            attention_norm=norm(block.input_layernorm),
            qkv=linear(attention.q_proj, attention.k_proj, attention.v_proj),
            attention_out=linear(attention.o_proj),
            mlp_norm=norm(block.post_attention_layernorm),
            mlp=GatedMlp(linear(block.mlp.gate_proj, block.mlp.up_proj), linear(block.mlp.down_proj)),
            scale=attention.scaling,
            window=window,
            rotary=bool(getattr(attention, "use_rope", True)),
            qk_norms=(norm(attention.q_norm), norm(attention.k_norm)) if hasattr(attention, "q_norm") else None,
        )

    embedding = place.embedding(body.embed_tokens.weight)
    rotary = type(body.rotary_emb)(config)  # built anew, since casting a model rounds its frequencies
    return Decoder(
        embedding=embedding,
        layers=[layer(block) for block in body.layers],
        final_norm=norm(body.norm),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=body.layers[0].self_attn.head_dim,
        tied=model.lm_head.weight is body.embed_tokens.weight,
        backend=place.backend,
        dtype=place.dtype,
        rotary_frequencies=rotary.inv_freq.to(embedding.device),
        rotary_scale=rotary.attention_scaling,
    )
