"""Tokens in, text out: whole characters only, and nothing that may turn out to be a stop string."""

import copy
from collections.abc import Sequence

from tiltlm_engine.text.vocabulary import Vocabulary

HALF_CHARACTER = "\ufffd"
CONTEXT_TOKENS = 8


class TextStream:
    def __init__(self, vocabulary: Vocabulary, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` is what the text continues: a token's leading space, or its first bytes, may depend on it."""
        self._decode, self._stops = vocabulary.decode, stops
        self._window = list(before[-CONTEXT_TOKENS:])
        while len(self._window) > 1 and self._decode(self._window).startswith(HALF_CHARACTER):
            del self._window[0]
        self._settled = len(self._window)  # tokens of the window up to its last whole character
        self._read = len(self._decode(self._window).rstrip(HALF_CHARACTER))  # characters of the window taken so far
        self._held = ""
        self.text = ""
        self.stopped = False

    def copy(self) -> "TextStream":
        other = copy.copy(self)
        other._window = self._window.copy()
        return other

    def push(self, token: int) -> str:
        """The text that this token releases."""
        self._window.append(token)
        decoded = self._decode(self._window)
        fresh = decoded.rstrip(HALF_CHARACTER)[self._read :]
        self._read += len(fresh)
        if not decoded.endswith(HALF_CHARACTER):
            recent = self._window[self._settled :]
            anchor = self._decode(recent)
            if anchor and HALF_CHARACTER not in anchor:
                self._window, self._read = recent, len(anchor)
            self._settled = len(self._window)
        return self._release(fresh, final=False)

    def flush(self) -> str:
        """Whatever is still held back, once the sample has ended."""
        return "" if self.stopped else self._release(self._decode(self._window)[self._read :], final=True)

    def _release(self, fresh: str, final: bool) -> str:
        pending = self._held + fresh
        found = [place for stop in self._stops if (place := pending.find(stop)) >= 0]
        self.stopped = bool(found)
        if found:
            end = min(found)
        elif final or not self._stops:
            end = len(pending)
        else:
            end = next(i for i in range(len(pending) + 1) if any(stop.startswith(pending[i:]) for stop in self._stops))
        self._held = pending[end:]
        self.text += pending[:end]
        return pending[:end]
