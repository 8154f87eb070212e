"""A ban's settings."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.ban.phrases import Phrases, State
from tiltlm_engine.controls.ban.spelling import Spelling, TokenIndex, is_letter
from tiltlm_engine.controls.base import Allowed, MaskControl, Output, Scope, register_control
from tiltlm_engine.text.vocabulary import Vocabulary

MAX_PHRASES, MAX_LENGTH = 10_000, 256
STEM = re.compile(r"(?<=[^\s*\\])\*(?!\S)")  # an asterisk at the end of a word
EARLY_STEM = re.compile(STEM.pattern + r"\s+\S")


@register_control("ban")
@dataclass(frozen=True)
class Ban(MaskControl):
    """The phrases never appear in the output as whole words, however they would be tokenised. `*` ends a stem."""

    phrases: str | Sequence[str]
    _: KW_ONLY
    ignore_case: bool = True

    def __post_init__(self) -> None:
        phrases = checks.texts("phrases", self.phrases, MAX_PHRASES, MAX_LENGTH)
        if any(map(str.isspace, phrases)):
            raise RequestError("phrases", "phrases has one that is only white space")
        if early := next(filter(EARLY_STEM.search, phrases), None):
            raise RequestError(
                "phrases", f"phrases has {early!r}, but only a last word can be a stem; \\* is an asterisk"
            )
        checks.settle(self, phrases=phrases, ignore_case=checks.flag("ignore_case", self.ignore_case))

    def matcher(self, scope: Scope, output: Output) -> "BanMatcher":
        firsts = (Spelling(self.ignore_case).plain(stop)[0] for stop in output.stop)
        spelling = Spelling(self.ignore_case, frozenset(filter(is_letter, firsts)))
        phrases = _phrases(scope.vocabulary, spelling, tuple(self.phrases), output.ends)
        return BanMatcher(phrases, phrases.start(output.before))


@dataclass
class BanMatcher:
    phrases: Phrases
    state: State

    def allowed(self, is_last: bool) -> Allowed:
        return self.phrases.allowed(self.state, is_last)

    def advance(self, token: int) -> None:
        self.state = self.phrases.after(self.state, token)

    def copy(self) -> "BanMatcher":
        return replace(self)


_index = functools.lru_cache(4)(TokenIndex)


@functools.lru_cache(16)
def _phrases(vocabulary: Vocabulary, spelling: Spelling, phrases: tuple[str, ...], ends: frozenset[int]) -> Phrases:
    forms = {*phrases, *(unicodedata.normalize(form, phrase) for phrase in phrases for form in ("NFC", "NFD"))}
    whole, stems = set[str](), set[str]()
    for form in forms:
        text, is_stem = STEM.subn("", spelling.plain(form.strip()))
        (stems if is_stem else whole).add(text.replace("\\*", "*"))
    return Phrases(_index(vocabulary, spelling), whole | stems, stems, ends)
