"""The logits processors of a causal checkpoint's generation config, against transformers' `generate`."""

import math

import pytest
import torch

import tiny
from tiltlm import PPLM, Engine, Guidance, LogitBias, Lookahead
from tiltlm.engine import core_of

PROMPTS, STEPS = [tiny.random_prompt(length) for length in (1, 6, 21)], 14
REPEAT_BIAS = {
    5: 9.0,
    6: 8.5,
    7: 8.0,
    0: 1.0,
}  # a bias under which the models repeat themselves, so every processor acts
GENERATION_SETTINGS = {
    "suppress_tokens": [5, 6, 9999],
    "begin_suppress_tokens": [5, 6, 7],
    "bad_words_ids": [[6], [5, 5], [7, 5, 7]],
    "sequence_bias": [[[5], -3.0], [[6, 6], -20.0], [[7, 7], -20.0], [[9], 30.0], [[9, 9], -40.0]],
    "no_repeat_ngram_size": 1,
    "encoder_no_repeat_ngram_size": 2,
    "encoder_repetition_penalty": 9.0,
    "exponential_decay_length_penalty": (2, 3.0),
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
}


def model_with_settings(family, **settings):
    model = tiny.model(family)
    for name, value in settings.items():
        setattr(model.generation_config, name, value)
    return model


@torch.no_grad()
def hf_greedy(model, prompt, bias=None, **options):
    ids, row = torch.tensor([prompt]), torch.zeros(len(tiny.tokenizer()))
    for token, value in (bias or {}).items():
        row[token] = value
    options |= {"attention_mask": torch.ones_like(ids), "logits_processor": [lambda _, scores: scores + row]}
    return model.generate(ids, max_new_tokens=STEPS, do_sample=False, **options)[0, len(prompt) :].tolist()


def engine_greedy(engine, prompts, **fields):
    return [x.token_ids for x in engine.generate(prompts, temperature=0, max_tokens=STEPS, **fields)]


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gpt2", "olmo2", "opt"))]
)
@pytest.mark.parametrize("name", GENERATION_SETTINGS)
def test_each_logits_processor_matches_transformers(name, family):
    model, prompts = model_with_settings(family, **{name: GENERATION_SETTINGS[name]}), [*PROMPTS, [5, 5, 6, 6, 7, 7, 5]]
    engine = tiny.engine_for(model)
    expected = [hf_greedy(model, prompt, REPEAT_BIAS) for prompt in prompts]
    assert expected != [hf_greedy(tiny.model(family), prompt, REPEAT_BIAS) for prompt in prompts]
    core_of(engine).async_scheduling = engine.fast_path  # as on a GPU
    assert engine_greedy(engine, prompts, controls=[LogitBias(REPEAT_BIAS)]) == expected
    assert engine.fast_path == (family != "opt")


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_eos_alone_is_not_treated_as_a_bad_word(family):
    model = model_with_settings(family, bad_words_ids=[[0], [5]])
    actual = engine_greedy(tiny.engine_for(model), PROMPTS[:1], controls=[LogitBias({0: 50})])
    assert actual == [hf_greedy(model, PROMPTS[0], {0: 50})] == [[0]]


def test_beam_search_applies_the_logits_processors():
    bias = {(5,): 9.0, (6,): 8.0}
    model = model_with_settings("llama", no_repeat_ngram_size=2, sequence_bias=bias, bad_words_ids=[[6, 5]])
    expected = [hf_greedy(model, prompt, num_beams=3, renormalize_logits=True) for prompt in PROMPTS]
    assert engine_greedy(tiny.engine_for(model), PROMPTS, num_beams=3) == expected


@pytest.mark.parametrize("device", ["cpu", tiny.REPLAYED, tiny.CUDA], indirect=True)
@pytest.mark.parametrize("penalty", [1.0, 3.0])
@pytest.mark.slow
def test_single_token_processors_stay_in_the_graph_and_precede_the_penalty(penalty, device):
    model = model_with_settings("llama", sequence_bias=[[[5], 30.0], [[6], 20.0], [[7], 40.0]], suppress_tokens=[7])
    engine = tiny.engine_on(device, model)
    expected = hf_greedy(model, PROMPTS[1], repetition_penalty=penalty)
    assert engine_greedy(engine, PROMPTS[1:2], repetition_penalty=penalty) == [expected]
    failures = [x.failure for x in core_of(engine).runner.graphs.events if x.name == "a whole step"]
    assert failures == [None] * (device != "cpu" or core_of(engine).runner.model.attends_in_c)


def test_neutral_settings_add_no_logits_processor():
    model = model_with_settings("gpt2", no_repeat_ngram_size=0, encoder_repetition_penalty=1.0, suppress_tokens=[])
    assert core_of(tiny.engine_for(model)).sampler._checkpoint_processors is None


@pytest.mark.parametrize(
    "control", [PPLM(token_ids=[50], iterations=1), Lookahead(head=tiny.head(), label=0), Guidance("A", -1)]
)
def test_no_model_control_samples_a_suppressed_token(control):
    engine = tiny.engine_for(model_with_settings("gpt2", suppress_tokens=list(range(9, 420))))
    fields = {"ignore_eos": True, "seed": 0, "logprobs": 0, "prompt_logprobs": 0}
    [completion] = engine.generate("The lake", controls=[control], **fields)
    assert max(completion.token_ids) < 9 and all(map(math.isfinite, completion.token_logprobs))
    assert min(completion.prompt_logprobs[1:]) > -100  # the prompt is scored by the model alone


def test_the_generation_config_is_loaded_with_quantised_weights(tmp_path):
    model_with_settings("llama", suppress_tokens=list(range(9, 420))).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert max(Engine(tmp_path, weights="int8").generate("A", ignore_eos=True, seed=0)[0].token_ids) < 9


def test_a_checkpoints_guidance_scale_matches_transformers():
    model = model_with_settings("llama", guidance_scale=3.0)
    assert engine_greedy(tiny.engine_for(model), PROMPTS[1:2]) == [hf_greedy(model, PROMPTS[1])]
