"""The registry of model families. Each is a builder, in its own file, that overrides where it differs from Llama."""

from typing import Any

from tiltlm_engine.models.families import gemma, gpt2, gpt_neox, granite, llama, olmo2
from tiltlm_engine.models.families.llama import TANH_GELUS, get_head_dim, rope_parameters

FAMILIES: dict[str, type[llama.Llama]] = {
    "LlamaForCausalLM": llama.Llama,
    "MistralForCausalLM": llama.Mistral,
    "Phi3ForCausalLM": llama.Phi3,
    **dict.fromkeys(("Qwen2ForCausalLM", "Qwen3ForCausalLM", "SmolLM3ForCausalLM"), llama.Qwen),
    "GraniteForCausalLM": granite.Granite,
    "Olmo2ForCausalLM": olmo2.Olmo2,
    "Gemma2ForCausalLM": gemma.Gemma2,
    **dict.fromkeys(("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"), gemma.Gemma3),
    "GPTNeoXForCausalLM": gpt_neox.GPTNeoX,
    "GPT2LMHeadModel": gpt2.GPT2,
}
STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the other types change with the sequence's length
PLAIN_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils")


def slow_path_reason(model: Any) -> str | None:
    """Why no family's builder reproduces this transformers model exactly, or None if one does."""
    if not (family := FAMILIES.get(type(model).__name__)):
        return f"{type(model).__name__} is not one of tiltlm's model families"
    # Quantised layers, adapters, subclasses and hooks all compute something that the weights alone do not tell.
    for name, module in model.named_modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if any(not getattr(x, "__module__", "").startswith("transformers.") for x in hooks) or "forward" in vars(
            module
        ):
            return f"{name or 'the model'} has a hook"
        if not type(module).__module__.startswith(PLAIN_MODULES):
            return f"{name or 'the model'} is a {type(module).__module__}.{type(module).__name__}"
    config = model.config.get_text_config()
    bidirectional = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if bidirectional or getattr(config, "add_cross_attention", False) or not getattr(config, "is_causal", True):
        return "its attention is not causal self-attention"
    if getattr(model.generation_config, "guidance_scale", None) not in (None, 1):
        return "its generation settings have a guidance_scale"
    if model.get_output_embeddings().bias is not None:
        return "its LM head has a bias"
    if (activation := getattr(config, family.activation_key)) not in (*TANH_GELUS, "silu" if family.gated else "gelu"):
        return f"its activation is {activation}"
    for kind, inv_freq, scale in rope_parameters(model).values():
        if kind not in STATIC_ROPE or (scale != 1 and 2 * len(inv_freq) != get_head_dim(config)):
            return f"its RoPE is of the type {kind}"
    return None
