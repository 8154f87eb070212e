import pytest
import torch

import tiny
from tiltlm import PPLM, PPMI, Engine, LogitBias, RequestError
from tiltlm.transformers import SteeringProcessor

AS_BART = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "min_length": 9, "max_length": 16}
AS_BART |= {"no_repeat_ngram_size": 2, "forced_bos_token_id": 3, "forced_eos_token_id": 0}
AS_PEGASUS = {"num_beams": 8, "length_penalty": 0.8, "min_length": 5, "max_length": 12, "forced_eos_token_id": 0}
AS_T5 = {"max_new_tokens": 11, "repetition_penalty": 1.5, "encoder_no_repeat_ngram_size": 2}
PROMPTS = [tiny.TEXT[:150], "The cipher needs a key. The lake is calm.", tiny.TEXT[150:260]]


def theirs(model, prompt, processors, **options):
    ids = torch.tensor([tiny.tokenizer().encode(prompt)])
    return model.generate(ids, logits_processor=processors, renormalize_logits=True, **options)[0, 1:].tolist()


@pytest.mark.parametrize("eos_bias", [0, 7])
@pytest.mark.parametrize(("family", "generation"), [("bart", AS_BART), ("pegasus", AS_PEGASUS), ("t5", AS_T5)])
def test_a_padded_batch_follows_the_checkpoints_settings(family, generation, eos_bias):
    model = tiny.seq2seq(family, **generation)
    controls, before = (
        [PPMI("prompt", ["cipher", "index"], strength=8), LogitBias({0: eos_bias})],
        model.generation_config.to_dict(),
    )
    ours = Engine.from_model(model, tiny.tokenizer()).generate(PROMPTS, controls=controls)
    right = [theirs(model, x, [SteeringProcessor(tiny.tokenizer(), controls, prompts=x)]) for x in PROMPTS]
    assert [x.token_ids for x in ours] == right != [theirs(model, x, []) for x in PROMPTS]
    assert (
        ours[0].prompt_tokens == len(tiny.tokenizer().encode(PROMPTS[0]))
        and model.generation_config.to_dict() == before
    )


def test_the_processor_keeps_each_sources_beams_apart():
    model, controls = tiny.seq2seq("bart", **AS_BART), [PPMI("prompt", ["cipher", "index"], strength=8)]
    rows = [torch.tensor(tiny.tokenizer().encode(prompt)) for prompt in PROMPTS]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)
    processor = SteeringProcessor(tiny.tokenizer(), controls, prompts=PROMPTS)
    made = model.generate(ids, attention_mask=ids != 1, logits_processor=[processor], min_length=16)[:, 1:].tolist()
    ours = Engine.from_model(model, tiny.tokenizer()).generate(PROMPTS, controls=controls, min_tokens=15)
    assert made == [x.token_ids for x in ours]
    with pytest.raises(RequestError, match="`prompts`"):
        model.generate(
            torch.zeros_like(ids),
            decoder_start_token_id=0,
            logits_processor=[SteeringProcessor(tiny.tokenizer(), controls)],
        )


def test_a_requests_own_fields_come_first():
    model = tiny.seq2seq("bart", **AS_BART)
    engine = Engine.from_model(model, tiny.tokenizer())
    [greedy] = engine.generate(PROMPTS[1], num_beams=1, max_tokens=32, min_tokens=31)
    assert greedy.token_ids == theirs(model, PROMPTS[1], [], num_beams=1, max_length=33, min_length=32)
    assert greedy.finish_reason == "length" and len(engine.generate(PROMPTS[1], max_tokens=4)[0].token_ids) == 4
    sampled = engine.generate(PROMPTS[1], temperature=1.0, n=3, seed=0, unique_first_token=True)
    assert {x.score for x in sampled} == {None} and len({tuple(x.token_ids[:2]) for x in sampled}) == 3
    assert "".join(chunk.text for chunk in engine.stream(PROMPTS[1], temperature=1.0, seed=0)) == (
        engine.generate(PROMPTS[1], temperature=1.0, seed=0)[0].text
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"prompt": tiny.TEXT * 2}, "exceed the model's 128"), ({"prompt": "A", "controls": [PPLM(words="key")]}, "PPLM")],
)
def test_refusals(fields, cause):
    with pytest.raises(RequestError, match=cause):
        Engine.from_model(tiny.seq2seq("bart"), tiny.tokenizer()).generate(**fields)


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_16_bits_stay_close_and_the_callers_model_is_not_altered(family):
    model = tiny.seq2seq(family)
    before = model.config._attn_implementation
    exact, rough = (
        Engine.from_model(model, tiny.tokenizer(), dtype=dtype).generate(PROMPTS, max_tokens=1, logprobs=1)
        for dtype in ("float32", "bfloat16")
    )
    assert [x.token_logprobs[0] for x in rough] == pytest.approx([x.token_logprobs[0] for x in exact], abs=0.3)
    assert model.config._attn_implementation == before and not any("forward" in vars(x) for x in model.modules())
