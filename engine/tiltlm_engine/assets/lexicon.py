"""Valence lexicons, which rate how pleasant each word is from 0 to 1, and the valence that they give each token."""

import functools
import importlib.resources
import logging
import os
import unicodedata
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from tiltlm_engine.assets.lexicon_reader import read_valences
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.fields import Flag, Number, Text, check, refuse
from tiltlm_engine.base.files import split_column
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width

VADER_SLOPE = 0.168  # brings its scores to the scale of NRC VAD's valence
Valences = dict[Text, Annotated[Number, Field(ge=0, le=1)]]
NEUTRAL = 0.5
DIRECTIONS = {"positive": 1.0, "negative": -1.0}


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
        checked = check("lexicon", self.valences, Valences)
        valences = {unicodedata.normalize("NFC", word): valence for word, valence in checked.items()}
        check("pieces", self.pieces, Flag)
        if check("ignore_case", self.ignore_case, Flag):  # of "US" and "us", the lower-case entry counts
            valences = {word.casefold(): valences[word] for word in sorted(valences, key=lambda x: x == x.casefold())}
        object.__setattr__(self, "valences", valences)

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
        """Read a table of words and numbers. `scale` is the numbers that mean 0 and 1; by default it is inferred.

        `column` is the name or the number, from 1, of the one with the valences. The path may end in it, after a "#".
        With `pieces`, tokens that continue a word are looked up too, and not only those that begin one.
        """
        if scale is not None and (len(scale) != 2 or len({check("scale", end, Number) for end in scale}) != 2):
            raise TiltError(f"scale must be two different numbers, not {scale!r}")
        file, path_column = split_column(Path(path))
        valences = read_valences(file, scale, path_column if column is None else str(column))
        return cls(valences, ignore_case=ignore_case, pieces=pieces)


@functools.cache
def embedded_lexicon() -> Lexicon:
    """Returns the default lexicon: VADER's, rescaled to run from 0 to 1."""
    table = importlib.resources.files("vaderSentiment").joinpath("vader_lexicon.txt").read_text(encoding="utf-8")
    scores = (line.split("\t")[:2] for line in table.splitlines() if line)
    return Lexicon({word: min(max(0.5 + VADER_SLOPE * float(score), 0), 1) for word, score in scores})


def token_valences(vocabulary: Vocabulary, lexicon: Lexicon) -> Tensor:
    """Returns each token's valence, padded to the logits' width. A token that is not in the lexicon is neutral."""
    texts = vocabulary.texts
    words = (text.strip().casefold() if lexicon.ignore_case else text.strip() for text in texts)
    by_token = {
        token: lexicon.valences[word]
        for token, word in enumerate(words)
        if word in lexicon.valences and (lexicon.pieces or texts[token][:1].isspace())
    }
    if not by_token and lexicon is embedded_lexicon():  # the user did not choose it, and a trace works without valences
        logging.getLogger("tiltlm").warning("no word of the embedded English lexicon is a token of this model")
    elif not by_token:
        raise RequestError("lexicon", "no word of the lexicon is a token of this model, so it would steer nothing")
    valences = torch.full((logit_width(vocabulary.size),), NEUTRAL, dtype=torch.float32)
    valences[list(by_token)] = valences.new_tensor(list(by_token.values()))
    return valences
