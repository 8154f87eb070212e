"""LoRA adapters against peft's unmerged model."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from tiltlm import Engine, TiltError
from tiltlm_engine.models.loader.pretrained import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = [5, 6, 7]


def save_adapter(folder, base, vocab_size=None, tokenizer=None, **settings):
    """Saves the base model in `folder`/base and a random LoRA adapter in `folder`/lora. Returns the PeftModel."""
    model = type(base).from_pretrained(tiny.save_model(folder / "base", base))
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model.get_input_embeddings().weight.data[len(tiny.tokenizer()) :].normal_(std=0.2)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=2, **settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.2
    adapted.save_pretrained(folder / "lora")
    if tokenizer:
        tokenizer.save_pretrained(folder / "lora")
    return adapted


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"], "use_dora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "trainable_token_indices": [5, 9]},
    ],
    ids=str,
)
def test_an_adapter_on_a_tied_matrix_changes_only_the_targeted_layer(tmp_path, settings):
    adapted = save_adapter(tmp_path, tiny.model("llama", tie_word_embeddings=True), **settings)
    tiny.assert_logprobs_match(Engine(tmp_path / "lora", dtype="float32"), adapted, PROMPT)
    with tiny.c_kernels(False):  # which would round the inputs too
        tiny.assert_logprobs_match(Engine(tmp_path / "lora", dtype="float32", weights="int8"), adapted, PROMPT, 0.15)
    tiny.assert_logprobs_match(tiny.engine_for(adapted), adapted, PROMPT)


@pytest.mark.parametrize(("family", "target"), [("gemma3_text", "embed_tokens"), ("gpt2", "wte"), ("opt", "lm_head")])
def test_an_adapter_on_a_tied_matrix_matches_peft_in_other_families(tmp_path, family, target):
    base = tiny.model(family, tie_word_embeddings=True, **(tiny.GEMMA3 if family == "gemma3_text" else {}))
    adapted = save_adapter(tmp_path, base, target_modules=[target])
    tiny.assert_logprobs_match(Engine(tmp_path / "lora", dtype="float32"), adapted, PROMPT)


def test_an_adapter_beside_a_whole_model_is_applied(tmp_path):
    adapted = save_adapter(tmp_path, tiny.model("llama"), target_modules=["q_proj"])
    shutil.copytree(tmp_path / "lora", tmp_path / "base", dirs_exist_ok=True)
    tiny.assert_logprobs_match(Engine(tmp_path / "base", dtype="float32"), adapted, PROMPT)
    with pytest.raises(TiltError, match="adapter that is not merged"):
        Engine(tmp_path / "base", weights="int8")


def test_an_adapter_elsewhere_leaves_the_matrix_tied(tmp_path):
    save_adapter(tmp_path, tiny.model("llama", tie_word_embeddings=True), target_modules=["q_proj"])
    model = load_model(tmp_path / "lora", torch.float32)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("base_vocab_size", "vocab_size", "settings"),
    [
        (420, 422, {"target_modules": ["q_proj"]}),
        (420, 422, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        (420, 448, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        (448, 422, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        (420, 422, {"target_modules": ["q_proj"], "trainable_token_indices": [420, 421]}),
    ],
    ids=str,
)
def test_an_adapter_with_added_tokens_matches_peft(tmp_path, tied, base_vocab_size, vocab_size, settings):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["<think>", "</think>"])
    base = tiny.model("llama", tie_word_embeddings=tied, vocab_size=base_vocab_size)
    adapted = save_adapter(tmp_path, base, vocab_size, tokenizer, task_type="CAUSAL_LM", **settings)
    tiny.assert_logprobs_match(Engine(tmp_path / "lora", dtype="float32"), adapted, [5, 420, 421])


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_an_adapter_trained_on_qwen3_5s_wrapper_class_matches_peft(tmp_path, task_type):
    base = tiny.multimodal("qwen3_5")
    adapted = save_adapter(tmp_path, base, target_modules="all-linear", task_type=task_type)
    assert isinstance(base, transformers.Qwen3_5ForConditionalGeneration)
    tiny.assert_logprobs_match(Engine(tmp_path / "lora", dtype="float32"), adapted, PROMPT)


@pytest.mark.parametrize(
    ("key", "message"),
    [("q_proj", "size mismatch for .*q_proj"), ("k_proj", "unexpected adapter keys.*k_proj")],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(tmp_path, key, message):
    save_adapter(tmp_path, tiny.model("llama"), target_modules=["q_proj"])
    file = tmp_path / "lora" / "adapter_model.safetensors"
    extra = {f"base_model.model.model.layers.0.self_attn.{key}.lora_A.weight": torch.ones(2, 9)}
    save_file(load_file(file) | extra, file)
    with pytest.raises(TiltError, match=message):
        Engine(tmp_path / "lora")


def test_a_git_lfs_pointer_in_place_of_an_adapter_is_named(tmp_path):
    save_adapter(tmp_path, tiny.model("llama"), target_modules=["q_proj"])
    (tmp_path / "lora" / "adapter_model.safetensors").write_text(tiny.LFS_POINTER)
    with pytest.raises(TiltError, match="adapter_model.safetensors: this is a Git LFS pointer"):
        Engine(tmp_path / "lora")


def test_beams_on_a_peft_model_match_the_merged_model():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    adapted, fields = peft.get_peft_model(tiny.model("llama"), config).eval(), {"num_beams": 3, "n": 3, "max_tokens": 8}
    unmerged = tiny.engine_for(adapted).generate("The", **fields)
    merged = tiny.engine_for(adapted.merge_and_unload()).generate("The", **fields)
    assert [x.token_ids for x in unmerged] == [x.token_ids for x in merged]
