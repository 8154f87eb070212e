"""Searches a corpus for the sentences that contain PPMI's context words and phrases, or their inflected variants."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiltlm_engine.assets.corpus.builder import split_words
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.base.errors import RequestError, preview

NEARBY_SENTENCES = 5
MIN_LIFT = 3  # how many times more often than chance a doubtful variant must occur near its word
APOSTROPHES = {"'", "’", "‘"}
# A word's variants are the English words that differ from it only in their ending.
# fmt: off
ENDINGS = (
    "", "s", "es", "e", "y", "ies", "ed", "ied", "ing", "ings", "er", "ers", "or", "ors", "ly", "ily", "ness",
    "ic", "ics", "ical", "ically", "al", "ally", "ial", "ian", "ians", "ist", "ists", "ism", "ity", "ities",
    "ion", "ions", "ional", "ation", "ations", "ational", "ive", "ively", "ment", "ments", "able", "ability",
    "ize", "izes", "ized", "izing", "ization", "ise", "ised", "ising", "isation", "ous", "ful",
)
# fmt: on
MIN_STEM = 4
RELATED_PREFIX_LEN = 8  # characters; words with a common prefix this long are almost always related


@dataclass(frozen=True)
class Match:
    sentences: np.ndarray  # ascending
    forms: dict[str, int]  # each matched spelling, with its number of sentences
    missing: list[str]  # the phrases that occur nowhere


def match_context(corpus: Corpus, context: Sequence[str], variants: bool) -> Match:
    """Returns the sentences that contain any phrase of `context`. Raises if none does."""
    found: dict[str, np.ndarray] = {}
    missing = []
    for phrase in context:
        words = split_words(phrase)
        choices = [APOSTROPHES if word in APOSTROPHES else _inflections(word) if variants else {word} for word in words]
        forms = _find_phrases(corpus, choices)
        if len(words) == 1:  # in a phrase, the other words already rule out an unrelated variant
            forms = _filter_variants(corpus, words[0], forms)
        found |= forms
        if not forms:
            missing.append(phrase)
    if not found:
        raise RequestError("context", f"the context {preview(missing)} occurs nowhere in the corpus")
    counts = {form: len(found[form]) for form in sorted(found, key=lambda form: (-len(found[form]), form))}
    return Match(np.unique(np.concatenate(list(found.values()))), counts, missing)


def _find_phrases(corpus: Corpus, choices: list[set[str]]) -> dict[str, np.ndarray]:
    """Finds the phrases whose i-th word is in `choices[i]`. Returns each one's sentence indices, by its text."""
    if not choices:
        return {}
    spelling: dict[int, str] = {}
    for offset, words in enumerate(choices):
        in_corpus = {corpus.word_ids[word]: word for word in words if word in corpus.word_ids}
        spelling |= in_corpus
        allowed = np.zeros(len(corpus.word_ids), bool)
        allowed[list(in_corpus)] = True
        if offset == 0:
            starts = np.flatnonzero(allowed[corpus.words])
            sentences = np.searchsorted(corpus.word_offsets, starts, side="right") - 1
            keep = starts + len(choices) <= corpus.word_offsets[sentences + 1]
        else:
            keep = allowed[corpus.words[starts + offset]]
        starts, sentences = starts[keep], sentences[keep]
        if not len(starts):
            return {}

    runs = corpus.words[starts[:, None] + np.arange(len(choices))]
    forms = {}
    while len(runs):
        same = (runs == runs[0]).all(1)
        forms[" ".join(spelling[word] for word in runs[0])] = np.unique(sentences[same])
        runs, sentences = runs[~same], sentences[~same]
    return forms


def _filter_variants(corpus: Corpus, word: str, forms: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Drops the doubtful variants that seldom occur near `word`. Spelling alone would join "policy" and "police"."""
    sure = [form for form in forms if _is_surely_related(word, form)]
    if not sure:
        return forms
    near = np.zeros(corpus.sentences, bool)
    anchors = np.concatenate([forms[form] for form in sure])
    for distance in range(-NEARBY_SENTENCES, NEARBY_SENTENCES + 1):
        near[(anchors + distance).clip(0, corpus.sentences - 1)] = True
    threshold = min(MIN_LIFT * near.mean(), 0.5)  # a multiple of the share that chance would put nearby
    return {form: sentences for form, sentences in forms.items() if form in sure or near[sentences].mean() >= threshold}


def _inflections(word: str) -> set[str]:
    """Returns the word with every candidate ending. Most are not real words, and will match nothing."""
    if not word.isalpha() or len(word) < 3:
        return {word}
    stems = {word.removesuffix(ending) for ending in ENDINGS}
    stems |= {stem[:-1] for stem in stems if stem[-2:-1] == stem[-1:]}  # "planning"
    stems = {stem for stem in stems if len(stem) >= MIN_STEM}
    derived = {stem + ending for stem in stems for ending in ENDINGS}
    doubled = {stem + stem[-1] + ending for stem in stems for ending in ("ed", "ing", "er", "ers")}
    singular = {word[:-1]} if len(word) > 3 and _plural(word[:-1]) == word else set()
    return {word, _plural(word)} | singular | derived | doubled


def _is_surely_related(word: str, form: str) -> bool:  # the same word but for a plural, or a long common prefix
    same = form in (word, _plural(word)) or word == _plural(form)
    return same or len(os.path.commonprefix([word, form])) >= RELATED_PREFIX_LEN


def _plural(word: str) -> str:
    if word.endswith("y") and word[-2:-1] not in "aeiou":
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "z", "ch", "sh")) else "s")
