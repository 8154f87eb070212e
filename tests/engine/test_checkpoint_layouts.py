"""Checkpoints as the Hub stores them: a tensor for each expert, FP8, MXFP4, and towers that text never uses."""

from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
from tiltlm import Engine, TiltError
from tiltlm.args import EngineArgs
from tiltlm.engine import _engine_config, core_of
from tiltlm_engine.models.loader import safetensors_files
from tiltlm_engine.models.loader.pretrained import load_for_engine

PROMPT, FIELDS = tiny.random_prompt(20), {"max_tokens": 3, "ignore_eos": True, "seed": 0, "logprobs": 5}


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """Returns the names of the tensors that have been read, and fails a load of the whole model by transformers."""
    names, read = [], safetensors_files._read_tensor
    monkeypatch.setattr(safetensors_files, "_read_tensor", lambda file, key: names.append(key) or read(file, key))
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", mock.Mock(side_effect=AssertionError))
    return names


def recent(name, **settings):
    family, defaults = tiny.RECENT_FAMILIES[name]
    return tiny.model(family, **defaults | settings)


def save_changed(folder, model, change):
    """Saves the model, with `change` applied to the dict of its file's tensors."""
    file = tiny.save_model(folder, model) / "model.safetensors"
    change(tensors := {name: x.clone() for name, x in load_file(file).items()})
    save_file(tensors, file, {"format": "pt"})
    return folder


def assert_loads_as(folder, model):
    tiny.assert_logprobs_match(Engine(folder, dtype="float32"), model, PROMPT)
    expected = tiny.engine_for(model, weights="int4").generate(PROMPT, **FIELDS)
    for _ in ("first", "from the cache"):
        assert Engine(folder, dtype="float32", weights="int4").generate(PROMPT, **FIELDS) == expected


@pytest.mark.parametrize(
    "name", [x if x == "mixtral" else pytest.param(x, marks=pytest.mark.slow) for x in tiny.RECENT_FAMILIES]
)
def test_a_saved_model_loads_a_tensor_at_a_time(tmp_path, reads, name):
    assert_loads_as(tiny.save_model(tmp_path, model := recent(name), max_shard_size="60KB"), model)
    hub_name = {"mixtral": "block_sparse_moe.experts.2.w3", "qwen3 moe": "mlp.experts.4.up_proj"}.get(name)
    assert not hub_name or f"model.layers.0.{hub_name}.weight" in reads


@pytest.mark.parametrize(
    ("removed", "message"), [("experts.1.w3", "lack the weight .*experts.1.up_proj"), ("experts.2.", "has shape")]
)
def test_a_missing_expert_is_refused(tmp_path, removed, message):
    save_changed(tmp_path, recent("mixtral"), lambda tensors: [tensors.pop(x) for x in list(tensors) if removed in x])
    with pytest.raises(TiltError, match=message):
        Engine(tmp_path)


def gemma4_with_towers():
    ids = {"vocab_size": len(tiny.tokenizer()), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = tower | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
    text = tiny.SIZES | tiny.GQA_SIZES | ids | tiny.GEMMA4_SMALL
    torch.manual_seed(0)
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, audio_config=tower)
    return tiny.add_weight_noise(transformers.AutoModelForImageTextToText.from_config(config))


@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(x, marks=pytest.mark.slow) for x in ("mistral3", "gemma4"))]
)
def test_a_multimodal_checkpoint_loads_without_its_towers_and_spare_layers(tmp_path, reads, family):
    model = gemma4_with_towers() if family == "gemma4" else tiny.multimodal(family)
    spare = ["mtp.layers.0.mlp.up_proj.weight"]
    if family == "gemma4":  # its last layers read an earlier one's K and V
        spare += [f"model.language_model.layers.4.self_attn.{x}.weight" for x in ("k_proj", "v_proj", "k_norm")]
    assert_loads_as(save_changed(tmp_path, model, lambda x: x.update({key: torch.ones(4) for key in spare})), model)
    assert reads and all("language_model." in key or key == "lm_head.weight" for key in reads)
    assert not set(spare) & set(reads) and core_of(Engine(tmp_path)).name == str(tmp_path)


def source_of(folder):
    return load_for_engine(folder, _engine_config(EngineArgs(device="cpu"))).checkpoint.source


@pytest.mark.parametrize(("name", "block"), [("ministral 3", None), ("qwen3 moe", [16, 20])])
@torch.no_grad()
def test_fp8_weights_are_multiplied_by_their_scales_and_stay_in_8_bits(tmp_path, name, block):
    model = recent(name)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": block}

    def to_fp8(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            rows, columns = (
                torch.arange(n) // size for n, size in zip(tensors[key].shape, block or [999] * 2, strict=True)
            )
            scales = (1 + 9 * torch.rand(rows[-1] + 1, columns[-1] + 1)) / 400
            tensors[key] = (tensors[key] / scales[rows][:, columns]).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scales if block else scales.squeeze()
            tensors[key.replace("weight", "activation_scale")] = torch.ones(())

    source = source_of(save_changed(tmp_path, model, to_fp8))
    for path, parameter in model.named_parameters():
        weight = source[path.removeprefix("model.")]().float()
        torch.testing.assert_close(weight, parameter, rtol=1 / 15, atol=1e-4)  # FP8 has 3 bits of mantissa
        parameter.copy_(weight)
    with tiny.c_kernels(False):  # which would round the inputs too
        tiny.assert_logprobs_match(engine := Engine(tmp_path, dtype="float32"), model, PROMPT, 0.1)
    assert core_of(engine).runner.model.layers[0].out_proj.weight.bits == 8


@torch.no_grad()
def test_mxfp4_experts_are_decoded_as_transformers_decodes_them(tmp_path):
    model, packed = recent("gpt-oss", intermediate_size=64), {}
    model.config.quantization_config = {"quant_method": "mxfp4"}
    for path, parameter in model.named_parameters():
        if path.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = parameter.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            packed[path] = blocks, torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            parameter.copy_(convert_moe_packed_tensors(*packed[path]))

    def to_mxfp4(tensors):
        for path, (blocks, scales) in packed.items():
            del tensors[path]
            tensors |= {f"{path}_blocks": blocks, f"{path}_scales": scales}

    source = source_of(save_changed(tmp_path, model, to_mxfp4))
    assert all(source[path.removeprefix("model.")]().float().equal(model.get_parameter(path)) for path in packed)
    for weights in (None, "int4"):
        expected = tiny.engine_for(model, weights=weights or "int8").generate(PROMPT, **FIELDS)
        assert Engine(tmp_path, dtype="float32", weights=weights).generate(PROMPT, **FIELDS) == expected


@pytest.mark.parametrize(
    ("names", "is_tied"), [(["lm_head"], True), (["lm_head", "model.embed_tokens"], True), ([], False)]
)
def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path, names, is_tied):
    model = tiny.model("llama", tie_word_embeddings=True)

    def store_head(tensors):
        if not is_tied:  # a head that was trained apart, although the config still ties it
            model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
            tensors["lm_head.weight"] = model.lm_head.weight.data
            return
        embedding = tensors.pop("model.embed_tokens.weight")
        tensors |= {f"{name}.weight": embedding.clone() for name in names}

    tiny.assert_logprobs_match(
        engine := Engine(save_changed(tmp_path, model, store_head), dtype="float32"), model, PROMPT
    )
    assert core_of(engine).runner.model.tied == is_tied
