"""Writes a transformers model as GGUF, so that llama.cpp runs the very same weights. It takes token ids, not text."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

import llama_cpp_worker

ARCHITECTURES = {"gpt2": "GPT2", "llama": "LLAMA", "qwen3_5_text": "QWEN35", "qwen3_moe": "QWEN3MOE"}
FLOAT32_MATRICES = "ffn_gate_inp", "ssm_conv1d", "position_embd"  # as llama.cpp's converter leaves them


def spawn_worker():
    """Returns a pool of one spawned process, whose threads and peak memory are separate from this one's."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def quantised_files(model, folder, pool):
    """Writes the model as int8 and int4 GGUF files, and returns their paths by that name."""
    write(model, exact := folder / "exact.gguf")
    paths = {weights: folder / f"{weights}.gguf" for weights in llama_cpp_worker.KINDS}
    for weights, path in paths.items():
        pool.submit(llama_cpp_worker.quantise, exact, path, weights).result()
    exact.unlink()
    return paths


def write(model, path):
    """Writes a model of ARCHITECTURES in float32, or with its matrices in bfloat16 if it has that dtype."""
    import gguf

    architecture = gguf.MODEL_ARCH[ARCHITECTURES[model.config.model_type]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _add_settings(writer, model.config)
    names, tensors = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers), []
    for name, tensor in _converted_tensors(model):
        name = name if name.startswith("blk.") else names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.dtype == torch.bfloat16 and tensor.ndim > 1 and not any(x in name for x in FLOAT32_MATRICES):
            array, kind = tensor.view(torch.int16).numpy(), gguf.GGMLQuantizationType.BF16
        else:
            array, kind = tensor.float().numpy(), gguf.GGMLQuantizationType.F32
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes, kind)
        tensors.append(array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for array in tensors:  # mostly views of the model's weights, which are copied one at a time
        writer.write_tensor_data(array.copy())
    writer.close()


def _add_settings(writer, config):
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type == "qwen3_5_text":
        assert config.linear_num_key_heads == config.linear_num_value_heads, "llama.cpp orders grouped heads otherwise"
        writer.add_rope_dimension_count(int(config.head_dim * config.rope_parameters["partial_rotary_factor"]))
        writer.add_rope_dimension_sections([11, 11, 10, 0])  # of M-RoPE, whose three positions are equal for text
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def _converted_tensors(model):
    """Yields each weight as llama.cpp lays it out, under a name that is llama.cpp's or that `gguf` maps to one."""
    config, family = model.config, model.config.model_type
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for name, tensor in weights.items():
        if family == "gpt2" and ".c_" in name and tensor.ndim == 2:
            yield name, tensor.T
        elif family == "llama" and ("q_proj" in name or "k_proj" in name):  # its RoPE rotates adjacent pairs
            yield name, tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate_proj", "up_proj"), tensor.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}.weight"), half
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", tensor
        elif ".linear_attn." in name:
            yield from _gated_delta_tensors(name, weights)
        elif family == "qwen3_5_text" and name.endswith("norm.weight"):  # transformers scales by 1 + weight
            yield name, 1 + tensor.float()
        else:
            yield name, tensor


def _gated_delta_tensors(name, weights):
    """Yields what becomes of one weight of a Gated DeltaNet. Projections are fused as by llama.cpp's converter."""
    prefix, _, suffix = name.partition("linear_attn.")
    block, tensor = f"blk.{prefix.split('.')[2]}", weights[name]
    if suffix == "in_proj_qkv.weight":
        yield f"{block}.attn_qkv_gate.weight", torch.cat([tensor, weights[name.replace("proj_qkv", "proj_z")]])
    elif suffix == "in_proj_b.weight":
        yield f"{block}.ssm_beta_alpha.weight", torch.cat([tensor, weights[name.replace("proj_b", "proj_a")]])
    elif suffix == "A_log":
        yield name, -tensor.float().exp()
    elif suffix == "dt_bias":
        yield f"{block}.ssm_dt.bias", tensor
    elif not suffix.startswith("in_proj"):
        yield name, tensor.squeeze(1) if suffix == "conv1d.weight" else tensor
