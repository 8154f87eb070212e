"""The items of a file that is one JSON array, read one at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import MAX_LINE

BLOCK = 1 << 16  # characters
_decoder, _space = json.JSONDecoder(), re.compile(r"\s*")


def opens_one(start: bytes, is_json: bool) -> bool:
    """Where nothing says that the file is JSON, a bracket may also begin a prompt."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*\[\s*" + (rb"([{\]]|$)" if is_json else rb"({|$)"), start))


def items(text: IO[str]) -> Iterator[Any]:
    reader, count = _Reader(text), 0
    mark = reader.mark()
    while mark in ("[", ",") and reader.ahead() != "]":
        count += 1
        yield reader.value(count)
        mark = reader.mark()
    if (reader.mark() if mark in ("[", ",") else mark) != "]" or reader.ahead():
        raise TiltError(
            f"its JSON array is broken after row {count}; JSON Lines has one object a line, and no brackets"
        )


class _Reader:
    def __init__(self, text: IO[str]) -> None:
        self._text, self._held, self._at = text, "", 0

    def ahead(self) -> str:
        """The next character that is no white space."""
        while True:
            self._at = _space.match(self._held, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._more():
                return self._held[self._at : self._at + 1]

    def mark(self) -> str:
        found = self.ahead()
        self._at += len(found)
        return found

    def value(self, row: int) -> Any:
        while True:
            try:
                value, self._at = _decoder.raw_decode(self._held, self._at)
                return value
            except (ValueError, RecursionError) as error:
                if len(self._held) - self._at > MAX_LINE or not self._more():
                    reason = getattr(error, "msg", error)
                    raise TiltError(f"row {row} is not JSON ({reason}), or is past {MAX_LINE >> 20} MiB") from None

    def _more(self) -> bool:
        rest = self._held[self._at :]
        self._held, self._at = rest + self._text.read(max(BLOCK, len(rest))), 0
        return len(self._held) > len(rest)
