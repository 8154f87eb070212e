"""How a ban reads text, and the vocabulary's tokens indexed by the stretches of words that they hold."""

import bisect
import codecs
import functools
import re
import sys
from collections import defaultdict
from dataclasses import dataclass

from tiltlm_engine.text.stream import HALF_CHARACTER
from tiltlm_engine.text.vocabulary import Vocabulary

# Thai to Myanmar, Khmer, and the scripts of China and Japan put no spaces between words, so each character is one.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
INDIC = "\u0900-\u0963\u0966-\u0dff"  # whose vowel signs Python does not count as letters
LETTER = re.compile(f"[^\\W_{UNSPACED}]|[{INDIC}]")


@dataclass(frozen=True)
class Spelling:
    ignore_case: bool
    breaks: frozenset[str] = frozenset()  # letters before which a stop string may cut the text off

    def plain(self, text: str) -> str:
        return re.sub(r"\s+", " ", text.casefold() if self.ignore_case else text).replace("’", "'")

    def starts(self, text: str) -> list[int]:
        """The places inside the text where a phrase may begin."""
        letters = list(map(is_letter, text))
        return [place for place in range(1, len(text)) if not (letters[place - 1] and letters[place])]

    def ends(self, text: str) -> list[int]:
        """Those where one may end."""
        return sorted({*self.starts(text), *(place for place in range(1, len(text)) if text[place] in self.breaks)})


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
            ends = spelling.ends(text)
            self.leading.add(token, text, 0, ends)
            for start in spelling.starts(text):
                self.inner.add(token, text, start, ends)
