"""The registry of model families. Each is a builder, in its own file, that overrides where it differs from Llama."""

from typing import Any

from tiltlm_engine.models.families import (
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mixtral,
    olmo,
    qwen3_5,
)
from tiltlm_engine.models.families.llama import rope_parameters


def _and_multimodal(*names: str) -> list[str]:
    return [f"{name}For{kind}" for name in names for kind in ("CausalLM", "ConditionalGeneration")]


FAMILIES: dict[str, type[llama.Llama]] = {  # by transformers' class
    "LlamaForCausalLM": llama.Llama,
    **dict.fromkeys(("Qwen2ForCausalLM", "Qwen3ForCausalLM", "SmolLM3ForCausalLM"), llama.Qwen),
    "Qwen3MoeForCausalLM": mixtral.Qwen3Moe,
    **dict.fromkeys(_and_multimodal("Qwen3_5"), qwen3_5.Qwen3_5),
    **dict.fromkeys(_and_multimodal("Qwen3_5Moe"), qwen3_5.Qwen3_5Moe),
    "Gemma2ForCausalLM": gemma.Gemma2,
    **dict.fromkeys(_and_multimodal("Gemma3"), gemma.Gemma3),
    **dict.fromkeys(_and_multimodal("Gemma4", "Gemma4Unified"), gemma4.Gemma4),
    "GptOssForCausalLM": gpt_oss.GptOss,
    "MistralForCausalLM": llama.Mistral,
    **dict.fromkeys(("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration"), ministral3.Ministral3),
    "MixtralForCausalLM": mixtral.Mixtral,
    "Phi3ForCausalLM": llama.Phi3,
    "Olmo2ForCausalLM": olmo.Olmo2,
    "Olmo3ForCausalLM": olmo.Olmo3,
    "GraniteForCausalLM": granite.Granite,
    "GPTNeoXForCausalLM": gpt_neox.GPTNeoX,
    "GPT2LMHeadModel": gpt2.GPT2,
}
STATIC_ROPE = ("default", "linear", "llama3", "yarn", "proportional")  # the others change with the sequence's length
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
    if setting := family.unsupported_setting(config):
        return f"it has {setting}"
    for layer_type, rope in rope_parameters(model).items():
        if rope.kind not in STATIC_ROPE and (rope.kind != "longrope" or layer_type):
            return f"its RoPE is of the type {rope.kind}"
    return None
