"""The `Ban` control: an automaton tracks the output's text, and masks tokens that would complete a banned phrase."""

import bisect
import codecs
import functools
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from tiltlm_engine.base.fields import Flag, OneOrMore, Phrase, param
from tiltlm_engine.controls.base import MaskControl, OutputContext, Scope, TokenMask, register_control
from tiltlm_engine.text.detokenizer import REPLACEMENT_CHAR
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width

# Thai to Myanmar, Khmer, and the scripts of China and Japan put no spaces between words, so each character is one.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
INDIC = "\u0900-\u0963\u0966-\u0dff"  # whose vowel signs Python does not count as letters
LETTER = re.compile(f"[^\\W_{UNSPACED}]|[{INDIC}]")
# The logit penalty for a token that completes a phrase: its word must then continue, which the model seldom intends.
COMPLETION_PENALTY = 8.0
MAX_STATES, MAX_PREFIXES = 512, 4096  # that an automaton caches
MAX_PHRASES, MAX_LENGTH = 10_000, 256
WILDCARD = re.compile(r"(?<=[^\s*\\])\*(?!\S)")  # an asterisk at the end of a word


def _check_phrase(phrase: str) -> str:
    if phrase.isspace():
        raise ValueError("more than white space")  # completes the message "phrases must be ..."
    if (stem := WILDCARD.search(phrase)) and phrase[stem.end() :].strip():  # a stem is a prefix with a wildcard: "run*"
        raise ValueError(r"a stem only in its last word (write \* for an asterisk)")
    return phrase


@register_control("ban")
@dataclass(frozen=True)
class Ban(MaskControl):
    """The phrases never appear in the output as whole words, however they would be tokenised. `*` ends a stem."""

    phrases: Annotated[
        OneOrMore[Annotated[Phrase, Field(max_length=MAX_LENGTH), AfterValidator(_check_phrase)]],
        param("A word or phrase, or a list of them", max_length=MAX_PHRASES),
    ]
    _: KW_ONLY
    ignore_case: Annotated[Flag, param("Whether other letter cases are banned too")] = True

    def matcher(self, scope: Scope, output: OutputContext) -> "BanMatcher":
        # A stop string may cut the output off in mid-word, so its first letter also counts as the end of a word.
        letters = frozenset(filter(_is_letter, (_normalise(stop, self.ignore_case)[0] for stop in output.stop)))
        automaton = _compile(scope.vocabulary, tuple(self.phrases), self.ignore_case, letters, output.stop_token_ids)
        return BanMatcher(automaton, automaton.start(output.before))


def _normalise(text: str, ignore_case: bool) -> str:
    """Folds white space, apostrophes and optionally letter case. Applied to both the phrases and the output."""
    return re.sub(r"\s+", " ", text.casefold() if ignore_case else text).replace("’", "'")


@functools.lru_cache(1 << 14)
def _is_letter(character: str) -> bool:
    return bool(LETTER.match(character))


def _decode_partial(data: bytes) -> tuple[str, bytes]:
    """Decodes UTF-8. Returns the text, and the trailing bytes of an incomplete character."""
    text, num_decoded = codecs.utf_8_decode(data, "replace", False)
    return text, data[num_decoded:]


@functools.lru_cache(1 << 12)
def _may_become_letter(partial: bytes) -> bool:
    """Returns whether one more byte can make this incomplete UTF-8 character a letter."""
    return any(_is_letter((partial + bytes([last])).decode(errors="replace")[:1]) for last in range(0x80, 0xC0))


def _with_prefix(ordered: list[str], prefix: str) -> list[str]:
    return ordered[bisect.bisect_left(ordered, prefix) : bisect.bisect(ordered, prefix + chr(sys.maxunicode))]


class TokenSpans:
    def __init__(self) -> None:
        """An index from a substring to the tokens that contain it, to find those that would complete a phrase."""
        self.before_boundary: dict[str, list[int]] = defaultdict(list)  # the word ends after it: "cat" in "cat,"
        self.at_token_end: dict[str, list[int]] = defaultdict(list)  # the token ends after it: "cat" in "-cat"

    def add(self, token: int, text: str, start: int, ends: list[int]) -> None:
        """Indexes the token by its text from offset `start`: up to its end, and up to each word boundary in `ends`."""
        self.at_token_end[text[start:]].append(token)
        for end in ends:
            if end > start:
                self.before_boundary[text[start:end]].append(token)

    @functools.cached_property
    def sorted_endings(self) -> list[str]:
        """The indexed suffixes of tokens' texts. Bisecting them finds those that match a wildcard such as "run*"."""
        return sorted(self.at_token_end)


class TokenIndex:
    def __init__(self, vocabulary: Vocabulary, ignore_case: bool, stop_initials: frozenset[str]) -> None:
        """Indexes all tokens by their substrings between word boundaries, to look up those that complete a phrase."""
        self.ignore_case = ignore_case
        self.stop_initials = stop_initials  # the first letters of stop strings, which may cut a word short
        self.token_bytes = [vocabulary.token_bytes(x) if text else b"" for x, text in enumerate(vocabulary.texts)]
        self.from_start, self.from_middle = TokenSpans(), TokenSpans()  # substrings from offset 0, and from later words
        self.word_breaks: list[int] = []  # tokens that do not continue the previous word
        self.utf8_continuations = [x for x, data in enumerate(self.token_bytes) if data and data[0] & 0xC0 == 0x80]
        for token, data in enumerate(self.token_bytes):
            text, partial = _decode_partial(data)
            text = _normalise(text + REPLACEMENT_CHAR * bool(partial and not _may_become_letter(partial)), ignore_case)
            if not data or (text and (not _is_letter(text[0]) or text[0] in stop_initials)):
                self.word_breaks.append(token)
            # The offsets inside the text where a phrase may begin, and those where one may end.
            letters, inside = list(map(_is_letter, text)), range(1, len(text))
            starts = [i for i in inside if not (letters[i - 1] and letters[i])]
            ends = [i for i in inside if i in starts or text[i] in stop_initials]
            self.from_start.add(token, text, 0, ends)
            for start in starts:
                self.from_middle.add(token, text, start, ends)


class State(NamedTuple):
    prefixes: frozenset[str] = frozenset()  # the phrase prefixes that the text ends in
    in_word: bool = False
    partial: bytes = b""  # the first bytes of an incomplete character


class Automaton:
    def __init__(self, index: TokenIndex, phrases: Collection[str], stems: set[str], stop_ids: frozenset[int]) -> None:
        """Finds the tokens that hold a whole phrase. `stems` match in longer words too. `stop_ids` end the output."""
        self.index, self._stems = index, stems
        self._phrases, self._sorted = frozenset(phrases), sorted(phrases)
        self._width, self._max_len = logit_width(len(index.token_bytes)), max(map(len, phrases), default=0)
        self._word_breaks = np.array([*index.word_breaks, *stop_ids], np.int64)
        whole = [(phrase, phrase) for phrase in phrases]
        symbols = [(phrase, phrase) for phrase in phrases if not _is_letter(phrase[0])]
        self._matches_in_middle = self._matches(index.from_middle, whole)  # the phrase begins inside the token
        at_start = functools.partial(self._matches, index.from_start)  # matches from a token's first character
        # Keyed by whether the output is in mid-word, where only a phrase that starts with a non-letter can begin.
        self._matches_at_start = {False: at_start(whole), True: at_start(symbols)}
        # The tokens that complete a begun phrase. Cached, since thousands of phrases may begin with, say, "the ".
        self._by_prefix = functools.lru_cache(MAX_PREFIXES)(lambda prefix: at_start(self._suffixes(prefix)))
        self.mask = functools.lru_cache(MAX_STATES)(self._compute_mask)

    def start(self, before: str) -> State:
        """Returns the state after the prompt. Phrases that it began stay banned, but not one that it holds whole."""
        state, _ = self.consume(State(), before[-4 * self._max_len :].encode())
        return State(state.prefixes - self._phrases)

    def _compute_mask(self, state: State, is_last: bool) -> TokenMask:
        """Bans tokens that complete a phrase. One that does so only if its word then ends is penalised, unless last."""
        banned, penalised = np.zeros((2, self._width), bool)
        is_complete = not self._phrases.isdisjoint(state.prefixes)  # a whole phrase, if the word ends here
        # An incomplete UTF-8 character becomes U+FFFD and resets the match, except under the tokens handled below.
        before = State() if state.partial else state
        whole_phrases = self._matches_in_middle, self._matches_at_start[before.in_word]  # within a single token
        for ban_ids, penalty_ids in (*whole_phrases, *map(self._by_prefix, before.prefixes)):
            banned[ban_ids] = penalised[penalty_ids] = True
        if is_complete:
            banned[slice(None) if state.partial else self._word_breaks] = True
        if is_complete and is_last:  # half a character would be shown as U+FFFD, which ends the word
            banned[self.index.from_start.at_token_end.get("", [])] = True  # the tokens that hold no whole character
        for token in self.index.utf8_continuations if state.partial else ():
            next_state, banned[token] = self.consume(state, self.index.token_bytes[token])
            penalised[token] = not self._phrases.isdisjoint(next_state.prefixes)
        if is_last:
            banned |= penalised
        mask = np.packbits(~banned, bitorder="little").view(np.int32)
        return TokenMask(mask, penalised_ids=np.flatnonzero(penalised & ~banned), penalty=COMPLETION_PENALTY)

    def _suffixes(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Yields (remaining text, phrase) for each phrase that is longer than `prefix` and starts with it."""
        for phrase in _with_prefix(self._sorted, prefix):
            if phrase != prefix:
                yield phrase[len(prefix) :], phrase
                if prefix.endswith(" "):  # a run of spaces counts as one
                    yield phrase[len(prefix) - 1 :], phrase

    def consume(self, state: State, data: bytes) -> tuple[State, bool]:
        """Feeds bytes to the automaton. Returns the next state, and whether a banned phrase has matched."""
        text, partial = _decode_partial(state.partial + data)
        prefixes, in_word, matched = state.prefixes, state.in_word, False
        for character in _normalise(text, self.index.ignore_case):
            continues = in_word and _is_letter(character)
            ends_word = not continues or character in self.index.stop_initials  # a stop string may cut the word here
            matched |= ends_word and not self._phrases.isdisjoint(prefixes)
            longer = {prefix if prefix[-1] == character == " " else prefix + character for prefix in prefixes}
            prefixes = frozenset(filter(self._is_prefix, longer if continues else {*longer, character}))
            in_word = _is_letter(character)
            matched |= not self._stems.isdisjoint(prefixes)  # a stem, from a phrase like "run*", needs no word end
        if not self._phrases.isdisjoint(prefixes):
            matched |= not in_word or bool(partial and not _may_become_letter(partial))
        return State(prefixes, in_word, partial), matched

    def _is_prefix(self, text: str) -> bool:
        i = bisect.bisect_left(self._sorted, text)
        return i < len(self._sorted) and self._sorted[i].startswith(text)

    def _matches(self, spans: TokenSpans, suffixes: Iterable[tuple[str, str]]) -> tuple[np.ndarray, np.ndarray]:
        """For (remaining text, phrase) pairs: the tokens that complete one, and those that do if their word ends."""
        banned_ids, penalised_ids = set[int](), set[int]()
        for suffix, phrase in suffixes:
            if phrase in self._stems:
                banned_ids.update(*map(spans.at_token_end.__getitem__, _with_prefix(spans.sorted_endings, suffix)))
            else:
                banned_ids.update(spans.before_boundary.get(suffix, ()))
                (penalised_ids if _is_letter(phrase[-1]) else banned_ids).update(spans.at_token_end.get(suffix, ()))
        return np.fromiter(banned_ids, np.int64), np.fromiter(penalised_ids, np.int64)


_token_index = functools.lru_cache(4)(TokenIndex)


@functools.lru_cache(16)
def _compile(
    vocabulary: Vocabulary, phrases: tuple, ignore_case: bool, stop_initials: frozenset[str], stop_ids: frozenset[int]
) -> Automaton:
    """Builds the automaton for the phrases, each also in NFC and NFD. A stem, "run*", bans all words that begin so."""
    forms = {*phrases, *(unicodedata.normalize(form, phrase) for phrase in phrases for form in ("NFC", "NFD"))}
    whole, stems = set[str](), set[str]()
    for form in forms:
        text, is_stem = WILDCARD.subn("", _normalise(form.strip(), ignore_case))
        (stems if is_stem else whole).add(text.replace("\\*", "*"))
    index = _token_index(vocabulary, ignore_case, stop_initials)  # a stop string's first letter may end a word too
    return Automaton(index, whole | stems, stems, stop_ids)


@dataclass
class BanMatcher:
    automaton: Automaton
    state: State

    def next_mask(self, is_last: bool) -> TokenMask:  # `is_last`: the output ends after this token
        return self.automaton.mask(self.state, is_last)

    def advance(self, token: int) -> None:
        self.state, _ = self.automaton.consume(self.state, self.automaton.index.token_bytes[token])

    def copy(self) -> "BanMatcher":
        return replace(self)
