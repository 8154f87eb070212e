"""Follows a text through a set of phrases, and finds the tokens that would complete one."""

import bisect
import codecs
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiltlm_engine.controls.base import TokenMask
from tiltlm_engine.text.detokenizer import HALF_CHARACTER
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width

# Thai to Myanmar, Khmer, and the scripts of China and Japan put no spaces between words, so each character is one.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
INDIC = "\u0900-\u0963\u0966-\u0dff"  # whose vowel signs Python does not count as letters
LETTER = re.compile(f"[^\\W_{UNSPACED}]|[{INDIC}]")
# Of a token that leaves a phrase complete. The word must then go on, which the model seldom meant it to.
COST = 8.0
KEPT_STATES, KEPT_BEGINNINGS = 512, 4096


@dataclass(frozen=True)
class Spelling:
    """How a ban reads text."""

    ignore_case: bool
    breaks: frozenset[str] = frozenset()  # letters before which a stop string may cut the text off

    def plain(self, text: str) -> str:
        return re.sub(r"\s+", " ", text.casefold() if self.ignore_case else text).replace("’", "'")


@functools.lru_cache(1 << 14)
def is_letter(character: str) -> bool:
    return bool(LETTER.match(character))


def whole_characters(spelled: bytes) -> tuple[str, bytes]:
    """The text, and the bytes at its end that may yet become a letter's or another character's."""
    text, read = codecs.utf_8_decode(spelled, "replace", False)
    return text, spelled[read:]


@functools.lru_cache(1 << 12)
def may_end_as_letter(unfinished: bytes) -> bool:
    """With one more byte."""
    return any(is_letter((unfinished + bytes([last])).decode(errors="replace")[:1]) for last in range(0x80, 0xC0))


def with_prefix(ordered: list[str], prefix: str) -> list[str]:
    return ordered[bisect.bisect_left(ordered, prefix) : bisect.bisect(ordered, prefix + chr(sys.maxunicode))]


class Pieces:
    """Tokens by a stretch of their text: `closed` if the word's end follows in the token, `open` if nothing does."""

    def __init__(self) -> None:
        self.closed: dict[str, list[int]] = defaultdict(list)
        self.open: dict[str, list[int]] = defaultdict(list)

    def add(self, token: int, text: str, start: int, ends: list[int]) -> None:
        self.open[text[start:]].append(token)
        for end in ends:
            if end > start:
                self.closed[text[start:end]].append(token)

    @functools.cached_property
    def ordered(self) -> list[str]:
        return sorted(self.open)


class TokenIndex:
    """The vocabulary's tokens, indexed by the stretches of words that they hold."""

    def __init__(self, vocabulary: Vocabulary, spelling: Spelling) -> None:
        self.spelling = spelling
        self.spelled = [vocabulary.token_bytes(x) if text else b"" for x, text in enumerate(vocabulary.texts)]
        self.leading, self.inner = Pieces(), Pieces()  # from a token's first character, and from a later word's
        self.breaking: list[int] = []  # those that do not go on with the word before them
        self.finishing = [token for token, own in enumerate(self.spelled) if own and own[0] & 0xC0 == 0x80]
        for token, spelled in enumerate(self.spelled):
            text, unfinished = whole_characters(spelled)
            text = spelling.plain(text + HALF_CHARACTER * bool(unfinished and not may_end_as_letter(unfinished)))
            if not spelled or (text and (not is_letter(text[0]) or text[0] in spelling.breaks)):
                self.breaking.append(token)
            # The places inside the text where a phrase may begin, and those where one may end.
            letters, inside = list(map(is_letter, text)), range(1, len(text))
            starts = [place for place in inside if not (letters[place - 1] and letters[place])]
            ends = [place for place in inside if place in starts or text[place] in spelling.breaks]
            self.leading.add(token, text, 0, ends)
            for start in starts:
                self.inner.add(token, text, start, ends)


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

    def _allowed(self, state: State, is_last: bool) -> TokenMask:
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
        return TokenMask(mask, costly=np.flatnonzero(costly & ~banned), cost=COST)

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
            begun = frozenset(filter(self._is_begun, longer if goes_on else {*longer, character}))
            in_word = is_letter(character)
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
