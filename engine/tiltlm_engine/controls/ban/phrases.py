"""Follows a text through a set of phrases, and finds the tokens that would complete one."""

import bisect
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tiltlm_engine.controls.ban.spelling import (
    Pieces,
    TokenIndex,
    is_letter,
    may_end_as_letter,
    whole_characters,
    with_prefix,
)
from tiltlm_engine.controls.base import Allowed
from tiltlm_engine.text.vocabulary import logit_width

# Of a token that leaves a phrase complete. The word must then go on, which the model seldom meant it to.
COST = 8.0
KEPT_STATES, KEPT_BEGINNINGS = 512, 4096


class State(NamedTuple):
    begun: frozenset[str] = frozenset()  # the beginnings of phrases that the text ends in
    in_word: bool = False
    unfinished: bytes = b""  # of the next character


class Phrases:
    def __init__(self, index: TokenIndex, phrases: Collection[str], stems: set[str], ends: frozenset[int]) -> None:
        """`phrases` are in the index's spelling. Those in `stems` appear whatever follows. `ends` end a text."""
        self._index, self._phrases, self._stems, self._sorted = index, frozenset(phrases), stems, sorted(phrases)
        self._width, self.longest = logit_width(len(index.spelled)), max(map(len, phrases), default=0)
        self._breaking = np.array([*index.breaking, *ends], np.int64)
        whole = [(phrase, phrase) for phrase in phrases]
        self._inner, marks = self._completing(index.inner, whole), [x for x in whole if not is_letter(x[0][0])]
        # By whether the text is in a word, where only a phrase that begins with no letter can begin.
        self._leading = {False: self._completing(index.leading, whole), True: self._completing(index.leading, marks)}
        # Thousands of phrases may share a beginning such as "the ", which many states then have.
        self._continuing = functools.lru_cache(KEPT_BEGINNINGS)(
            lambda x: self._completing(index.leading, self._rests(x))
        )
        self.allowed = functools.lru_cache(KEPT_STATES)(self._allowed)

    def start(self, before: str) -> State:
        """A phrase that the prompt has begun may not be finished. The output's own first word counts as whole."""
        state, _ = self._read(State(), before[-4 * self.longest :].encode())
        return State(state.begun - self._phrases)

    def after(self, state: State, token: int) -> State:
        return self._read(state, self._index.spelled[token])[0]

    def _allowed(self, state: State, is_last: bool) -> Allowed:
        banned, costly = np.zeros((2, self._width), bool)
        is_complete = not self._phrases.isdisjoint(state.begun)
        plain = State() if state.unfinished else state  # to a token that leaves the character broken
        for closing, completing in (self._inner, self._leading[plain.in_word], *map(self._continuing, plain.begun)):
            banned[closing] = costly[completing] = True
        if is_complete:
            banned[slice(None) if state.unfinished else self._breaking] = True
        if is_complete and is_last:  # half a character would be shown as a mark, which ends the word
            banned[self._index.leading.open.get("", [])] = True
        for token in self._index.finishing if state.unfinished else ():
            after, banned[token] = self._read(state, self._index.spelled[token])
            costly[token] = not self._phrases.isdisjoint(after.begun)
        if is_last:
            banned |= costly
        mask = np.packbits(~banned, bitorder="little").view(np.int32)
        return Allowed(mask, costly=np.flatnonzero(costly & ~banned), cost=COST)

    def _rests(self, begun: str) -> Iterator[tuple[str, str]]:
        for phrase in with_prefix(self._sorted, begun):
            if phrase != begun:
                yield phrase[len(begun) :], phrase
                if begun.endswith(" "):  # a run of spaces counts as one
                    yield phrase[len(begun) - 1 :], phrase

    def _read(self, state: State, spelled: bytes) -> tuple[State, bool]:
        """The next state, and whether a phrase has appeared."""
        text, unfinished = whole_characters(state.unfinished + spelled)
        begun, in_word, appeared, spelling = state.begun, state.in_word, False, self._index.spelling
        for character in spelling.plain(text):
            goes_on = in_word and is_letter(character)
            appeared |= (not goes_on or character in spelling.breaks) and not self._phrases.isdisjoint(begun)
            longer = {own if own[-1] == character == " " else own + character for own in begun}
            begun, in_word = (
                frozenset(filter(self._is_begun, longer if goes_on else {*longer, character})),
                is_letter(character),
            )
            appeared |= not self._stems.isdisjoint(begun)
        if not self._phrases.isdisjoint(begun):
            appeared |= not in_word or bool(unfinished and not may_end_as_letter(unfinished))
        return State(begun, in_word, unfinished), appeared

    def _is_begun(self, text: str) -> bool:
        place = bisect.bisect_left(self._sorted, text)
        return place < len(self._sorted) and self._sorted[place].startswith(text)

    def _completing(self, pieces: Pieces, rests: Iterable[tuple[str, str]]) -> tuple[np.ndarray, np.ndarray]:
        """For the rests of some phrases: the tokens that make one appear, and those after which its word must go on."""
        closing, completing = set[int](), set[int]()
        for rest, phrase in rests:
            if phrase in self._stems:
                closing.update(*map(pieces.open.__getitem__, with_prefix(pieces.ordered, rest)))
            else:
                closing.update(pieces.closed.get(rest, ()))
                (completing if is_letter(phrase[-1]) else closing).update(pieces.open.get(rest, ()))
        return np.fromiter(closing, np.int64), np.fromiter(completing, np.int64)
