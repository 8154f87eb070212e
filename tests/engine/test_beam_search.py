"""Beam search against transformers' `generate`, and `unique_first_token`."""

from collections import Counter

import pytest
import scipy.stats
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import NIWF, PPLM, Engine, LogitBias, Lookahead, Request, RequestError, Valence
from tiltlm.transformers import SteeringProcessor

VOCAB_SIZE = len(tiny.tokenizer())


def hf_beam_search(model, ids, processor, num_beams, n, max_tokens, **options):
    """Returns the output token ids and the score of each beam that transformers finds."""
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        logits_processor=[processor],
        renormalize_logits=True,
        num_beams=num_beams,
        num_return_sequences=n,
        max_new_tokens=max_tokens,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    start, lengths = 1 if model.config.is_encoder_decoder else len(ids), (output.beam_indices >= 0).sum(1)
    token_ids = [row[start : start + length].tolist() for row, length in zip(output.sequences, lengths, strict=True)]
    return token_ids, output.sequences_scores.tolist()


def assert_same_beams(actual, expected):
    assert [x.token_ids for x in actual] == expected[0]
    assert [x.score for x in actual] == pytest.approx(expected[1], rel=1e-4, abs=1e-4)


def random_bias(size, seed, eos, eos_bias):
    bias = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    bias[eos] = eos_bias
    return bias


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma", "mamba"])
@settings(max_examples=8)
@given(
    st.integers(1, 34),
    st.integers(2, 6),
    st.integers(1, 22),
    st.sampled_from([0, 3, 5]),
    st.sampled_from([0.0, 1.0, 2.0]),
    st.sampled_from([False, True, "never"]),
    st.sampled_from([1.0, 1.3]),
)
def test_beams_match_transformers(family, length, beams, steps, eos_bias, length_penalty, early_stopping, repetition):
    model, ids, bias = tiny.model(family), tiny.random_prompt(length), random_bias(VOCAB_SIZE, length, 0, eos_bias)
    model.generation_config.early_stopping = early_stopping
    shared = {"length_penalty": length_penalty, "repetition_penalty": repetition}
    engine, control = tiny.engine_for(model), LogitBias(dict(enumerate(bias.tolist())))
    ignored = {"temperature": 3, "top_k": 1}
    actual = engine.generate(ids, num_beams=beams, n=beams, max_tokens=steps, controls=[control], **ignored, **shared)
    assert_same_beams(actual, hf_beam_search(model, ids, lambda _, x: x + bias, beams, beams, steps, **shared))
    assert engine.stats().cache_bytes_used == 0


def test_used_words_and_bias_decay_are_kept_per_beam():
    controls, ids = [NIWF(), Valence("positive", lexicon=tiny.lexicon()[0])], tiny.random_prompt(5)
    actual = tiny.engine().generate(ids, num_beams=5, n=5, max_tokens=20, controls=controls, logprobs=2)
    processor = SteeringProcessor(tiny.tokenizer(), controls)
    assert_same_beams(actual, hf_beam_search(tiny.model(), ids, processor, 5, 5, 20))
    assert all(sum(x.token_logprobs) / len(x.token_ids) == pytest.approx(x.score) for x in actual)
    assert all(len(x.logprobs[3]) == 2 for x in actual)
    assert [x.text for x in actual] == [tiny.tokenizer().decode(x.token_ids, skip_special_tokens=True) for x in actual]


def test_step_control_state_is_kept_per_beam():
    actual = tiny.engine().generate([9], num_beams=4, n=4, max_tokens=12, controls=[tiny.NoTokenTwice()])
    expected = hf_beam_search(tiny.model(), [9], lambda ids, x: x.scatter(1, ids[:, 1:], -torch.inf), 4, 4, 12)
    assert_same_beams(actual, expected)


@pytest.mark.checkpoint
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("openai-community/gpt2", "Cryptography is used by"),
        ("google/flan-t5-small", "Describe what databases are for."),
    ],
)
def test_beams_match_transformers_on_real_checkpoints(name, prompt):
    model_class = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model = model_class.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    engine, ids = Engine.from_model(model, tokenizer), tokenizer.encode(prompt)
    bias = random_bias(model.config.vocab_size, 0, tokenizer.eos_token_id, 0)
    bias[len(tokenizer) :] = -torch.inf
    dense = LogitBias(dict(enumerate(bias[: len(tokenizer)].tolist())))
    for control, processor in [(dense, lambda _, x: x + bias), (NIWF(), SteeringProcessor(tokenizer, [NIWF()]))]:
        actual = engine.generate(prompt, num_beams=4, n=4, max_tokens=14, controls=[control])
        assert_same_beams(actual, hf_beam_search(model, ids, processor, 4, 4, 14))


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {"cache_memory": 14 * tiny.BLOCK_BYTES}), ("gpt2", {"max_batch": 3}), ("gemma", {"max_batch": 9})],
)
def test_batched_beam_searches_match_unbatched_ones(family, options):
    variants = [
        {"num_beams": 4, "n": 2},
        {"n": 3},
        {"num_beams": 3, "n": 4, "unique_first_token": True},
        {"n": 4, "unique_first_token": True},
    ]
    requests = [Request(tiny.random_prompt(7 + 3 * k), seed=k, max_tokens=19 - k, **variants[k % 4]) for k in range(8)]
    engine, reference = tiny.engine(family, **options), tiny.engine(family)
    expected = [x.token_ids for request in requests for x in reference.generate(request)]
    assert [x.token_ids for x in engine.generate(requests)] == expected
    assert engine.stats().cache_bytes_used == 0


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_cancelled_search_gives_a_last_chunk_for_each_output(family, steps):
    engine = tiny.engine(family, max_batch=4)
    handle = engine.submit(Request("The lake", num_beams=2, n=3, unique_first_token=True, ignore_eos=True))
    assert not any(engine.step() for _ in range(steps))
    engine.cancel(handle)
    assert [(x.index, x.finish_reason) for x in tiny.drain(engine)] == [(k, "cancelled") for k in range(3)]
    assert engine.stats().cache_bytes_used == 0


def test_a_stop_string_ends_a_beam():
    best = tiny.engine().generate("The lake", num_beams=3, max_tokens=10)[0]
    stop = tiny.tokenizer().decode(best.token_ids[:1])
    actual = tiny.engine().generate("The lake", num_beams=3, n=3, max_tokens=10, stop=stop, length_penalty=0)
    assert (actual[0].text, actual[0].finish_reason) == ("", "stop") and not any(stop in x.text for x in actual)


def test_unique_beams_are_the_best_after_each_of_the_best_first_tokens():
    model, ids = tiny.model(), tiny.random_prompt(6)
    first_tokens = model(torch.tensor([ids])).logits[0, -1].topk(5).indices.tolist()
    actual = tiny.engine().generate(ids, num_beams=3, n=5, unique_first_token=True, max_tokens=8, ignore_eos=True)
    searches = [hf_beam_search(model, [*ids, x], lambda _, y: y, 3, 1, 7, eos_token_id=-1) for x in first_tokens]
    expected = [[first, *beams[0]] for first, (beams, _) in zip(first_tokens, searches, strict=True)]
    assert sorted(x.token_ids for x in actual) == sorted(expected)
    assert [x.score for x in actual] == sorted((x.score for x in actual), reverse=True)
    greedy = tiny.engine().generate(ids, n=5, unique_first_token=True, temperature=0, max_tokens=2)
    assert [x.token_ids[0] for x in greedy] == first_tokens


def test_unique_first_tokens_are_sampled_without_replacement():
    top = (tiny.model()(torch.tensor([[9]])).logits[0, -1].detach().double() / 0.3).topk(3)
    probs = dict(zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True))
    fields = {"n": 2, "unique_first_token": True, "top_k": 3, "temperature": 0.3, "max_tokens": 1}
    requests = [Request([9], seed=seed, **fields) for seed in range(1500)]
    tokens = [x.token_ids[0] for x in tiny.engine().generate(requests)]
    counts = Counter(zip(tokens[::2], tokens[1::2], strict=True))
    expected = {(a, b): 1500 * probs[a] * probs[b] / (1 - probs[a]) for a in probs for b in probs if a != b}
    assert counts.keys() <= expected.keys()
    assert scipy.stats.chisquare([counts[pair] for pair in expected], list(expected.values())).pvalue > 0.001


ALLOW_TWO_TOKENS = [LogitBias(dict.fromkeys(range(2, VOCAB_SIZE), -torch.inf))]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"num_beams": 65}, "num_beams"),
        ({"num_beams": 2, "n": 3}, "n"),
        ({"num_beams": 2, "controls": [PPLM(words=["key"])]}, "num_beams"),
        ({"num_beams": 2, "controls": [Lookahead(label="positive")]}, "num_beams"),
        ({"unique_first_token": True, "n": 51}, "unique_first_token"),
        ({"unique_first_token": True, "n": 3, "top_p": 1e-4}, "unique_first_token"),
        ({"unique_first_token": True, "n": 3, "num_beams": 2, "controls": ALLOW_TWO_TOKENS}, "unique_first_token"),
        ({"num_beams": 4, "n": 3, "max_tokens": 1, "controls": ALLOW_TWO_TOKENS}, "n"),
    ],
)
def test_invalid_beam_settings_are_refused_by_field(fields, field):
    engine = tiny.engine()
    with pytest.raises(RequestError) as excinfo:
        engine.generate("The lake", **fields)
    assert excinfo.value.field == field and field in str(excinfo.value) and engine.stats().cache_bytes_used == 0


def test_beams_are_not_streamed():
    with pytest.raises(RequestError, match="cannot be streamed"):
        next(tiny.engine().stream("The lake", num_beams=2))
