"""The random models behind tests/recorded/gguf/, whose files llama.cpp's own converter wrote. To write them again:

python tests/gguf_models.py LLAMA_CPP_SOURCES [NAME ...]
"""

import copy
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

import tiny

FOLDER, VOCAB_SIZE = Path(__file__).parent / "recorded" / "gguf", 264
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
DECODER = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-3}
ROPE = {"rope_type": "default", "rope_theta": 300.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16, "beta_fast": 2.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
LONGROPE = ROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.5, "short_factor": [1.0, 3.0]}
LONGROPE |= {"long_factor": [2.0, 5.0], "original_max_position_embeddings": 64}
MINISTRAL3 = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.5}
WINDOW, TIED = {"sliding_window": 5}, {"tie_word_embeddings": True}
ALTERNATING = ["sliding_attention", "full_attention"]
GEMMA = WINDOW | {"query_pre_attn_scalar": 8, "final_logit_softcapping": 2.0}
GEMMA3_ROPE = {"sliding_attention": ROPE, "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}
GEMMA4_FULL = {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.25}
GEMMA4 = WINDOW | {"global_head_dim": 16, "layer_types": ALTERNATING, "final_logit_softcapping": 2.0}
GEMMA4 |= {"rope_parameters": {"sliding_attention": ROPE, "full_attention": GEMMA4_FULL}}
GEMMA4_SMALL = {"num_hidden_layers": 4, "layer_types": 2 * ALTERNATING, "num_kv_shared_layers": 2}
GEMMA4_SMALL |= {
    "hidden_size_per_layer_input": 2,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "use_double_wide_mlp": True,
}
GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 8}
QWEN3_5 = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_key_head_dim": 8}
QWEN3_5 |= {"linear_num_value_heads": 6, "linear_value_head_dim": 4, "linear_conv_kernel_dim": 3}
QWEN3_5 |= {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]}}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}
MODELS = {  # by file name: the model type, and settings that are not its defaults
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
    "llama3": ("llama", TIED | {"rope_parameters": LLAMA3, "max_position_embeddings": 131072}),
    "mixtral": ("mixtral", TIED | LOCAL_EXPERTS),
    "ministral3": ("ministral3", TIED | {"rope_parameters": MINISTRAL3}),
    "smollm3": ("smollm3", TIED | {"num_hidden_layers": 4}),
    "granite": ("granite", TIED | GRANITE | {"head_dim": 4}),
    "phi3": (
        "phi3",
        TIED | {"num_attention_heads": 2, "rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    ),
    "olmo2": ("olmo2", TIED),
    "olmo3": ("olmo3", TIED | WINDOW | {"layer_types": ALTERNATING, "rope_scaling": YARN | {"attention_factor": 1.5}}),
    "qwen2": ("qwen2", TIED | {"rope_parameters": ROPE}),
    "qwen3": ("qwen3", TIED | {"rope_parameters": ROPE | {"rope_type": "linear", "factor": 2.0}}),
    "qwen3-moe": ("qwen3_moe", TIED | EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", TIED | QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", TIED | QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 12}),
    "qwen3.5-moe-fused": ("qwen3_5_moe_text", TIED | QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 12}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
    "gemma4-small": ("gemma4_text", GEMMA4 | GEMMA4_SMALL),
    "gemma4-moe": ("gemma4_text", GEMMA4 | GEMMA4_LARGE | GEMMA4_MOE | {"hidden_size_per_layer_input": 0}),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | GEMMA4_LARGE),
    "gpt-oss": ("gpt_oss", TIED | WINDOW | LOCAL_EXPERTS | {"rope_parameters": YARN | {"truncate": False}}),
    "gpt2": ("gpt2", {"n_ctx": 256, "layer_norm_epsilon": 1e-3}),
}


def model(name):
    """Returns the transformers model. Its weights depend only on their names, and bfloat16 holds them exactly."""
    family, settings = MODELS[name]
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    settings = SIZES | ({} if family == "gpt2" else DECODER) | ids | settings
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    result = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, tensor in reversed(result.state_dict().items()):
        values = np.random.RandomState(zlib.crc32(key.encode())).normal(0, 0.3, tuple(tensor.shape))
        tensor.copy_(torch.from_numpy(values + ("norm" in key or "ln_" in key or "scal" in key)).bfloat16())
    return result


def rewrite(name, path, metadata=None, tensors=None, **options):
    """Copies a recorded file with changes. `tensors` has (array, ggml type) pairs, and None removes an entry."""
    import gguf

    reader = gguf.GGUFReader(FOLDER / f"{name}.gguf")
    metadata = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")} | (metadata or {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in ({x.name: (x.data, x.tensor_type) for x in reader.tensors} | (tensors or {})).items():
        if tensor:
            writer.add_tensor(key, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(folder, path, **options):
    """Runs llama.cpp's converter, which must be told the tokenizer's kind, as it knows only real ones."""
    import conversion
    import gguf

    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    converter = conversion.get_model_class(
        architecture.replace("UnifiedForCausalLM", "UnifiedForConditionalGeneration")
    )
    conversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    converter.set_vocab = conversion.TextModel._set_vocab_gpt2
    conversion.get_model_class("Qwen3_5ForCausalLM").no_mtp = conversion.get_model_class(
        "Qwen3_5MoeForCausalLM"
    ).no_mtp = True
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, path, model_name=path.stem, eager=True, **options).write()


def main(sources, *names):
    sys.path[:0] = [sources, f"{sources}/gguf-py"]
    FOLDER.mkdir(exist_ok=True)
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model(name).save_pretrained(folder)
            tiny.tokenizer(VOCAB_SIZE - 1).save_pretrained(folder)
            options = {"fuse_gate_up_exps": True, "fuse_qkv": True} if name.endswith("-fused") else {}
            convert(Path(folder), FOLDER / f"{name}.gguf", **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
