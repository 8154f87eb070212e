"""Banned phrases, against a regular expression over the finished text."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import PPLM, Ban, Engine, Guidance, LogitBias, Lookahead, Request, RequestError, Scope
from tiltlm_engine.controls.ban.phrases import Phrases
from tiltlm_engine.controls.base import OutputContext
from tiltlm_engine.text.vocabulary import Vocabulary

VOCABULARY = Vocabulary(tiny.tokenizer())


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


def appears(phrase, text):
    pattern = r"\s+".join(map(re.escape, phrase.removesuffix("*").split()))
    before, after = (rule * edge.isalnum() for rule, edge in ((r"(?<![^\W_])", phrase[0]), (r"(?![^\W_])", phrase[-1])))
    return bool(re.search(before + pattern + after, text, re.IGNORECASE))


def spellings(tokenizer, phrase):
    """The tokens of the phrase in three letter cases: whole, after a space, and letter by letter."""
    forms = [phrase.lower(), phrase.title(), phrase.upper()]
    pieces = [*forms, *(" " + form for form in forms), *"".join(forms), " ", ".", "\n"]
    return {token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)}


def passes(ban, tokens, before="", stop=()):
    matcher = ban.matcher(Scope(VOCABULARY, None), OutputContext(before, frozenset([0]), frozenset([0]), stop))
    for place, token in enumerate(tokens, 1):
        if not matcher.next_mask(place == len(tokens)).bitmask[token // 32] >> (token % 32) & 1:
            return False
        matcher.advance(token)
    return True


def split_anyhow(text, draw):
    """One of the text's tokenisations."""
    left, tokens = text.encode(), []
    spelled = list(enumerate(map(VOCABULARY.token_bytes, range(VOCABULARY.size))))[1:]
    while left:
        token, own = draw.choice([pair for pair in spelled if left.startswith(pair[1])])
        left, tokens = left[len(own) :], [*tokens, token]
    return tokens


WORDS = st.sampled_from(["the", "The", "key", "data", "DATA", "base", "é", "É", "кот", "КОТ", "a", "—", ".", " ", "\n"])
PHRASES = st.lists(WORDS, min_size=1, max_size=3).map(lambda own: "".join(own).strip()).filter(bool)
PHRASES |= PHRASES.map("{}*".format)


@settings(max_examples=600)
@given(st.lists(PHRASES, min_size=1, max_size=3), st.lists(WORDS, min_size=1, max_size=8), st.integers(0, 99))
def test_a_text_can_be_written_if_and_only_if_it_has_no_phrase(phrases, words, seed):
    text = "".join(words)
    tokens = split_anyhow(text, random.Random(seed))
    clean = not any(appears(phrase, text) for phrase in phrases)
    assert passes(Ban(phrases), tokens) == passes(Ban(phrases), [*tokens, 0]) == clean


@pytest.mark.parametrize(
    ("ban", "text", "options", "expected"),
    [
        (Ban("Key", ignore_case=False), "a key", {}, True),
        (Ban("Key", ignore_case=False), "a Key", {}, False),
        (Ban("the key"), " key", {"before": "It is the"}, False),
        (Ban("key"), ".", {"before": "a key"}, True),
        (Ban("key"), "key", {"before": "mon"}, False),
        (Ban("key"), "keys", {"stop": ["s"]}, False),
        (Ban("key"), "_key_", {}, False),
        (Ban("don't"), "don’t", {}, False),
        (Ban("café"), "cafe\u0301", {}, False),
        (Ban("straße"), "STRASSE", {}, False),
        (Ban("猫"), "我的猫很", {}, False),
        (Ban("apolog*"), "We Apologise", {}, False),
        (Ban("apolog*"), "unapologetic Apollo", {}, True),
        (Ban("the crypt*"), " cryptographer", {"before": "Ask the"}, False),
        (Ban(r"key\*"), "keys, key", {}, True),
        (Ban(r"key\*"), "a key*", {}, False),
        (Ban(r"\*sighs\* a"), "*sighs* a", {}, False),
        (Ban("*"), "a*b", {}, False),
        (Ban("**"), "a * b", {}, True),
        (Ban("k*y"), "k*y", {}, False),
    ],
)
def test_what_counts_as_the_phrase(ban, text, options, expected):
    assert passes(ban, tiny.tokenizer().encode(text), **options) == expected


@pytest.mark.parametrize("phrase", ["key", "a k", "é", "ke*"])
def test_a_strong_bias_never_brings_it(engine, phrase):
    bias = LogitBias(dict.fromkeys([*spellings(tiny.tokenizer(), phrase), 0], 30.0))
    fields = {"n": 500, "max_tokens": 12, "seed": 0, "top_k": 0, "temperature": 3}
    free, held = (engine.generate("The", controls=[bias, *own], **fields) for own in ([], [Ban(phrase)]))
    assert sum(appears(phrase, x.text) for x in free) >= 5 and not any(appears(phrase, x.text) for x in held)


def test_10000_phrases_hold_and_a_shared_beginning_is_searched_once(monkeypatch):
    draw = random.Random(0)
    words = sorted({"".join(draw.choices("abcdefgh", k=6)) for _ in range(12_000)})
    ban = Ban([f"the {word}{'*' * (place % 2)}" for place, word in enumerate(words[:10_000])])
    searched, rests = [], Phrases._rests
    monkeypatch.setattr(Phrases, "_rests", lambda self, begun: searched.append(begun) or rests(self, begun))
    for place in draw.sample(range(len(words)), 60):
        whole, longer = (tiny.tokenizer().encode(f"the {words[place]}{end}") for end in ("", "s"))
        assert passes(ban, whole) == (place >= 10_000)
        assert passes(ban, longer) == (place >= 10_000 or place % 2 == 0)
    assert len(searched) == len(set(searched)) > 60


@pytest.mark.checkpoint
def test_nor_does_it_in_a_real_model():
    engine = Engine("distilbert/distilgpt2")
    bias = LogitBias(dict.fromkeys(spellings(engine.tokenizer, "cat"), 20.0))
    fields = {"max_tokens": 5, "seed": 0, "temperature": 3}
    free = engine.generate("My", n=50, controls=[bias], **fields)
    held = engine.generate("My", n=500, controls=[bias, Ban("cat")], **fields)
    assert sum(appears("cat", x.text) for x in free) >= 5 and not any(appears("cat", x.text) for x in held)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_with_beams_and_model_controls(family):
    engine, bias = tiny.engine(family), LogitBias(dict.fromkeys(tiny.tokenizer().encode(" key key"), 25.0))
    aim = {"head": tiny.head(), "label": 1}
    others = [PPLM(**aim, iterations=1), Lookahead(**aim), Guidance("A")] * engine.fast_path
    for fields in [{"num_beams": 3, "n": 3, "controls": []}, *({"controls": [own]} for own in others)]:
        for ban in ([], [Ban("key")]):
            done = engine.generate(
                "The", max_tokens=6, seed=0, **fields | {"controls": [*fields["controls"], bias, *ban]}
            )
            assert {appears("key", x.text) for x in done} == {not ban}


def test_a_longer_word_can_be_streamed_and_other_rows_are_untouched(engine):
    tokens = [token for piece in (" key", "s", ".") for token in tiny.tokenizer().encode(piece)]
    chunks = engine.stream("The", max_tokens=len(tokens), controls=[tiny.Script(tuple(tokens)), Ban("key")])
    assert "".join(chunk.text for chunk in chunks) == " keys."
    plain = Request("The", seed=1, id=0)
    assert engine.generate([plain, Request("A", controls=[Ban("a")])])[0] == engine.generate(plain)[0]


def test_a_token_that_would_force_a_longer_word_is_made_unlikely(engine):
    [key] = tiny.tokenizer().encode(" key")
    fields = {"max_tokens": 2, "logprobs": 2, "controls": [LogitBias({key: 20.0})]}
    [free], [held] = (
        engine.generate("The", **fields | {"controls": fields["controls"] + own}) for own in ([], [Ban("key")])
    )
    gaps = [x.logprobs[0][0][1] - x.logprobs[0][1][1] for x in (free, held)]
    assert gaps[0] - gaps[1] == pytest.approx(8, abs=1e-3)


@pytest.mark.parametrize("phrases", [[""], [" "], ["a"] * 10_001, ["delv* into"], ["a" * 257], [3], 3])
def test_bad_phrases_are_refused(phrases):
    with pytest.raises(RequestError, match="phrases"):
        Ban(phrases)
