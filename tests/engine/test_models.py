"""The native models and the transformers runner, against transformers' logits."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config

import tiny
from tiltlm import NIWF, Engine, LogitBias, Request, Scope, TiltError
from tiltlm.engine import core_of
from tiltlm_engine.text.vocabulary import Vocabulary

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
NATIVE_MODELS = [
    ("gpt2", {}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 20}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    ("smollm3", {"no_rope_layer_interval": 2}),
    *tiny.NON_LLAMA_FAMILIES,
]
FALLBACK_MODELS = [
    ("gemma", {"head_dim": 8}),
    ("opt", {}),
    ("mamba", {}),
    ("gpt2", {"activation_function": "relu"}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
]
DEVICES = ["cpu", tiny.CUDA]


@torch.no_grad()
def assert_logprobs_match(model, prompt, completion, tolerance):
    logits = tiny.output_logits(model, prompt, completion.token_ids)
    for expected, top_logprobs in zip(logits.log_softmax(1), completion.logprobs, strict=True):
        tokens, values = zip(*top_logprobs, strict=True)
        assert values == pytest.approx(expected[list(tokens)].tolist(), abs=tolerance)
        assert values[0] == pytest.approx(expected.max().item(), abs=tolerance)


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(("family", "settings"), NATIVE_MODELS + FALLBACK_MODELS)
def test_logits_match_at_every_step(family, settings, device):
    model = tiny.model(family, **settings)
    engine = tiny.engine_for(model, device=device)
    assert engine.fast_path == ((family, settings) in NATIVE_MODELS)
    lengths = [1, 3, 16, 17, 33, 200] + [600] * engine.fast_path  # the last is prefilled in chunks
    prompts = [tiny.random_prompt(length) for length in lengths]
    completions = engine.generate(prompts, n=2, max_tokens=18, logprobs=20, ignore_eos=True, seed=0)
    for completion in completions:
        assert_logprobs_match(model, prompts[completion.id], completion, 3e-4)
    assert len(completions) == 2 * len(prompts) and engine.stats().cache_bytes_used == 0


@pytest.mark.parametrize("device", [tiny.REPLAYED], indirect=True)
@pytest.mark.parametrize(("family", "settings"), tiny.slow_except([9], NATIVE_MODELS))
def test_logits_match_on_the_triton_backend(family, settings, device):
    model, prompts = tiny.model(family, **settings), [tiny.random_prompt(length) for length in (1, 15, 40)]
    for completion in tiny.engine_on(device, model).generate(
        prompts, max_tokens=3, logprobs=20, ignore_eos=True, seed=0
    ):
        assert_logprobs_match(model, prompts[completion.id], completion, 3e-4)


@pytest.mark.parametrize(("family", "settings"), [NATIVE_MODELS[0], NATIVE_MODELS[4], NATIVE_MODELS[8]])
def test_logits_match_without_the_c_kernels(family, settings):
    with tiny.c_kernels(False):
        test_logits_match_at_every_step(family, settings, "cpu")


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "olmo2", "gemma"])
def test_half_precision_stays_close(family, dtype, device):
    model = tiny.model(family, intermediate_size=48)
    prompts = [tiny.random_prompt(length) for length in (3, 40, 150)]
    engine = tiny.engine_for(model, dtype=dtype, device=device)
    for completion in engine.generate(prompts, max_tokens=4, logprobs=3, seed=0):
        assert_logprobs_match(model, prompts[completion.id], completion, 0.25)


@torch.no_grad()
def hf_greedy(model, prompt, steps, bias=0.0, **settings):
    ids = torch.tensor([prompt])
    processors = [lambda _, scores: scores + bias]
    settings |= {"do_sample": False, "max_new_tokens": steps, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return model.generate(ids, logits_processor=processors, **settings)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma", "gpt_neox"])
def test_greedy_with_a_bias_and_a_repetition_penalty_matches_transformers(family):
    model, bias = tiny.model(family, intermediate_size=48), torch.randn(len(tiny.tokenizer()))
    prompts = [tiny.random_prompt(length) for length in (3, 200, 9)]
    settings = {"controls": [LogitBias(dict(enumerate(bias.tolist())))], "temperature": 0, "repetition_penalty": 1.4}
    completions = tiny.engine_for(model).generate(prompts, max_tokens=12, **settings)
    expected = [hf_greedy(model, prompt, 12, bias, repetition_penalty=1.4) for prompt in prompts]
    assert [c.token_ids for c in completions] == expected


def test_the_repetition_penalty_sees_the_true_sign_in_bfloat16():
    model = tiny.model("gpt2", tie_word_embeddings=False)
    model.transformer.ln_f.weight.data[0], model.transformer.ln_f.bias.data[0] = 0, 1
    model.lm_head.weight.data[:, 0] = -100  # as in GPT-2, every logit is far below zero
    settings = {"max_tokens": 1, "logprobs": 5, "repetition_penalty": 1.2, "seed": 0}
    [exact] = tiny.engine_for(model).generate(list(range(1, 300)), **settings)
    [half] = tiny.engine_for(model, dtype="bfloat16").generate(list(range(1, 300)), **settings)
    assert half.logprobs[0][0][1] == pytest.approx(exact.logprobs[0][0][1], abs=0.1)
    assert all(not 1 <= token < 300 for token, _ in half.logprobs[0])


@pytest.mark.checkpoint
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_niwf_on_a_real_checkpoint_matches_transformers_in_a_mixed_batch(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, engine = AutoTokenizer.from_pretrained(name), Engine(name, dtype="float32")
    control = NIWF(once=False, strength=0.6)
    bias = control.strength * control.bias_row(Scope(Vocabulary(tokenizer), None))
    prompts = ["The lake", "Cryptography is used by", tiny.TEXT * 2 + "Databases are"]
    expected = [hf_greedy(model, tokenizer.encode(prompt), 16, bias) for prompt in prompts]
    requests = [Request(prompt, controls=[control], temperature=0, max_tokens=16) for prompt in prompts]
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        requests.append(Request(messages=messages, temperature=0, max_tokens=16))
        chat_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        expected.append(hf_greedy(model, chat_ids, 16))
    completions = engine.generate(requests)
    assert engine.fast_path and [c.token_ids for c in completions] == expected
    assert [c.text for c in completions] == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_callers_model_is_not_altered(family, dtype):
    model = tiny.model(family).train()
    weights, settings = copy.deepcopy(model.state_dict()), model.generation_config.to_dict()
    with tiny.engine_for(model, dtype=dtype) as engine:
        engine.generate("The lake")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.training and model.generation_config.to_dict() == settings
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("opt", {}, "OPTForCausalLM is not one of tiltlm's model families"),
        ("gpt2", {"activation_function": "relu"}, "it has the activation relu"),
        (*FALLBACK_MODELS[-1], "its RoPE is of the type dynamic"),
        ("llama", {}, None),
    ],
)
def test_a_model_on_the_general_path_says_why_once(family, settings, reason, caplog):
    engine = tiny.engine_for(tiny.model(family, **settings))
    engine.generate(["A", "B"], max_tokens=2)
    messages = [record.message.partition(", since ")[2] for record in caplog.records if record.name == "tiltlm"]
    assert messages == ([reason] if reason else [])


def test_a_hooked_model_keeps_its_hook():
    model = tiny.model("llama")
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.index_fill(-1, torch.tensor(7), 99))
    assert tiny.engine_for(model).generate("The", max_tokens=3)[0].token_ids == [7, 7, 7]


def test_the_transformers_runner_applies_suppress_tokens():
    model = tiny.model("gemma")
    model.generation_config.suppress_tokens = [7]
    [completion] = tiny.engine_for(model).generate("The", controls=[LogitBias({7: 99, 8: 50})])
    assert set(completion.token_ids) == {8}


def test_the_transformers_runner_never_runs_past_the_last_position():
    engine = tiny.engine_for(tiny.model("opt", max_position_embeddings=40, ffn_dim=16))
    requests = [Request([5] * length, max_tokens=40 - length, ignore_eos=True) for length in (30, 2)]
    assert [len(completion.token_ids) for completion in engine.generate(requests)] == [10, 38]


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_token_ids_beyond_the_tokenizer_are_never_sampled(family):
    size = len(tiny.tokenizer())
    model = tiny.model(family, vocab_size=size + 90, tie_word_embeddings=False)
    model.lm_head.weight.data[size:] *= 50
    assert model(torch.tensor([[5]])).logits.argmax() >= size
    engine = tiny.engine_for(model)
    completions = engine.generate([5], n=4, top_k=0, controls=[NIWF("prompt", form="additive")])
    assert max(token for completion in completions for token in completion.token_ids) < size


def test_gemma_3_with_an_image_encoder_writes_text_on_the_fast_path(tmp_path):
    text = tiny.model("gemma3_text", **tiny.GEMMA3).config
    vision = tiny.SIZES | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1)
    model, prompt = tiny.add_weight_noise(AutoModelForCausalLM.from_config(config)), tiny.random_prompt(30)
    tiny.save_model(tmp_path, model)
    for weights, tolerance in ((None, 3e-4), ("int8", 0.1)):
        engine = Engine(tmp_path, dtype="float32", weights=weights)
        assert engine.fast_path
        assert_logprobs_match(model, prompt, engine.generate(prompt, max_tokens=4, logprobs=3, seed=0)[0], tolerance)


@pytest.mark.parametrize(("family", "settings"), tiny.NON_LLAMA_FAMILIES[:-1])
def test_each_family_can_be_quantised_from_its_files(family, settings, tmp_path):
    model, prompt = tiny.model(family, **settings), tiny.random_prompt(30)
    tiny.save_model(tmp_path, model)
    [completion] = Engine(tmp_path, dtype="float32", weights="int8").generate(prompt, max_tokens=4, logprobs=3, seed=0)
    assert_logprobs_match(model, prompt, completion, 0.15)


def test_a_lora_adapter_is_merged(tmp_path):
    import peft

    tiny.save_model(tmp_path / "base", tiny.model("llama"))
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    adapted, prompt = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config), [5, 6, 7]
    adapted.eval().save_pretrained(tmp_path / "lora")
    for weights, tolerance in ((None, 3e-4), ("int8", 0.15)):
        engine = Engine(tmp_path / "lora", dtype="float32", weights=weights)
        [completion] = engine.generate(prompt, max_tokens=4, logprobs=3, seed=0)
        assert engine.fast_path
        assert_logprobs_match(adapted, prompt, completion, tolerance)
    with pytest.raises(AssertionError):
        assert_logprobs_match(tiny.model("llama"), prompt, completion, 0.15)
    file = tmp_path / "lora" / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[2:]), file)
    with pytest.raises(TiltError, match="missing adapter keys"):
        Engine(tmp_path / "lora")


def test_the_native_model_applies_suppress_tokens():
    model = tiny.model("olmo2")
    model.generation_config.suppress_tokens = list(range(6, 420))
    assert max(tiny.engine_for(model).generate("A", ignore_eos=True)[0].token_ids) < 6


MIXED_LAYERS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
CONFLICTING_WINDOW_SETTINGS = [
    ("smollm3", MIXED_LAYERS | {"use_sliding_window": False}),
    ("smollm3", MIXED_LAYERS | {"use_sliding_window": True}),
    ("smollm3", {"sliding_window": 5, "use_sliding_window": False}),
    ("smollm3", {"sliding_window": 5, "use_sliding_window": True, "no_rope_layer_interval": 2}),
    *((family, MIXED_LAYERS | {"use_sliding_window": True}) for family in ("qwen2", "qwen3")),
    *((family, {"sliding_window": 5, "max_window_layers": 0}) for family in ("qwen2", "qwen3")),
    *((family, MIXED_LAYERS | {"use_sliding_window": False}) for family in ("gemma2", "gemma3_text", "phi3")),
    ("mistral", {"sliding_window": 5, "use_sliding_window": False}),
    ("mistral", {"sliding_window": None}),
    *((family, MIXED_LAYERS) for family in ("llama", "granite", "olmo2", "gpt_neox", "gpt2")),
]


@torch.no_grad()
@pytest.mark.parametrize(("family", "settings"), CONFLICTING_WINDOW_SETTINGS)
def test_conflicting_sliding_window_settings_match_transformers(family, settings):
    model, prompt = tiny.model(family, intermediate_size=48, **settings), tiny.random_prompt(30)
    engine = tiny.engine_for(model)
    [completion] = engine.generate(prompt, max_tokens=5, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0)
    ids = torch.tensor([prompt + completion.token_ids])
    expected = model(ids, use_cache=False).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    assert engine.fast_path
    assert completion.prompt_logprobs[1:] + completion.token_logprobs == pytest.approx(expected.tolist(), abs=3e-4)


@pytest.mark.parametrize("lengths", [(30, 55), (30, 44), (44, 44)])
@pytest.mark.parametrize("path", ["fast", "async", "general"])
def test_longrope_frequencies_follow_each_sequences_length(lengths, path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    model = tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=48)
    prompts = [tiny.random_prompt(length, seed) for seed, length in enumerate(lengths)]
    if path == "general":
        model.lm_head.register_forward_hook(lambda *_: None)
    engine = tiny.engine_for(model)
    core_of(engine).async_scheduling |= path == "async"
    completions = engine.generate(prompts, max_tokens=12, temperature=0, ignore_eos=True)
    assert engine.fast_path == (path != "general")
    assert [x.token_ids for x in completions] == [hf_greedy(model, prompt, 12, eos_token_id=None) for prompt in prompts]
