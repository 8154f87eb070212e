"""The valence control against its formula, on transformers' logits."""

import pytest
import torch

import tiny
from tiltlm import Engine, Lexicon, Request, RequestError, Valence

WORDS = {"calm": 0.9, "lake": 1.0, "road": 1.0, "key": 0.1, "secret": 0.0}


@pytest.fixture(scope="module")
def tokenizer():
    extended = tiny.tokenizer.__wrapped__()
    extended.add_tokens([" not", " good", " bad", " but"])
    return extended


def encode_words(tokenizer, text):
    tokens = tokenizer.encode(text)
    assert len(tokens) == len(text.replace(".", " .").split())
    return tokens


@torch.no_grad()
def measure_biases(tokenizer, control, output, watched, family="gpt2"):
    """Forces `output`. Returns the control's bias at each step on the watched word, relative to a neutral one."""
    model, tokens = tiny.model(family, vocab_size=len(tokenizer)), encode_words(tokenizer, output)
    pair = encode_words(tokenizer, f" {watched} the")

    class ForceAndKeepPair(tiny.ForceTokens):
        def adjust(self, logits, rows):
            kept = torch.full_like(logits, -torch.inf)
            kept[:, pair] = logits[:, pair]
            return kept.index_fill_(1, torch.tensor([self.tokens[len(rows[0].output_ids)]]), 1e3)

    request = Request([5], controls=[control, ForceAndKeepPair(tuple(tokens))], max_tokens=len(tokens), logprobs=3)
    [completion] = Engine.from_model(model, tokenizer).generate(request)
    assert (completion.token_ids, completion.target) == (tokens, control.target)
    plain = model(torch.tensor([[5, *tokens[:-1]]])).logits[0][:, pair]
    return [
        dict(step)[pair[0]] - dict(step)[pair[1]] - float(logits_pair[0] - logits_pair[1])
        for step, logits_pair in zip(completion.logprobs, plain, strict=True)
    ]


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_the_bias_decays_as_the_text_gains_valence(tokenizer, family):
    control = Valence("positive", lexicon=Lexicon(WORDS), strength=10)
    biases = measure_biases(tokenizer, control, " key lake road lake road lake a", "calm", family)
    gained = [0, -0.4, 0.1, 0.6, 1.1, 1.6, 2.1]
    assert biases == pytest.approx([3 * min(max(1 - so_far / 3, 0.4), 1) for so_far in gained], abs=1e-3)


@pytest.mark.parametrize(("valence", "shift"), [(0.6, 0.4), (0.7, 1.6), (0.8, 3.6), (1, 3.6), (0.4, -1.6), (0, -14.4)])
def test_mild_words_get_little_bias_and_opposed_words_the_most(tokenizer, valence, shift):
    control = Valence("positive", strength=12, lexicon=Lexicon(WORDS | {"calm": valence}))
    assert measure_biases(tokenizer, control, " a", "calm") == pytest.approx([shift], abs=1e-3)


def test_a_negative_target_flips_the_bias(tokenizer):
    control = Valence("negative", lexicon=Lexicon(WORDS), strength=5)
    assert measure_biases(tokenizer, control, " secret a", "calm") == pytest.approx([-6, -6 * (1 - 0.5 / 3)], abs=1e-3)


@pytest.mark.parametrize(("negation", "expected"), [(True, [1, -0.5, -0.5, -0.5, 1, -0.5, 1]), (False, [1] * 7)])
def test_a_negation_holds_for_three_tokens_or_until_punctuation(tokenizer, negation, expected):
    control = Valence("positive", lexicon=Lexicon(WORDS), strength=1 / 0.3, negation=negation)
    assert measure_biases(tokenizer, control, " not a a a not. a", "calm") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("word", "shift"), [("good", 0.3), ("bad", -1.2), ("not", -0.3), ("but", -0.25)])
def test_the_embedded_lexicon_is_the_default(tokenizer, word, shift):
    assert measure_biases(tokenizer, Valence("positive", strength=1), " a", word) == pytest.approx([shift], abs=1e-3)


def test_requests_share_a_bias_row_and_each_sequence_decays_separately():
    engine, control = tiny.engine(), Valence("positive", lexicon=tiny.lexicon()[0], once=False)
    requests = [Request([seed], controls=[control], seed=seed, n=2, ignore_eos=True) for seed in (1, 2)]
    single = Request(**vars(requests[1]) | {"n": 1})
    assert engine.generate(requests)[2].token_ids == engine.generate(single)[0].token_ids
    for request in requests:
        engine.submit(request)
    engine.step()
    assert engine.stats().bias_rows == 1


@pytest.mark.parametrize("fields", [{}, {"target": "glad"}, {"target": None}])
def test_valence_needs_a_valid_target(fields):
    with pytest.raises(RequestError) as excinfo:
        Request("a", controls=[{"type": "valence", **fields}])
    assert excinfo.value.field == "target"
