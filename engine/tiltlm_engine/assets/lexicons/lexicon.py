"""A lexicon, from a user's table or from VADER."""

import functools
import importlib.resources
import os
import unicodedata
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from tiltlm_engine.assets.lexicons.reading import read_valences
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Flag, Number, Text, check, refuse
from tiltlm_engine.base.files import split_column

VADER_SLOPE = 0.168  # brings its scores to the scale of NRC VAD's valence
Valences = dict[Text, Annotated[Number, Field(ge=0, le=1)]]


@dataclass(frozen=True, eq=False, repr=False)
class Lexicon:
    """Words and their valences, from 0 to 1. Any other word has 0.5."""

    valences: Mapping[str, float]
    _: KW_ONLY
    ignore_case: bool = True
    pieces: bool = False  # whether a token that follows no space is looked up too

    def __post_init__(self) -> None:
        if not isinstance(self.valences, Mapping) or not self.valences:
            refuse("lexicon", "a mapping from words to numbers", self.valences)
        given = check("lexicon", self.valences, Valences)
        given = {unicodedata.normalize("NFC", word): valence for word, valence in given.items()}
        check("pieces", self.pieces, Flag)
        if check("ignore_case", self.ignore_case, Flag):  # of "US" and "us", the lower-case entry counts
            given = {word.casefold(): given[word] for word in sorted(given, key=lambda word: word == word.casefold())}
        object.__setattr__(self, "valences", given)

    def __repr__(self) -> str:
        return f"Lexicon({len(self.valences):,} words)"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        scale: tuple[float, float] | None = None,
        column: str | None = None,
        ignore_case: bool = True,
        pieces: bool = False,
    ) -> "Lexicon":
        """Read a table of words and numbers. `scale` is the numbers that mean 0 and 1; by default they tell it.

        `column` is the name or the number, from 1, of the one with the valences. The path may end in it, after a "#".
        """
        if scale is not None and (len(scale) != 2 or len({check("scale", end, Number) for end in scale}) != 2):
            raise TiltError(f"scale must be two different numbers, not {scale!r}")
        file, named = split_column(Path(path))
        return cls(
            read_valences(file, scale, named if column is None else str(column)), ignore_case=ignore_case, pieces=pieces
        )


@functools.cache
def embedded_lexicon() -> Lexicon:
    table = importlib.resources.files("vaderSentiment").joinpath("vader_lexicon.txt").read_text(encoding="utf-8")
    scores = (line.split("\t")[:2] for line in table.splitlines() if line)
    return Lexicon({word: min(max(0.5 + VADER_SLOPE * float(score), 0), 1) for word, score in scores})
