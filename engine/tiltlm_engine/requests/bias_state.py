"""One sequence's bias as it stands: the terms, the words that it has used, and how far each term has faded."""

import copy
from collections.abc import Iterable

from tiltlm_engine.controls.bias_rows import BiasTerm
from tiltlm_engine.text.used_words import UsedWords
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width


class BiasState:
    def __init__(self, terms: list[BiasTerm], vocabulary: Vocabulary, used: Iterable[int]) -> None:
        """`used` are the tokens before the output that the once rule counts."""
        self.terms, self.is_opening = terms, True
        once = any(term.once for term in terms)
        self.used_words = UsedWords(vocabulary, logit_width(vocabulary.size), used) if once else None
        self.fades = {place: term.row.fading() for place, term in enumerate(terms) if term.row.fading}

    def add(self, token: int) -> None:
        self.is_opening = False
        if self.used_words:
            self.used_words.add(token)
        for fade in self.fades.values():
            fade.add(token)

    def copy(self) -> "BiasState":
        other = copy.copy(self)
        other.used_words = self.used_words.copy() if self.used_words else None
        other.fades = {place: copy.copy(fade) for place, fade in self.fades.items()}
        return other
