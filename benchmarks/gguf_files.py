"""Writes a GPT-2 or a Llama as GGUF, so that llama.cpp runs the very same weights. It takes token ids, not text."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import llama_cpp_worker


def spawn_worker():
    """Returns a pool of one spawned process, whose threads and peak memory are separate from this one's."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def quantised_files(model, folder, pool):
    """Writes the model as int8 and int4 GGUF files, and returns their paths by that name."""
    write(model, exact := folder / "float32.gguf")
    paths = {weights: folder / f"{weights}.gguf" for weights in llama_cpp_worker.KINDS}
    for weights, path in paths.items():
        pool.submit(llama_cpp_worker.quantise, exact, path, weights).result()
    exact.unlink()
    return paths


def write(model, path):
    import gguf

    config, is_gpt2 = model.config, model.config.model_type == "gpt2"
    writer, heads = gguf.GGUFWriter(path, config.model_type), config.num_attention_heads
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(heads)
    if is_gpt2:
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.GPT2 if is_gpt2 else gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers
    )
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().float()
        if is_gpt2 and ".c_" in name and tensor.ndim == 2:
            tensor = tensor.T
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs in RoPE, and not halves
            tensor = tensor.unflatten(0, (-1, 2, config.hidden_size // heads // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
