"""The bias controls (NIWF, PPMI, `LogitBias` and users' subclasses), against their formulas."""

import math
import re
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoTokenizer

import tiny
from tiltlm import NIWF, PPMI, BiasControl, LogitBias, Request, RequestError, Scope, corpus_from_texts
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.registry import Assets
from tiltlm_engine.controls.bias import UsedWords
from tiltlm_engine.text.vocabulary import Vocabulary

TOKENIZER = tiny.tokenizer()
CORPUS = corpus_from_texts(tiny.TEXT, TOKENIZER)
SENTENCES = re.findall(r"\S[^.]*\.", tiny.TEXT)
ENCODED = [TOKENIZER.encode(" " + sentence) for sentence in SENTENCES]
COUNTS = Counter(token_id for ids in ENCODED for token_id in ids)


def bias_row(control, tokenizer=TOKENIZER, prompt=None):
    vocabulary = Vocabulary(tokenizer)
    return control.bias_row(Scope(vocabulary, Assets(vocabulary), prompt)).tolist()


def token_id(text, tokenizer=TOKENIZER):
    [only] = tokenizer.encode(text)
    return only


def niwf_weight(t, k):
    return min(max(max(COUNTS.values()) / (k * COUNTS[t]), math.exp(-5)), 1) if COUNTS[t] else 1


def test_additive_niwf_matches_the_papers_equation_for_every_token():
    expected = [niwf_weight(t, 100) for t in range(len(TOKENIZER))]
    assert bias_row(NIWF(CORPUS, form="additive")) == pytest.approx(expected)


def test_log_niwf_rewards_only_word_starts_that_occur():
    k = max(COUNTS.values()) / min(COUNTS.values())
    starts = [bool(COUNTS[t] and re.match(r" [^\W\d]", TOKENIZER.decode([t]))) for t in range(len(TOKENIZER))]
    expected = [math.log(niwf_weight(t, k)) + 5 if start else 0 for t, start in enumerate(starts)]
    assert bias_row(NIWF(CORPUS)) == pytest.approx(expected, abs=1e-5) and max(expected) == 5


@pytest.mark.checkpoint
def test_embedded_niwf_matches_the_papers_figure_and_skips_subwords():
    gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
    bias = bias_row(NIWF(), gpt2)
    figure = {"the": -3.15, "many": -3.15, "people": -3.15, "companies": -2.6, "governments": -1.2, "Bitcoin": 0}
    figure |= {"developers": 0.65, "crypto": 1.85}
    errors = [bias[token_id(" " + word, gpt2)] - 3.15 - shift for word, shift in figure.items()]
    assert math.sqrt(sum(error**2 for error in errors) / len(errors)) < 0.5
    assert [bias[token_id(piece, gpt2)] for piece in (" unf", " Earthqu", "ography", "\n", "<|endoftext|>")] == [0] * 5


def reference_ppmi(pattern, min_count):
    """Returns each token's PPMI with the corpus's sentences that match the pattern."""
    matching = [set(ids) for ids, text in zip(ENCODED, SENTENCES, strict=True) if re.search(pattern, text, re.I)]
    scores = []
    for t in range(len(TOKENIZER)):
        joint, count = sum(t in ids for ids in matching), sum(t in ids for ids in ENCODED)
        scores.append(max(0, math.log(joint * len(SENTENCES) / (len(matching) * count))) if joint >= min_count else 0)
    return scores


@pytest.mark.parametrize(
    ("context", "variants", "pattern"),
    [
        (["DATABASE"], False, r"\bdatabase\b"),
        (["database"], True, r"\bdatabases?\b"),
        (["data"], True, r"\bdata\b"),
        (["cryptography"], True, r"\bcryptograph"),
        (["the lake", "key"], False, r"\bthe lake\b|\bkey\b"),
        (["data structure"], True, r"data structures"),
    ],
)
@pytest.mark.parametrize("min_count", [1, 2])
def test_ppmi_matches_the_formula(context, variants, pattern, min_count):
    control = PPMI(CORPUS, context, variants=variants, min_count=min_count, include_context=True)
    assert bias_row(control) == pytest.approx(reference_ppmi(pattern, min_count), abs=1e-6)


def test_ppmi_has_other_defaults_when_the_corpus_is_the_prompt():
    on_corpus = bias_row(PPMI(CORPUS, "database"))
    assert on_corpus[token_id(" database")] == on_corpus[token_id(" disk")] == 0 < on_corpus[token_id(" query")]
    on_prompt = bias_row(PPMI("prompt", "database"), prompt=tiny.TEXT)
    assert on_prompt == pytest.approx(reference_ppmi("database", 1), abs=1e-6)


def test_a_context_word_gets_no_bias_through_its_subwords():
    bias = bias_row(PPMI(corpus_from_texts(["The quokka needs a key."] * 3 + ["No."] * 9, TOKENIZER), "quokka"))
    assert not any(bias[piece] for piece in TOKENIZER.encode(" quokka")) and bias[token_id(" key")] > 1


@pytest.mark.parametrize("context", ["base", "tables disk", "disk. A", "-"])
def test_a_context_that_occurs_nowhere_is_an_error(context):
    with pytest.raises(RequestError, match="occurs nowhere"):
        bias_row(PPMI(CORPUS, context))


def test_context_variants_need_more_than_a_similar_spelling():
    lines = ["We compress files.", "Compression helps.", "A policy holds.", "Policies differ."] + ["Filler."] * 80
    corpus = corpus_from_texts(lines + ["The police came.", "Use C++ for human-computer work.", "Use C."], TOKENIZER)
    forms = {c: set(match_context(corpus, [c], True).forms) for c in ("policy", "compress", "Human computer")}
    assert list(forms.values()) == [{"policy", "policies"}, {"compress", "compression"}, {"human computer"}]
    assert len(match_context(corpus, ["C++"], True).sentences) == 1


@pytest.mark.parametrize(
    ("fields", "first_time"),
    [
        ({"prompt": "A road"}, True),
        ({"prompt": "A lake"}, False),
        ({"prompt": "A LAKE"}, False),  # spelled in several tokens
        ({"messages": [{"role": "user", "content": "A lake"}]}, True),
        ({"prompt": "A lake", "controls": [PPMI("prompt", "lake")]}, True),
    ],
)
def test_once_counts_words_in_the_output_and_in_a_plain_prompt(fields, first_time):
    lake = token_id(" lake")
    controls = [LogitBias({lake: 99}, once=True), LogitBias({5: 50}), *fields.get("controls", ())]
    [completion] = tiny.engine().generate(**fields | {"controls": controls}, max_tokens=3)
    assert completion.token_ids == [lake if first_time else 5, 5, 5]


def test_a_used_word_covers_its_other_spellings():
    mask = UsedWords(Vocabulary(TOKENIZER), [token_id(" the")]).mask
    used = {TOKENIZER.decode([t]) for t in range(448) if mask[t // 32] >> t % 32 & 1}
    assert used >= {" the", " The", "The"} and {text.strip().lower() for text in used} == {"the"}


@dataclass(frozen=True)
class FixedBias(BiasControl):
    values: list

    def bias_row(self, scope):
        return torch.tensor(self.values)


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ([LogitBias({99_999: 1})], "99999"),
        ([LogitBias(dict.fromkeys(range(start, len(TOKENIZER), 2), -math.inf)) for start in (0, 1)], "every token"),
        ([LogitBias({5: -math.inf}, strength=-1)], "strength"),
        ([FixedBias([0.0])], "shape"),
        ([FixedBias([math.nan] * len(TOKENIZER))], "NaN"),
        ([NIWF("no-such-file")], "no-such-file"),
    ],
)
def test_a_bad_bias_is_refused_and_the_engine_still_works(controls, message):
    engine = tiny.engine()
    with pytest.raises(RequestError, match=message):
        engine.submit(Request("The", controls=controls))
    assert not engine.has_work and engine.generate("The", min_tokens=1)[0].token_ids


@pytest.mark.parametrize("temperature", [0.7, 0])
def test_the_lift_is_the_gain_in_logprob(engine, temperature):
    bias, prompt = torch.linspace(-2, 2, len(tiny.tokenizer())), tiny.random_prompt(4)
    control = LogitBias(dict(enumerate(bias.tolist())))
    [completion] = engine.generate(prompt, controls=[control], temperature=temperature, lift=True, max_tokens=5, seed=0)
    logits = tiny.output_logits(tiny.model(), prompt, completion.token_ids).double() / (temperature or 1)
    gains = (logits + bias / (temperature or 1)).log_softmax(1) - logits.log_softmax(1)
    assert completion.token_lifts == pytest.approx(gains[range(5), completion.token_ids].tolist(), abs=1e-4)


def test_non_dataclass_controls_with_different_attributes_share_no_bias_row():
    class Favourite(BiasControl):
        def __init__(self, favourite):
            super().__init__()
            self.token = favourite

        def bias_row(self, scope):
            return (torch.arange(scope.vocabulary.size) == self.token) * 99.0

    engine = tiny.engine()
    assert [engine.generate("A", controls=[Favourite(x)], max_tokens=1)[0].token_ids for x in (5, 6)] == [[5], [6]]
