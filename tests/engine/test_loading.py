"""Loading checkpoints with unused tensors, multimodal models and compiled models, against transformers."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from tiltlm import Engine, Steer, TiltError, Vector
from tiltlm.evaluation import evaluate

PROMPT = [5, 6, 7, 8]
each_weight_format = pytest.mark.parametrize("weights", [None, "int8"])


def save_with_extra_tensors(folder, model, tensors):
    file = tiny.save_model(folder, model) / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items()} | tensors, file, {"format": "pt"})
    return folder


def save_as_fp8(folder, model):
    """Saves the model with FP8 weights and `weight_scale` tensors, as NVIDIA's Model Optimizer does."""
    tensors = {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            scale = weight.abs().max() / 448
            tensors |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    return save_with_extra_tensors(folder, model, tensors)


@each_weight_format
@pytest.mark.parametrize("declared", [True, False])
def test_fp8_weights_in_an_unknown_scheme_are_refused(tmp_path, weights, declared):
    model = tiny.model("llama")
    if declared:
        model.config.quantization_config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    with pytest.raises(TiltError, match="cannot quantise" if weights and declared else "ignore .*weight_scale"):
        Engine(save_as_fp8(tmp_path, model), weights=weights)


def test_fp8_weights_are_refused_after_transformers_has_dropped_the_scales(tmp_path):
    model = tiny.model("llama")
    model.config.quantization_config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(save_as_fp8(tmp_path, model))
    with pytest.raises(TiltError, match="modelopt"):
        tiny.engine_for(loaded)


@pytest.mark.parametrize("role", ["classifier", "perplexity_model"])
def test_evaluation_refuses_fp8_weights_in_an_unknown_scheme(tmp_path, role):
    model = tiny.model("llama")
    if role == "classifier":
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    models = {"classifier": None, "perplexity_model": None, role: save_as_fp8(tmp_path, model)}
    with pytest.raises(TiltError, match="ignore .*weight_scale"):
        evaluate([{"text": "The lake", "label": "positive"}], **models)


@each_weight_format
@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("llama", "model.layers.0.self_attn.q_proj.bias"),
        ("llama", "model.layers.1.self_attn.q_norm.weight"),
        ("llama", "model.layers.0.mlp.up_proj.lora_A.weight"),
        ("llama", "model.layers.2.mlp.up_proj.weight"),
        ("llama", "model.embed_norm.weight"),
        ("llama", "lm_head.bias"),
        ("gpt2", "h.0.mlp.c_fc.SCB"),
    ],
)
def test_an_unused_tensor_that_would_change_the_output_is_refused_by_name(tmp_path, weights, family, key):
    with pytest.raises(TiltError, match=f"ignore .*{key}"):
        Engine(save_with_extra_tensors(tmp_path, tiny.model(family), {key: torch.ones(32)}), weights=weights)


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("gpt2", {}, ["h.0.attn.bias", "transformer.h.1.attn.masked_bias", "multiple_choice_head.summary.weight"]),
        ("gpt_neox", {}, [f"gpt_neox.layers.0.attention.{x}" for x in ("bias", "masked_bias", "rotary_emb.inv_freq")]),
        ("llama", {}, ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight", "score.weight"]),
        ("llama", {}, ["model.vision_tower.blocks.0.weight", "model.mm_projector.0.bias", "visual.merger.weight"]),
        ("qwen2", {}, ["mtp.fc.weight", "model.mtp_layers.0.input_proj.weight", "model.layers.0.self_attn.k_scale"]),
        ("qwen2", {"num_nextn_predict_layers": 1}, ["model.layers.2.eh_proj.weight"]),
    ],
)
def test_a_checkpoint_with_harmless_unused_tensors_loads(tmp_path, family, settings, keys):
    model = tiny.model(family, intermediate_size=48, **settings)
    save_with_extra_tensors(tmp_path, model, {key: torch.ones(4) for key in keys})
    tiny.assert_logprobs_match(Engine(tmp_path, dtype="float32"), model, PROMPT)
    engines = Engine(tmp_path, dtype="float32", weights="int8"), tiny.engine_for(model, weights="int8")
    loaded, expected = (engine.generate(PROMPT, max_tokens=4, logprobs=5, seed=0)[0].logprobs for engine in engines)
    assert loaded == expected


@each_weight_format
@pytest.mark.parametrize("name", ["model.safetensors", "model-00002-of-*", "tokenizer.json"])
def test_a_git_lfs_pointer_among_a_models_files_is_named(tmp_path, weights, name):
    tiny.save_model(tmp_path, tiny.model(), max_shard_size="100KB" if "*" in name else "1GB")
    [file] = tmp_path.glob(name)
    file.write_text(tiny.LFS_POINTER)
    with pytest.raises(TiltError, match=f"{file.name}: this is a Git LFS pointer.*git lfs pull"):
        Engine(tmp_path, weights=weights)


def test_a_git_lfs_pointer_in_place_of_an_unused_file_is_ignored(tmp_path):
    (tiny.save_model(tmp_path, tiny.model()) / "pytorch_model.bin").write_text(tiny.LFS_POINTER)
    tiny.assert_logprobs_match(Engine(tmp_path, dtype="float32"), tiny.model(), PROMPT)


def compile_module(model):
    return torch.compile(model, backend="eager")


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compile_under_peft(model):
    return peft.get_peft_model(compile_module(model), peft.LoraConfig(target_modules=["q_proj"]))  # a zero update


def compile_in_place(model):
    model.compile(backend="eager")
    return model


@pytest.mark.parametrize("family", ["llama", "opt"])
@pytest.mark.parametrize("compile_model", [compile_module, compile_forward, compile_under_peft, compile_in_place])
def test_a_compiled_model_gives_the_plain_models_beams_and_steering(family, compile_model):
    engine, plain = tiny.engine_for(compile_model(tiny.model(family))), tiny.engine(family)
    for fields in ({"num_beams": 3, "n": 3}, {"temperature": 0, "controls": [Steer(tiny.vector())]}):
        actual = engine.generate(PROMPT, max_tokens=6, **fields)
        expected = plain.generate(PROMPT, max_tokens=6, **fields)
        assert [x.token_ids for x in actual] == [x.token_ids for x in expected]


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl", "qwen3_5"])
def test_a_multimodal_model_runs_as_its_language_model(tmp_path, family):
    model = tiny.multimodal(family)
    engine, prompts = Engine(tiny.save_model(tmp_path, model), dtype="float32"), [PROMPT, tiny.random_prompt(11)]
    tiny.assert_logprobs_match(engine, model, PROMPT)
    for beams in (1, 3):
        greedy = {"temperature": 0} if beams == 1 else {}
        completions = engine.generate(prompts, num_beams=beams, max_tokens=5, **greedy)
        expected = [model.generate(torch.tensor([x]), num_beams=beams, max_new_tokens=5)[0, len(x) :] for x in prompts]
        assert [completion.token_ids for completion in completions] == [ids.tolist() for ids in expected]
    assert engine.fast_path == (family != "qwen3_vl")


GEMMA3N = {
    "intermediate_size": [48, 48],
    "head_dim": 8,
    "vocab_size_per_layer_input": 420,
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
    "num_kv_shared_layers": 0,
    "layer_types": ["sliding_attention", "full_attention"],
}
DEEPSEEK_V4 = {
    "head_dim": 16,
    "num_key_value_heads": 1,
    "q_lora_rank": 8,
    "o_lora_rank": 8,
    "o_groups": 2,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 2,
    "index_head_dim": 16,
}


@pytest.mark.parametrize(
    ("build", "stream"),
    [
        pytest.param(lambda: tiny.model("gemma3n_text", **GEMMA3N), 0, id="gemma3n"),
        pytest.param(lambda: tiny.model("deepseek_v4", **DEEPSEEK_V4), ..., id="hyper-connections"),
        pytest.param(lambda: tiny.multimodal("mistral3"), ..., id="a larger vision tower"),
    ],
)
def test_a_vector_is_added_to_the_residual_stream(build, stream):
    model, direction = build(), tiny.vector().directions[0]
    engine = tiny.engine_for(model)

    def add(_module, _inputs, states):
        states[stream] += direction

    with model.get_decoder().layers[0].register_forward_hook(add):
        steer = Steer(Vector({0: direction}), strength=1, positions="all")
        tiny.assert_logprobs_match(engine, model, PROMPT, controls=[steer])
    with pytest.raises(AssertionError):
        tiny.assert_logprobs_match(engine, model, PROMPT, controls=[steer])
