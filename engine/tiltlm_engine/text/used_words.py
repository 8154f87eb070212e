"""The once rule's memory: a bit for each token whose word a row already holds."""

import copy
from collections.abc import Iterable

import numpy as np

from tiltlm_engine.text.vocabulary import Vocabulary
from tiltlm_kernels.sampling.bias import MASK_BITS, mask_words


class UsedWords:
    def __init__(self, vocabulary: Vocabulary, width: int, tokens: Iterable[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._spelled = ""  # the word that the latest tokens spell together
        self.mask = np.zeros(mask_words(width), np.uint32)
        for token in tokens:
            self.add(token)

    def copy(self) -> "UsedWords":
        other = copy.copy(self)
        other.mask = self.mask.copy()
        return other

    def add(self, token: int) -> None:
        vocabulary = self._vocabulary
        if token >= vocabulary.size:
            return
        # "Crypt" + "ography" uses up both pieces, and the single token " cryptography" too.
        word = vocabulary.words[token]
        continues = vocabulary.texts[token].isalpha() and self._spelled.isalpha()
        self._spelled = self._spelled + word if continues else word
        for spelling in {word, self._spelled}:
            for same in vocabulary.tokens_of_word.get(spelling, ()):
                self.mask[same // MASK_BITS] |= np.uint32(1 << same % MASK_BITS)
