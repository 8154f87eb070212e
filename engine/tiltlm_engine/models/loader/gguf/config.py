"""The transformers config of a GGUF model. Each architecture has a function that translates its metadata.

transformers' own translation covers fewer architectures, and drops settings such as RoPE's scaling. Here a setting
that nothing reads is an error.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.models.loader.gguf.file import GGUFFile

Config = dict[str, Any]
REQUIRED: Any = object()
NOT_MODELS = {  # by general.type or general.architecture
    "mmproj": "a vision or audio projector",
    "clip": "a vision or audio projector",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "controlvector": "a steering vector",
}
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN_KEYS = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor"}
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


class Settings:
    """An architecture's metadata, without its prefix. It tracks which keys have been read.

    A tensor that only holds settings, such as RoPE's, is popped from the file's `tensors` as it is read.
    """

    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.architecture, self.tensors, prefix = architecture, file.tensors, f"{architecture}."
        self._values = {key.removeprefix(prefix): x for key, x in file.metadata.items() if key.startswith(prefix)}
        self.unread = set(self._values)
        self.num_layers = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < self.num_layers < len(self.tensors):
            raise TiltError(f"it states {self.num_layers:,} layers, and has {len(self.tensors):,} tensors")

    def __call__(self, key: str, default: Any = REQUIRED) -> Any:
        self.unread.discard(key)
        if default is REQUIRED and key not in self._values:
            raise TiltError(f"it lacks the setting {self.architecture}.{key}")
        return self._values.get(key, default)

    def expect(self, key: str, value: Any) -> None:
        """Accepts the key only with this value, or absent."""
        if (found := self(key, value)) != value:
            raise TiltError(f"its {self.architecture}.{key} is {found}, and only {value} is supported")

    def per_layer(self, key: str, default: Any = REQUIRED) -> list[Any]:
        value = self(key, default)
        return value[: self.num_layers] if isinstance(value, list) else [value] * self.num_layers

    def layer_types(self, key: str, period: int, kind: str = "sliding_attention") -> list[str]:
        """The key holds a flag for each layer of this `kind`, or else the period of the layers with full attention."""
        pattern = self(key, period)
        flags = pattern if isinstance(pattern, list) else [(i + 1) % pattern for i in range(self.num_layers)]
        return [kind if flag else "full_attention" for flag in flags[: self.num_layers]]


def read_config(file: GGUFFile) -> Any:
    from transformers import AutoConfig

    architecture = file.metadata.get("general.architecture")
    if kind := NOT_MODELS.get(file.metadata.get("general.type", "")) or NOT_MODELS.get(architecture or ""):
        raise TiltError(f"it is {kind}, and not a language model")
    if architecture not in ARCHITECTURES:
        raise TiltError(f"its architecture is {architecture!r}, and GGUF is read only for {', '.join(ARCHITECTURES)}")
    if "token_embd.weight" not in file.tensors:
        raise TiltError("it lacks the tensor token_embd.weight")
    settings = Settings(file, architecture)
    config = _sizes(settings) | ARCHITECTURES[architecture](settings)
    if ignored := sorted([*settings.unread, *(key for key in file.metadata if "hadamard" in key)]):
        raise TiltError(f"tiltlm would ignore its settings {preview(ignored)}, and so give wrong output")
    return AutoConfig.for_model(**config, bos_token_id=None, eos_token_id=None, pad_token_id=None)


def _sizes(s: Settings) -> Config:
    s("vocab_size", None)  # the embedding's rows count
    s.expect("attention.causal", True)
    return {
        "vocab_size": s.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in s.tensors,
        "num_hidden_layers": s.num_layers,
        "max_position_embeddings": s("context_length"),
        "hidden_size": s("embedding_length"),
        "num_attention_heads": s("attention.head_count"),
    }


def _decoder(s: Settings, model_type: str, partial_rope: bool = False) -> Config:
    """The settings that all descendants of Llama have."""
    head_dim = s("attention.key_length", s("embedding_length") // s("attention.head_count"))
    s.expect("attention.value_length", head_dim)
    rope = _rope(s)
    if not partial_rope:
        s.expect("rope.dimension_count", head_dim)
    elif (rotary_dim := s("rope.dimension_count", head_dim)) < head_dim:
        rope["partial_rotary_factor"] = (rotary_dim + 1e-9) / head_dim  # transformers rounds the product down
    else:
        rope["partial_rotary_factor"] = 1.0
    return {
        "model_type": model_type,
        "head_dim": head_dim,
        "num_key_value_heads": s.per_layer("attention.head_count_kv", s("attention.head_count"))[0],
        "intermediate_size": s.per_layer("feed_forward_length", 1)[0],  # a model with only experts may have none
        "rms_norm_eps": s("attention.layer_norm_rms_epsilon"),
        "attention_bias": any(name.endswith("attn_output.bias") for name in s.tensors),
        "rope_parameters": rope,
    }


def _rope(s: Settings) -> Config:
    rope = {"rope_type": "default", "rope_theta": s("rope.freq_base", 10000.0)}
    factor, original = s("rope.scaling.factor", 0) or 1.0, s("rope.scaling.original_context_length", None)
    s("rope.scaling.finetuned", None)  # only a record of how the model was trained
    kind = s("rope.scaling.type", "linear")
    if kind == "yarn":
        s.expect("rope.scaling.yarn_ext_factor", 1)
        given = {name: s(f"rope.scaling.yarn_{key}", None) for key, name in YARN_KEYS.items()}
        if mscale_all_dim := s("rope.scaling.yarn_log_multiplier", 0):
            given |= {"mscale": 1.0, "mscale_all_dim": mscale_all_dim}
        given["truncate"] = s("rope.scaling.yarn_truncate", False if s.architecture == "gpt-oss" else None)
        given["original_max_position_embeddings"] = original or s("context_length")
        return rope | {"rope_type": kind, "factor": factor} | {key: x for key, x in given.items() if x is not None}
    if "rope_factors_long.weight" in s.tensors:
        factors = {f"{x}_factor": s.tensors.pop(f"rope_factors_{x}.weight").read().tolist() for x in ("long", "short")}
        scales = {"attention_factor": s("rope.scaling.attn_factor", 1.0), "factor": s("context_length") / original}
        return rope | factors | scales | {"rope_type": "longrope", "original_max_position_embeddings": original}
    if kind not in ("linear", "none"):
        raise TiltError(f"its RoPE scaling is of the type {kind}, which is not supported")
    return rope | {"rope_type": kind, "factor": factor} if kind == "linear" and factor != 1 else rope


def _llama3_rope(rope: Config, divisors: torch.Tensor) -> Config:
    """Llama 3's scaling is stored as a divisor for each frequency. This checks that its usual settings give those."""
    factor, (low, high, original) = divisors.max().item(), LLAMA3_ROPE.values()
    turns = original / (2 * math.pi) * rope["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
    unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    if rope["rope_type"] != "default" or not (1 / divisors).allclose(unscaled + (1 - unscaled) / factor, rtol=1e-3):
        raise TiltError("its tensor rope_freqs.weight is not Llama 3's scaling of RoPE")
    return rope | LLAMA3_ROPE | {"rope_type": "llama3", "factor": factor}


def _experts(s: Settings) -> Config:
    return {"num_experts": s("expert_count"), "num_experts_per_tok": s("expert_used_count")}


def _llama(s: Settings, model_type: str = "llama") -> Config:
    config: Config = _decoder(s, model_type) | {"mlp_bias": "blk.0.ffn_down.bias" in s.tensors}
    if divisors := s.tensors.pop("rope_freqs.weight", None):
        config["rope_parameters"] = _llama3_rope(config["rope_parameters"], divisors.read())
    experts = {"num_local_experts": s("expert_count", 0), "num_experts_per_tok": s("expert_used_count", 0)}
    is_mixtral = experts["num_local_experts"] and model_type == "llama"
    return config | experts | {"model_type": "mixtral", "sliding_window": None} if is_mixtral else config


def _mistral3(s: Settings) -> Config:
    if not (beta := s("attention.temperature_scale", 0)):
        return _llama(s)
    config = _decoder(s, "ministral3")
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


def _smollm3(s: Settings) -> Config:
    has_rope = [int(kind != "full_attention") for kind in s.layer_types("attention.rope_pattern", 4)]
    return _llama(s, "smollm3") | {"no_rope_layers": has_rope}


def _granite(s: Settings) -> Config:
    s.expect("rope.scaling.finetuned", True)  # in Granite, False turns RoPE off
    config = _llama(s, "granite")
    return config | {
        "attention_multiplier": s("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": s("embedding_scale", 1.0),
        "residual_multiplier": s("residual_scale", 1.0),
        "logits_scaling": s("logit_scale"),
    }


def _phi3(s: Settings) -> Config:
    original = s("rope.scaling.original_context_length", s("context_length"))
    extra = {"sliding_window": s("attention.sliding_window", 0) or None, "original_max_position_embeddings": original}
    return _decoder(s, "phi3", partial_rope=True) | extra


def _olmo2(s: Settings) -> Config:
    if not s("attention.sliding_window", 0):
        return _decoder(s, "olmo2")
    return _with_sliding_layers(s, _decoder(s, "olmo3"), 4, s("rope.freq_base", 10000.0))


def _with_sliding_layers(s: Settings, config: Config, period: int, sliding_theta: float | None = None) -> Config:
    """Adds the window and the layers' types. With `sliding_theta`, the sliding layers have a RoPE of their own."""
    if sliding_theta:
        sliding = {"rope_type": "default", "rope_theta": s("rope.freq_base_swa", sliding_theta)}
        config["rope_parameters"] = {"sliding_attention": sliding, "full_attention": config["rope_parameters"]}
    window = s("attention.sliding_window", 0)
    types = s.layer_types("attention.sliding_window_pattern", period if window else 1)
    return config | {"sliding_window": window or s("context_length"), "layer_types": types}


def _gemma2(s: Settings) -> Config:
    config = _with_sliding_layers(s, _decoder(s, "gemma2"), 2)
    return config | _gemma_scales(s) | {"attn_logit_softcapping": s("attn_logit_softcapping", 50.0)}


def _gemma3(s: Settings) -> Config:
    return _with_sliding_layers(s, _decoder(s, "gemma3_text"), 6, 10000.0) | _gemma_scales(s)


def _gemma_scales(s: Settings) -> Config:
    """GGUF does not store the queries' scale. It is the head's size, except in the 27B models."""
    is_27b = s.num_layers == GEMMA_27B_LAYERS[s.architecture]
    scalar = s("embedding_length") // s("attention.head_count") if is_27b else s("attention.key_length")
    return {"query_pre_attn_scalar": scalar, "final_logit_softcapping": s("final_logit_softcapping", 0) or None}


def _gemma4(s: Settings) -> Config:
    config = _with_sliding_layers(s, _decoder(s, "gemma4_text"), 6, 10000.0)
    head_dim, types = s("attention.key_length_swa"), config["layer_types"]
    s.expect("attention.value_length_swa", head_dim)
    s.expect("rope.dimension_count_swa", head_dim)
    # In the layers with full attention, the frequencies that do not rotate are divided by a huge number.
    divisors = s.tensors.pop("rope_freqs.weight").read() if "rope_freqs.weight" in s.tensors else torch.zeros(1)
    rotating, rope = int((divisors == 1).sum()), config["rope_parameters"]["full_attention"]
    if rope["rope_type"] != "default" or not (divisors[rotating:] > 1e20).all():
        raise TiltError("its tensor rope_freqs.weight is not Gemma 4's partial RoPE")
    rope |= {"rope_type": "proportional", "partial_rotary_factor": rotating / len(divisors)}
    kv_heads = dict(zip(types, s.per_layer("attention.head_count_kv"), strict=True))
    table, widths = s.tensors.get("per_layer_token_embd.weight"), s.per_layer("feed_forward_length")
    first_full, num_experts = f"blk.{types.index('full_attention')}", s("expert_count", 0)
    return config | {
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads.get("sliding_attention", kv_heads["full_attention"]),
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in s.tensors
        and f"{first_full}.attn_v.weight" not in s.tensors,
        "num_kv_shared_layers": s("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": s("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 0,
        "final_logit_softcapping": s("final_logit_softcapping", 0) or None,
        "enable_moe_block": bool(num_experts),
        "num_experts": num_experts or None,
        "top_k_experts": s("expert_used_count", None),
        "moe_intermediate_size": s("expert_feed_forward_length", None),
    }


def _qwen3_moe(s: Settings) -> Config:
    s.expect("expert_shared_feed_forward_length", 0)
    experts = _experts(s) | {"moe_intermediate_size": s("expert_feed_forward_length"), "norm_topk_prob": True}
    return _decoder(s, "qwen3_moe") | experts


def _qwen3_5(s: Settings, model_type: str = "qwen3_5_text") -> Config:
    config, interval = _decoder(s, model_type, partial_rope=True), s("full_attention_interval", 4)
    config["rope_parameters"] |= {"mrope_section": s("rope.dimension_sections")[:3], "mrope_interleaved": True}
    return config | {
        "layer_types": s.layer_types("attention.recurrent_layers", interval, "linear_attention"),
        "linear_conv_kernel_dim": s("ssm.conv_kernel"),
        "linear_num_key_heads": s("ssm.group_count"),
        "linear_key_head_dim": s("ssm.state_size"),
        "linear_num_value_heads": s("ssm.time_step_rank"),
        "linear_value_head_dim": s("ssm.inner_size") // s("ssm.time_step_rank"),
    }


def _qwen3_5_moe(s: Settings) -> Config:
    sizes = {"moe_intermediate_size": s("expert_feed_forward_length")}
    sizes["shared_expert_intermediate_size"] = s("expert_shared_feed_forward_length")
    return _qwen3_5(s, "qwen3_5_moe_text") | _experts(s) | sizes


def _gpt_oss(s: Settings) -> Config:
    config = _with_sliding_layers(s, _decoder(s, "gpt_oss"), 2) | {"intermediate_size": s("expert_feed_forward_length")}
    return config | {"num_local_experts": s("expert_count"), "num_experts_per_tok": s("expert_used_count")}


def _gpt2(s: Settings) -> Config:
    eps = s("attention.layer_norm_epsilon")
    return {"model_type": "gpt2", "n_inner": s("feed_forward_length"), "layer_norm_epsilon": eps}


ARCHITECTURES: dict[str, Callable[[Settings], Config]] = {  # by general.architecture
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": lambda s: _decoder(s, "qwen2"),
    "qwen3": lambda s: _decoder(s, "qwen3"),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
