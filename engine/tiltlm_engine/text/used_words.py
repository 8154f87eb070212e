"""The once rule's memory: a bit for each token whose word a text already holds."""

import copy
from collections.abc import Iterable

import numpy as np

from tiltlm_engine.text.vocabulary import Vocabulary


class UsedWords:
    def __init__(self, vocabulary: Vocabulary, width: int, tokens: Iterable[int] = ()) -> None:
        self._vocabulary, self._bits = vocabulary, bytearray(width // 8)
        self.spelled = ""  # the word that the latest tokens spell together
        for token in tokens:
            self.add(token)

    @property
    def mask(self) -> np.ndarray:
        """As the draw reads it."""
        return np.frombuffer(self._bits, "<i4")

    def copy(self) -> "UsedWords":
        other = copy.copy(self)
        other._bits = self._bits.copy()
        return other

    def add(self, token: int) -> None:
        vocabulary = self._vocabulary
        if token >= vocabulary.size:
            return
        # "Crypt" + "ography" uses up both pieces, and the single token " cryptography" too.
        word = vocabulary.words[token]
        continues = vocabulary.texts[token].isalpha() and self.spelled.isalpha()
        self.spelled = self.spelled + word if continues else word
        for spelling in {word, self.spelled}:
            same = vocabulary.tokens_of_word.get(spelling, ())
            if same and not self._bits[same[0] >> 3] >> (same[0] & 7) & 1:
                for other in same:
                    self._bits[other >> 3] |= 1 << (other & 7)
