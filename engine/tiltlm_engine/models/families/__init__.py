"""The registry of model families. Each is a builder, in its own file, that overrides where it differs from Llama."""

from typing import Any

from tiltlm_engine.models.families import gemma, gpt2, gpt_neox, granite, llama, olmo2
from tiltlm_engine.models.families.llama import TANH_GELUS, get_head_dim, rope_parameters

NATIVE_MODELS = (
    "GPT-2, GPT-NeoX, Gemma 2 and 3, Granite, OLMo 2, Phi-3 and the Llama family (Llama, SmolLM, Mistral, Qwen), "
    "without quantisation, unmerged adapters or hooks"
)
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


def fits_fast_path(model: Any) -> bool:
    """Whether a family's builder reproduces this transformers model exactly."""
    # Quantised layers, adapters, subclasses and hooks all compute something that the weights alone do not tell.
    for module in model.modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        foreign = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]
        if foreign or not type(module).__module__.startswith(PLAIN_MODULES) or "forward" in vars(module):
            return False
    config, family = model.config.get_text_config(), FAMILIES.get(type(model).__name__)
    unusual = any(getattr(config, name, False) for name in ("add_cross_attention", "use_bidirectional_attention"))
    if not family or unusual or not getattr(config, "is_causal", True):
        return False
    guided = getattr(model.generation_config, "guidance_scale", None) not in (None, 1)
    if guided or model.get_output_embeddings().bias is not None:
        return False
    if getattr(config, family.activation_key) not in (*TANH_GELUS, "silu" if family.gated else "gelu"):
        return False
    # With partial rotary embeddings, a scale would also reach the dimensions that do not rotate.
    ropes, head_dim = rope_parameters(model).values(), get_head_dim(config)
    return all(kind in STATIC_ROPE and (scale == 1 or 2 * len(inv_freq) == head_dim) for kind, inv_freq, scale in ropes)
