"""Encoder-decoder models, against transformers' `generate`."""

import pytest
import torch

import tiny
from tiltlm import PPLM, PPMI, LogitBias, RequestError
from tiltlm.transformers import SteeringProcessor

BART_GENERATION = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "min_length": 9, "max_length": 16}
BART_GENERATION |= {"no_repeat_ngram_size": 2, "forced_bos_token_id": 3, "forced_eos_token_id": 0}
PEGASUS_GENERATION = {
    "num_beams": 8,
    "length_penalty": 0.8,
    "min_length": 5,
    "max_length": 12,
    "forced_eos_token_id": 0,
}
T5_GENERATION = {"max_new_tokens": 11, "repetition_penalty": 1.5, "encoder_no_repeat_ngram_size": 2}
PROMPTS = [tiny.TEXT[:150], "The cipher needs a key. The lake is calm.", tiny.TEXT[150:260]]


def hf_generate(model, prompt, processors, **options):
    ids = torch.tensor([tiny.tokenizer().encode(prompt)])
    return model.generate(ids, logits_processor=processors, renormalize_logits=True, **options)[0, 1:].tolist()


@pytest.mark.parametrize("eos_bias", [0, 7])
@pytest.mark.parametrize(
    ("family", "generation"), [("bart", BART_GENERATION), ("pegasus", PEGASUS_GENERATION), ("t5", T5_GENERATION)]
)
def test_a_padded_batch_follows_the_checkpoints_generation_config(family, generation, eos_bias):
    model = tiny.seq2seq(family, **generation)
    controls = [PPMI("prompt", ["cipher", "index"], strength=8), LogitBias({0: eos_bias})]
    before = model.generation_config.to_dict()
    actual = tiny.engine_for(model).generate(PROMPTS, controls=controls)
    expected = [hf_generate(model, x, [SteeringProcessor(tiny.tokenizer(), controls, prompts=x)]) for x in PROMPTS]
    assert [x.token_ids for x in actual] == expected != [hf_generate(model, x, []) for x in PROMPTS]
    assert actual[0].prompt_tokens == len(tiny.tokenizer().encode(PROMPTS[0]))
    assert model.generation_config.to_dict() == before


def test_the_logits_processor_biases_each_prompts_beams_separately():
    model, controls = tiny.seq2seq("bart", **BART_GENERATION), [PPMI("prompt", ["cipher", "index"], strength=8)]
    rows = [torch.tensor(tiny.tokenizer().encode(prompt)) for prompt in PROMPTS]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)
    processor = SteeringProcessor(tiny.tokenizer(), controls, prompts=PROMPTS)
    hf_ids = model.generate(ids, attention_mask=ids != 1, logits_processor=[processor], min_length=16)[:, 1:].tolist()
    actual = tiny.engine_for(model).generate(PROMPTS, controls=controls, min_tokens=15)
    assert hf_ids == [x.token_ids for x in actual]
    with pytest.raises(RequestError, match="`prompts`"):
        without_prompts = SteeringProcessor(tiny.tokenizer(), controls)
        model.generate(torch.zeros_like(ids), decoder_start_token_id=0, logits_processor=[without_prompts])


def test_request_fields_override_the_generation_config():
    model = tiny.seq2seq("bart", **BART_GENERATION)
    engine = tiny.engine_for(model)
    [greedy] = engine.generate(PROMPTS[1], num_beams=1, max_tokens=32, min_tokens=31)
    assert greedy.token_ids == hf_generate(model, PROMPTS[1], [], num_beams=1, max_length=33, min_length=32)
    assert greedy.finish_reason == "length" and len(engine.generate(PROMPTS[1], max_tokens=4)[0].token_ids) == 4
    sampled = engine.generate(PROMPTS[1], temperature=1.0, n=3, seed=0, unique_first_token=True)
    assert {x.score for x in sampled} == {None} and len({tuple(x.token_ids[:2]) for x in sampled}) == 3
    streamed = "".join(chunk.text for chunk in engine.stream(PROMPTS[1], temperature=1.0, seed=0))
    assert streamed == engine.generate(PROMPTS[1], temperature=1.0, seed=0)[0].text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"prompt": tiny.TEXT * 2}, "exceed the model's 128"), ({"prompt": "A", "controls": [PPLM(words="key")]}, "PPLM")],
)
def test_a_long_prompt_and_pplm_are_refused(fields, cause):
    with pytest.raises(RequestError, match=cause):
        tiny.engine_for(tiny.seq2seq("bart")).generate(**fields)


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_bfloat16_stays_close_and_the_callers_model_is_not_altered(family):
    model = tiny.seq2seq(family)
    before = model.config._attn_implementation
    exact = tiny.engine_for(model, dtype="float32").generate(PROMPTS, max_tokens=1, logprobs=1)
    half = tiny.engine_for(model, dtype="bfloat16").generate(PROMPTS, max_tokens=1, logprobs=1)
    assert [x.token_logprobs[0] for x in half] == pytest.approx([x.token_logprobs[0] for x in exact], abs=0.3)
    assert model.config._attn_implementation == before and not any("forward" in vars(x) for x in model.modules())
