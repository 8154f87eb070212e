"""A causal checkpoint's logits processors, against transformers' `generate`."""

import math

import pytest
import torch

import tiny
from tiltlm import PPLM, Engine, Guidance, LogitBias, Lookahead
from tiltlm.engine import core_of

PROMPTS, STEPS = [tiny.random_prompt(length) for length in (1, 6, 21)], 14
LOOP = {5: 9.0, 6: 8.5, 7: 8.0, 0: 1.0}  # a bias under which the models repeat themselves, so that every rule binds
RULES = {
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


def with_rules(family, **rules):
    model = tiny.model(family)
    for name, value in rules.items():
        setattr(model.generation_config, name, value)
    return model


@torch.no_grad()
def generated(model, prompt, bias=None, **options):
    ids, row = torch.tensor([prompt]), torch.zeros(len(tiny.tokenizer()))
    for token, value in (bias or {}).items():
        row[token] = value
    options |= {"attention_mask": torch.ones_like(ids), "logits_processor": [lambda _, scores: scores + row]}
    return model.generate(ids, max_new_tokens=STEPS, do_sample=False, **options)[0, len(prompt) :].tolist()


def greedy(engine, prompts, **fields):
    return [own.token_ids for own in engine.generate(prompts, temperature=0, max_tokens=STEPS, **fields)]


@pytest.mark.parametrize("family", ["gpt2", "llama", "olmo2", "opt"])
@pytest.mark.parametrize("name", RULES)
def test_each_rule_gives_transformers_tokens(name, family):
    model, prompts = with_rules(family, **{name: RULES[name]}), [*PROMPTS, [5, 5, 6, 6, 7, 7, 5]]
    engine = Engine.from_model(model, tiny.tokenizer())
    right = [generated(model, prompt, LOOP) for prompt in prompts]
    assert right != [generated(tiny.model(family), prompt, LOOP) for prompt in prompts]
    core_of(engine).async_scheduling = engine.fast_path  # as on a GPU
    assert greedy(engine, prompts, controls=[LogitBias(LOOP)]) == right
    assert engine.fast_path == (family != "opt")


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_lone_end_of_text_is_no_bad_word(family):
    model = with_rules(family, bad_words_ids=[[0], [5]])
    ours = greedy(Engine.from_model(model, tiny.tokenizer()), PROMPTS[:1], controls=[LogitBias({0: 50})])
    assert ours == [generated(model, PROMPTS[0], {0: 50})] == [[0]]


def test_beams_keep_the_rules():
    model = with_rules("llama", no_repeat_ngram_size=2, sequence_bias={(5,): 9.0, (6,): 8.0}, bad_words_ids=[[6, 5]])
    right = [generated(model, prompt, num_beams=3, renormalize_logits=True) for prompt in PROMPTS]
    assert greedy(Engine.from_model(model, tiny.tokenizer()), PROMPTS, num_beams=3) == right


@pytest.mark.parametrize("device", ["cpu", tiny.REPLAYED, tiny.CUDA], indirect=True)
@pytest.mark.parametrize("penalty", [1.0, 3.0])
def test_rules_on_single_tokens_stay_in_the_graph_and_come_before_the_penalty(penalty, device):
    model = with_rules("llama", sequence_bias=[[[5], 30.0], [[6], 20.0], [[7], 40.0]], suppress_tokens=[7])
    engine = tiny.on(device, model)
    right = generated(model, PROMPTS[1], repetition_penalty=penalty)
    assert greedy(engine, PROMPTS[1:2], repetition_penalty=penalty) == [right]
    whole = [x.failure for x in core_of(engine).runner.graphs.events if x.name == "a whole step"]
    assert whole == [None] * (device != "cpu")


def test_settings_that_do_nothing_cost_nothing():
    model = with_rules("gpt2", no_repeat_ngram_size=0, encoder_repetition_penalty=1.0, suppress_tokens=[])
    assert core_of(Engine.from_model(model, tiny.tokenizer())).sampler._checkpoint is None


@pytest.mark.parametrize(
    "control", [PPLM(token_ids=[50], iterations=1), Lookahead(head=tiny.head(), label=0), Guidance("A", -1)]
)
def test_no_model_control_draws_a_suppressed_token(control):
    engine = Engine.from_model(with_rules("gpt2", suppress_tokens=list(range(9, 420))), tiny.tokenizer())
    [done] = engine.generate("The lake", controls=[control], ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0)
    assert max(done.token_ids) < 9 and all(map(math.isfinite, done.token_logprobs))
    assert min(done.prompt_logprobs[1:]) > -100  # the prompt is scored by the model alone


def test_rules_are_read_from_a_quantised_checkpoints_files(tmp_path):
    with_rules("llama", suppress_tokens=list(range(9, 420))).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert max(Engine(tmp_path, weights="int8").generate("A", ignore_eos=True, seed=0)[0].token_ids) < 9


def test_a_checkpoints_guidance_scale_is_left_to_transformers():
    model = with_rules("llama", guidance_scale=3.0)
    assert greedy(Engine.from_model(model, tiny.tokenizer()), PROMPTS[1:2]) == [generated(model, PROMPTS[1])]
