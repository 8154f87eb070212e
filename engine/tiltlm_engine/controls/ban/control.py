"""A ban's settings."""

import functools
import re
import unicodedata
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from pydantic import AfterValidator, Field

from tiltlm_engine.base.fields import Flag, OneOrMore, Phrase, param
from tiltlm_engine.controls.ban.phrases import Phrases, Spelling, State, TokenIndex, is_letter
from tiltlm_engine.controls.base import MaskControl, OutputContext, Scope, TokenMask, register_control
from tiltlm_engine.text.vocabulary import Vocabulary

MAX_PHRASES, MAX_LENGTH = 10_000, 256
STEM = re.compile(r"(?<=[^\s*\\])\*(?!\S)")  # an asterisk at the end of a word


def _checked(phrase: str) -> str:
    if phrase.isspace():
        raise ValueError("more than white space")
    if (stem := STEM.search(phrase)) and phrase[stem.end() :].strip():
        raise ValueError(r"a stem only in its last word (write \* for an asterisk)")
    return phrase


@register_control("ban")
@dataclass(frozen=True)
class Ban(MaskControl):
    """The phrases never appear in the output as whole words, however they would be tokenised. `*` ends a stem."""

    phrases: Annotated[
        OneOrMore[Annotated[Phrase, Field(max_length=MAX_LENGTH), AfterValidator(_checked)]],
        param("A word or phrase, or a list of them", max_length=MAX_PHRASES),
    ]
    _: KW_ONLY
    ignore_case: Annotated[Flag, param("Whether other letter cases are banned too")] = True

    def matcher(self, scope: Scope, output: OutputContext) -> "BanMatcher":
        firsts = (Spelling(self.ignore_case).plain(stop)[0] for stop in output.stop)
        spelling = Spelling(self.ignore_case, frozenset(filter(is_letter, firsts)))
        phrases = _phrases(scope.vocabulary, spelling, tuple(self.phrases), output.stop_token_ids)
        return BanMatcher(phrases, phrases.start(output.before))


@dataclass
class BanMatcher:
    phrases: Phrases
    state: State

    def next_mask(self, is_last: bool) -> TokenMask:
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
