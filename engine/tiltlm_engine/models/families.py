"""The families that the fast path runs, each as a description of where it differs from Llama."""

from dataclasses import dataclass, replace
from typing import Any, Literal

FAST_MODELS = (
    "GPT-2, GPT-NeoX, Gemma 2 and 3, Granite, OLMo 2, Phi-3 and the Llama family (Llama, SmolLM, Mistral, Qwen), "
    "without quantisation, unmerged adapters or hooks"
)
FIXED_ROTARY = ("default", "linear", "llama3", "yarn")  # the other kinds change with the length of the batch
PLAIN_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils")
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


@dataclass(frozen=True)
class Family:
    """Its strings name transformers' modules, and settings of the configuration."""

    body: str = "model"
    blocks: str = "layers"
    final_norm: str = "norm"
    learned_positions: str | None = None  # in place of a rotation
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_out: str = "o_proj"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    norms_before: tuple[str, str] | None = ("input_layernorm", "post_attention_layernorm")  # attention, and the MLP
    norms_after: tuple[str, str] | None = None
    activation: str = "hidden_act"
    gated: bool = True
    grouped: bool = True  # query heads may share a key head
    parallel: str | None = None
    transposed: bool = False  # its matrices are [in, out]
    qkv_by_head: bool = False  # each head's q, k and v lie together
    whole_qk_norms: bool = False  # over all heads at once
    norm_offset: float = 0.0  # added to each norm's weight
    sliding: Literal["none", "all", "layer_types"] = "none"  # the layers whose mask has the sliding window
    attention_cap: str | None = None
    logit_cap: str | None = None
    scales_embedding: bool = False  # by the root of its width
    multipliers: bool = False  # of the embedding, each branch and the logits


GEMMA = Family(
    norms_before=("input_layernorm", "pre_feedforward_layernorm"),
    norms_after=("post_attention_layernorm", "post_feedforward_layernorm"),
    activation="hidden_activation",
    norm_offset=1.0,
    logit_cap="final_logit_softcapping",
    scales_embedding=True,
    sliding="layer_types",
)
FAMILIES = {
    "LlamaForCausalLM": Family(),
    **{f"{name}ForCausalLM": Family(sliding="layer_types") for name in ("Qwen2", "Qwen3", "SmolLM3")},
    "MistralForCausalLM": Family(sliding="all"),
    "Phi3ForCausalLM": Family(qkv=("qkv_proj",), up=("gate_up_proj",), sliding="all"),
    "GraniteForCausalLM": Family(multipliers=True),
    "Olmo2ForCausalLM": Family(norms_before=None, norms_after=GEMMA.norms_after, whole_qk_norms=True),
    "Gemma2ForCausalLM": replace(GEMMA, attention_cap="attn_logit_softcapping"),
    "Gemma3ForCausalLM": GEMMA,
    "Gemma3ForConditionalGeneration": replace(GEMMA, body="model.language_model", logit_cap=None),
    "GPTNeoXForCausalLM": Family(
        body="gpt_neox",
        final_norm="final_layer_norm",
        attention="attention",
        qkv=("query_key_value",),
        attention_out="dense",
        up=("dense_h_to_4h",),
        down="dense_4h_to_h",
        gated=False,
        grouped=False,
        parallel="use_parallel_residual",
        qkv_by_head=True,
    ),
    "GPT2LMHeadModel": Family(
        body="transformer",
        blocks="h",
        final_norm="ln_f",
        learned_positions="wpe",
        attention="attn",
        qkv=("c_attn",),
        attention_out="c_proj",
        up=("c_fc",),
        down="c_proj",
        norms_before=("ln_1", "ln_2"),
        activation="activation_function",
        gated=False,
        grouped=False,
        transposed=True,
    ),
}


def fits_fast_path(model: Any) -> bool:
    """Whether the fast path honours the model in full."""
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
    if getattr(config, family.activation) not in (*TANH_GELUS, "silu" if family.gated else "gelu"):
        return False
    # Dimensions that do not turn would be scaled with those that do.
    kinds = rotary_kinds(model.get_submodule(family.body)).values()
    return all(kind in FIXED_ROTARY and (scale == 1 or 2 * len(own) == head_dim(config)) for kind, own, scale in kinds)


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotary_kinds(body: Any) -> dict[str | None, tuple[str, Any, float]]:
    """Each rotation's kind, frequencies and scale: by the type of layer, or under None if all layers have one."""
    if not hasattr(body, "rotary_emb"):
        return {}
    rotary = type(body.rotary_emb)(body.config)  # built anew, since casting a model rounds its frequencies
    if isinstance(rotary.rope_type, str):
        return {None: (rotary.rope_type, rotary.inv_freq, rotary.attention_scaling)}
    return {
        name: (kind, getattr(rotary, f"{name}_inv_freq"), getattr(rotary, f"{name}_attention_scaling"))
        for name, kind in rotary.rope_type.items()
    }
