"""Incremental detokenising: emits only whole characters, and holds back text that may become a stop string."""

import codecs
import copy
import functools
import re
from collections.abc import Sequence

from tiltlm_engine.text.vocabulary import Vocabulary

REPLACEMENT_CHAR = "\ufffd"
CONTEXT_TOKENS, MAX_PLACEHOLDERS = 8, 1024


def detokenize(vocabulary: Vocabulary, prefix_ids: Sequence[int], tokens: list[int]) -> str:
    """Decodes `tokens` in one call, to the same text as a `Detokenizer` with no stop strings."""
    window, read_offset = _prefix_window(vocabulary, prefix_ids)
    text = vocabulary.decode(window + tokens)[read_offset:]
    if vocabulary.has_byte_fallback and REPLACEMENT_CHAR in text:  # one bad byte would spoil the good ones beside it
        stream = Detokenizer(vocabulary, prefix_ids, ())
        return "".join(map(stream.push, tokens)) + stream.flush()
    return text


def _prefix_window(vocabulary: Vocabulary, prefix_ids: Sequence[int]) -> tuple[list[int], int]:
    """Returns the last few tokens, from a character boundary, and the number of whole characters in their text."""
    window, partial = list(prefix_ids[-CONTEXT_TOKENS:]), list[int]()
    if vocabulary.has_byte_fallback and vocabulary.decode(window).endswith(REPLACEMENT_CHAR):
        # Byte fallback decodes a whole run of byte tokens as U+FFFD if it ends mid-character, so set that end aside.
        data = b"".join(vocabulary.token_bytes(token) for token in window if token < vocabulary.size)
        num_complete = len(window) - len(data) + codecs.utf_8_decode(data, "replace", False)[1]
        window, partial = window[:num_complete], window[num_complete:]
    while (text := vocabulary.decode(window))[:1] == REPLACEMENT_CHAR and len(window) > 1:
        del window[0]
    return window + partial, len(text.rstrip(REPLACEMENT_CHAR))


@functools.lru_cache(16)
def _stops_with_placeholders(vocabulary: Vocabulary, stops: tuple[str, ...]) -> tuple[tuple[str, ...], dict[int, str]]:
    """Returns the stops, also with each special token (which has no text) as a surrogate, and those by token id."""
    named = [(token, name) for token, name in vocabulary.special_names.items() if any(name in stop for stop in stops)]
    placeholders, rewritten = {}, list(stops)
    for number, (token, name) in enumerate(sorted(named, key=lambda pair: -len(pair[1]))[:MAX_PLACEHOLDERS]):
        placeholders[token] = chr(0xD800 + number)
        rewritten = [stop.replace(name, placeholders[token]) for stop in rewritten]
    return tuple(dict.fromkeys([*stops, *rewritten])), placeholders


class StopStrings:
    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str]) -> None:
        # A special token decodes to no text, so one that a stop string names is matched by a placeholder character.
        self._stops, self.placeholders = _stops_with_placeholders(vocabulary, tuple(stops)) if stops else ((), {})
        self._held = ""  # text that may be the start of a stop string
        self.stopped = False

    def filter(self, new_text: str, final: bool) -> str:
        """Returns the text before any stop string. Unless `final`, holds back an ending that may begin one."""
        if not self._stops:
            return new_text
        pending = self._held + new_text
        indices = [index for stop in self._stops if (index := pending.find(stop)) >= 0]
        self.stopped = bool(indices)
        if indices:
            end = min(indices)
        elif final:
            end = len(pending)
        else:
            end = next(i for i in range(len(pending) + 1) if any(stop.startswith(pending[i:]) for stop in self._stops))
        self._held = pending[end:]
        # Surrogates are placeholders that let a stop string match a special token. They are never output.
        return re.sub("[\ud800-\udfff]", "", pending[:end]) if self.placeholders else pending[:end]


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, prefix_ids: Sequence[int], stops: Sequence[str]) -> None:
        """Starts an output after `prefix_ids`, on which its first token's leading space or first bytes may depend."""
        self._decode = vocabulary.decode
        self._stops = StopStrings(vocabulary, stops) if stops else None
        self._window, self._read_offset = _prefix_window(vocabulary, prefix_ids)  # the offset is in characters
        self._num_complete = len(self._window)  # tokens of the window up to its last whole character
        # Old tokens are dropped from the window only past this length, since that costs a decode. With byte fallback
        # they are dropped at once, or one invalid byte would turn the byte tokens before it into U+FFFD too.
        self._max_window = 0 if vocabulary.has_byte_fallback else CONTEXT_TOKENS
        self.stopped = False

    @property
    def is_mid_character(self) -> bool:
        return self._num_complete < len(self._window)

    def copy(self) -> "Detokenizer":
        other = copy.copy(self)
        other._window, other._stops = self._window.copy(), copy.copy(self._stops)
        return other

    def push(self, *tokens: int) -> str:
        """Appends a token, or with no stop strings several, and returns the text that can now be emitted."""
        self._window += tokens
        decoded = self._decode(self._window)
        new_text = decoded.rstrip(REPLACEMENT_CHAR)[self._read_offset :]
        self._read_offset += len(new_text)
        if decoded[-1:] != REPLACEMENT_CHAR:  # no partial character. `_num_complete` is the last such window length
            if self._num_complete >= self._max_window:  # drop old tokens, to keep each decode short
                recent_text = self._decode(recent := self._window[self._num_complete :])
                if recent_text and REPLACEMENT_CHAR not in recent_text:
                    self._window, self._read_offset = recent, len(recent_text)
            self._num_complete = len(self._window)
        # A special token has no text, so a stop string that names it matches its placeholder character instead.
        return self._filter(new_text + self._stops.placeholders.get(tokens[-1], ""), False) if self._stops else new_text

    def flush(self) -> str:
        """Returns the text that is still held back, once the sequence has finished."""
        return "" if self.stopped else self._filter(self._decode(self._window)[self._read_offset :], True)

    def _filter(self, text: str, final: bool) -> str:
        if self._stops:
            text, self.stopped = self._stops.filter(text, final), self._stops.stopped
        return text
