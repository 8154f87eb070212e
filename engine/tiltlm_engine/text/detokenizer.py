"""Tokens in, text out: whole characters only, and nothing that may turn out to be a stop string."""

import codecs
import copy
import functools
import re
from collections.abc import Sequence

from tiltlm_engine.text.vocabulary import Vocabulary

HALF_CHARACTER = "\ufffd"
CONTEXT_TOKENS, MARKS = 8, 1024


def detokenize(vocabulary: Vocabulary, before: Sequence[int], tokens: list[int]) -> str:
    """What a stream with no stop strings would give, in one call."""
    window, read = _context(vocabulary, before)
    text = vocabulary.decode(window + tokens)[read:]
    if vocabulary.has_byte_fallback and HALF_CHARACTER in text:  # one bad byte would spoil the good ones beside it
        stream = Detokenizer(vocabulary, before, ())
        return "".join(map(stream.push, tokens)) + stream.flush()
    return text


def _context(vocabulary: Vocabulary, before: Sequence[int]) -> tuple[list[int], int]:
    """The last few tokens, from a character's start, and how many whole characters they hold."""
    window, unfinished = list(before[-CONTEXT_TOKENS:]), list[int]()
    if vocabulary.has_byte_fallback and vocabulary.decode(window).endswith(HALF_CHARACTER):
        # There, half a character spoils the whole ones before it, so those are counted without it.
        spelled = b"".join(vocabulary.token_bytes(token) for token in window if token < vocabulary.size)
        whole = len(window) - len(spelled) + codecs.utf_8_decode(spelled, "replace", False)[1]
        window, unfinished = window[:whole], window[whole:]
    while (text := vocabulary.decode(window))[:1] == HALF_CHARACTER and len(window) > 1:
        del window[0]
    return window + unfinished, len(text.rstrip(HALF_CHARACTER))


@functools.lru_cache(16)
def _marked(vocabulary: Vocabulary, stops: tuple[str, ...]) -> tuple[tuple[str, ...], dict[int, str]]:
    """A special token leaves no text. So one that a stop string names gets a mark, which no text has, in both."""
    named = [(token, name) for token, name in vocabulary.special_names.items() if any(name in stop for stop in stops)]
    marks, forms = {}, list(stops)
    for number, (token, name) in enumerate(sorted(named, key=lambda pair: -len(pair[1]))[:MARKS]):
        marks[token] = chr(0xD800 + number)
        forms = [form.replace(name, marks[token]) for form in forms]
    return tuple(dict.fromkeys([*stops, *forms])), marks


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` is what the text continues: a token's leading space, or its first bytes, may depend on it."""
        self._decode = vocabulary.decode
        self._stops, self._marks = _marked(vocabulary, tuple(stops)) if stops else ((), {})
        self._window, self._read = _context(vocabulary, before)  # and the characters of it that are taken so far
        self._settled = len(self._window)  # tokens of the window up to its last whole character
        # Shortening the window costs a decode. With byte fallback, a bad byte would spoil the good ones before it.
        self._longest = 0 if vocabulary.has_byte_fallback else CONTEXT_TOKENS
        self._held = ""
        self.stopped = False

    def copy(self) -> "Detokenizer":
        other = copy.copy(self)
        other._window = self._window.copy()
        return other

    def push(self, token: int) -> str:
        """The text that this token releases."""
        self._window.append(token)
        decoded = self._decode(self._window)
        fresh = decoded.rstrip(HALF_CHARACTER)[self._read :]
        self._read += len(fresh)
        if decoded[-1:] != HALF_CHARACTER:
            if self._settled >= self._longest:
                anchor = self._decode(recent := self._window[self._settled :])
                if anchor and HALF_CHARACTER not in anchor:
                    self._window, self._read = recent, len(anchor)
            self._settled = len(self._window)
        return self._release(fresh + self._marks.get(token, ""), final=False) if self._stops else fresh

    def flush(self) -> str:
        """Whatever is still held back, once the sample has ended."""
        return "" if self.stopped else self._release(self._decode(self._window)[self._read :], final=True)

    def _release(self, fresh: str, final: bool) -> str:
        pending = self._held + fresh
        found = [place for stop in self._stops if (place := pending.find(stop)) >= 0]
        self.stopped = bool(found)
        if found:
            end = min(found)
        elif final:
            end = len(pending)
        else:
            end = next(i for i in range(len(pending) + 1) if any(stop.startswith(pending[i:]) for stop in self._stops))
        self._held = pending[end:]
        return re.sub("[\ud800-\udfff]", "", pending[:end]) if self._marks else pending[:end]
