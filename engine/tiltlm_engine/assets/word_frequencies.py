"""The embedded English frequencies (wordfreq's), for the tokens that are whole words."""

import itertools
from weakref import WeakKeyDictionary

import numpy as np

from tiltlm_engine.text.vocabulary import Vocabulary

LONGER_WORDS = 60_000  # the commonest words, whose first tokens show what is mostly a piece
_computed: WeakKeyDictionary[Vocabulary, tuple[np.ndarray, float]] = WeakKeyDictionary()


def whole_word_frequencies(vocabulary: Vocabulary) -> tuple[np.ndarray, float]:
    """Each token's frequency as a word, 0 for a token that is none; and the commonest word's frequency."""
    if vocabulary not in _computed:  # over a second's work, which every k and form shares
        _computed[vocabulary] = _compute(vocabulary)
    return _computed[vocabulary]


def _compute(vocabulary: Vocabulary) -> tuple[np.ndarray, float]:
    import wordfreq

    frequencies = wordfreq.get_frequency_dict("en")  # commonest first
    as_word = np.zeros(vocabulary.tokenizer_size)
    for token in vocabulary.word_starts:
        as_word[token] = frequencies.get(vocabulary.words[token], 0)

    # The list's long tail holds typos and abbreviations such as "unf" and "th", which would rank as rare words.
    # Such a token is a piece: it opens longer words more often than it stands alone.
    words = [word for word in itertools.islice(frequencies, LONGER_WORDS) if word.isalpha()]
    as_piece = np.zeros_like(as_word)
    for spellings in (words, [word.capitalize() for word in words]):
        for word, tokens in zip(words, vocabulary.encode(spellings), strict=True):
            if len(tokens) > 1:
                as_piece[tokens[0]] += frequencies[word]
    return np.where(as_word >= as_piece, as_word, 0)[: vocabulary.size], next(iter(frequencies.values()))
