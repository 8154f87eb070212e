"""Banned phrases, against a regular expression over the finished text."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import PPLM, Ban, Engine, Guidance, LogitBias, Lookahead, Request, RequestError, Scope
from tiltlm_engine.controls.ban import Automaton
from tiltlm_engine.controls.base import OutputContext
from tiltlm_engine.text.vocabulary import Vocabulary

VOCABULARY = Vocabulary(tiny.tokenizer())


def contains_phrase(phrase, text):
    pattern = r"\s+".join(map(re.escape, phrase.removesuffix("*").split()))
    before, after = (rule * edge.isalnum() for rule, edge in ((r"(?<![^\W_])", phrase[0]), (r"(?![^\W_])", phrase[-1])))
    return bool(re.search(before + pattern + after, text, re.IGNORECASE))


def spelling_tokens(tokenizer, phrase):
    """Returns the phrase's token ids in three letter cases: whole, after a space, and letter by letter."""
    forms = [phrase.lower(), phrase.title(), phrase.upper()]
    pieces = [*forms, *(" " + form for form in forms), *"".join(forms), " ", ".", "\n"]
    return {token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)}


def is_allowed(ban, tokens, before="", stop=()):
    """Returns whether the ban's token mask allows each of these output tokens in turn."""
    matcher = ban.matcher(Scope(VOCABULARY, None), OutputContext(before, frozenset([0]), frozenset([0]), stop))
    for count, token in enumerate(tokens, 1):
        if not matcher.next_mask(count == len(tokens)).bitmask[token // 32] >> (token % 32) & 1:
            return False
        matcher.advance(token)
    return True


def random_tokenisation(text, rng):
    """Returns token ids that spell the text, split at random points."""
    remaining, tokens = text.encode(), []
    pieces = list(enumerate(map(VOCABULARY.token_bytes, range(VOCABULARY.size))))[1:]
    while remaining:
        token, piece = rng.choice([pair for pair in pieces if remaining.startswith(pair[1])])
        remaining, tokens = remaining[len(piece) :], [*tokens, token]
    return tokens


WORDS = st.sampled_from(["the", "The", "key", "data", "DATA", "base", "é", "É", "кот", "КОТ", "a", "—", ".", " ", "\n"])
PHRASES = st.lists(WORDS, min_size=1, max_size=3).map(lambda words: "".join(words).strip()).filter(bool)
PHRASES |= PHRASES.map("{}*".format)


@settings(max_examples=600)
@given(st.lists(PHRASES, min_size=1, max_size=3), st.lists(WORDS, min_size=1, max_size=8), st.integers(0, 99))
def test_text_is_allowed_if_and_only_if_it_has_no_banned_phrase(phrases, words, seed):
    text = "".join(words)
    tokens = random_tokenisation(text, random.Random(seed))
    has_no_phrase = not any(contains_phrase(phrase, text) for phrase in phrases)
    assert is_allowed(Ban(phrases), tokens) == is_allowed(Ban(phrases), [*tokens, 0]) == has_no_phrase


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
def test_phrase_matching_rules(ban, text, options, expected):
    assert is_allowed(ban, tiny.tokenizer().encode(text), **options) == expected


@pytest.mark.parametrize("phrase", ["key", "a k", "é", "ke*"])
def test_a_strong_bias_never_produces_a_banned_phrase(engine, phrase):
    bias = LogitBias(dict.fromkeys([*spelling_tokens(tiny.tokenizer(), phrase), 0], 30.0))
    fields = {"n": 500, "max_tokens": 12, "seed": 0, "top_k": 0, "temperature": 3}
    unbanned, banned = (engine.generate("The", controls=[bias, *ban], **fields) for ban in ([], [Ban(phrase)]))
    assert sum(contains_phrase(phrase, x.text) for x in unbanned) >= 5
    assert not any(contains_phrase(phrase, x.text) for x in banned)


def test_10000_phrases_are_banned_and_a_shared_prefix_is_searched_once(monkeypatch):
    rng = random.Random(0)
    words = sorted({"".join(rng.choices("abcdefgh", k=6)) for _ in range(12_000)})
    ban = Ban([f"the {word}{'*' * (index % 2)}" for index, word in enumerate(words[:10_000])])
    searched, search = [], Automaton._suffixes
    monkeypatch.setattr(Automaton, "_suffixes", lambda self, prefix: searched.append(prefix) or search(self, prefix))
    for index in rng.sample(range(len(words)), 60):
        whole, longer = (tiny.tokenizer().encode(f"the {words[index]}{end}") for end in ("", "s"))
        assert is_allowed(ban, whole) == (index >= 10_000)
        assert is_allowed(ban, longer) == (index >= 10_000 or index % 2 == 0)
    assert len(searched) == len(set(searched)) > 60


@pytest.mark.checkpoint
def test_a_strong_bias_never_produces_a_banned_phrase_in_a_real_model():
    engine = Engine("distilbert/distilgpt2")
    bias = LogitBias(dict.fromkeys(spelling_tokens(engine.tokenizer, "cat"), 20.0))
    fields = {"max_tokens": 5, "seed": 0, "temperature": 3}
    unbanned = engine.generate("My", n=50, controls=[bias], **fields)
    banned = engine.generate("My", n=500, controls=[bias, Ban("cat")], **fields)
    assert sum(contains_phrase("cat", x.text) for x in unbanned) >= 5
    assert not any(contains_phrase("cat", x.text) for x in banned)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_ban_holds_with_beam_search_and_model_controls(family):
    engine, bias = tiny.engine(family), LogitBias(dict.fromkeys(tiny.tokenizer().encode(" key key"), 25.0))
    head_target = {"head": tiny.head(), "label": 1}
    model_controls = [PPLM(**head_target, iterations=1), Lookahead(**head_target), Guidance("A")] * engine.fast_path
    for fields in [{"num_beams": 3, "n": 3, "controls": []}, *({"controls": [control]} for control in model_controls)]:
        for ban in ([], [Ban("key")]):
            controls = [*fields["controls"], bias, *ban]
            completions = engine.generate("The", max_tokens=6, seed=0, **fields | {"controls": controls})
            assert {contains_phrase("key", x.text) for x in completions} == {not ban}


def test_a_word_that_extends_a_banned_one_streams_and_other_requests_are_unchanged(engine):
    tokens = [token for piece in (" key", "s", ".") for token in tiny.tokenizer().encode(piece)]
    chunks = engine.stream("The", max_tokens=len(tokens), controls=[tiny.ForceTokens(tuple(tokens)), Ban("key")])
    assert "".join(chunk.text for chunk in chunks) == " keys."
    plain = Request("The", seed=1, id=0)
    assert engine.generate([plain, Request("A", controls=[Ban("a")])])[0] == engine.generate(plain)[0]


def test_a_token_that_would_force_a_longer_word_is_penalised(engine):
    [key] = tiny.tokenizer().encode(" key")
    bias = LogitBias({key: 20.0})
    [unbanned] = engine.generate("The", max_tokens=2, logprobs=2, controls=[bias])
    [banned] = engine.generate("The", max_tokens=2, logprobs=2, controls=[bias, Ban("key")])
    gaps = [x.logprobs[0][0][1] - x.logprobs[0][1][1] for x in (unbanned, banned)]
    assert gaps[0] - gaps[1] == pytest.approx(8, abs=1e-3)


@pytest.mark.parametrize("phrases", [[""], [" "], ["a"] * 10_001, ["delv* into"], ["a" * 257], [3], 3])
def test_bad_phrases_are_refused(phrases):
    with pytest.raises(RequestError, match="phrases"):
        Ban(phrases)
