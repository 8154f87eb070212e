"""Plug and Play Language Models, with the fixed and the dynamic valence threshold."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal

from torch import Tensor

from tiltlm_engine.assets.lexicons.valences import DIRECTIONS
from tiltlm_engine.assets.registry import LexiconSource
from tiltlm_engine.base.errors import RequestError, few
from tiltlm_engine.base.fields import Index, Items, OneOrMore, Phrase, param
from tiltlm_engine.controls.base import Asked, HeadControl, register_control, warned
from tiltlm_engine.controls.executor import Plan
from tiltlm_engine.controls.pplm.dense import COPY_BYTES, SPARE_COLUMNS, DenseExecutor
from tiltlm_engine.controls.pplm.paged import LENT_BYTES, PagedExecutor
from tiltlm_engine.controls.pplm.params import PPLMParams
from tiltlm_engine.text.vocabulary import LONGEST_TOKEN, Vocabulary

MAX_BAG = 16_384
USUAL_ITERATIONS = 10  # a row with more counts as several in PPLM's share of a batch


@register_control("pplm")
@dataclass(frozen=True, kw_only=True)
class PPLM(PPLMParams, HeadControl):
    """Before each token, moves the row's cache down the gradient of a head's loss, a bag of words', or both."""

    words: Annotated[OneOrMore[Phrase], param("A bag of words. A repeat counts once", max_length=MAX_BAG)] = ()
    token_ids: Annotated[Items[Index], param("More of the bag. A repeat counts again", max_length=MAX_BAG)] = ()
    threshold: Annotated[Literal["fixed", "dynamic"] | None, param("PPLM-FT or PPLM-DT")] = None
    target: Annotated[Literal["positive", "negative"] | None, param("A threshold's, if the label has none")] = None
    lexicon: Annotated[LexiconSource | None, param("A threshold's, in place of the embedded one")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.has_head or self.words or self.token_ids):
            raise RequestError("label", "PPLM needs something to steer toward: a label, words or token_ids")

    @property
    def top_k(self) -> int:
        return 10

    @property
    def has_head(self) -> bool:
        return self.head is not None or self.label is not None

    def plan(self, scope: Asked, traced: bool) -> "PplmPlan":
        aim = scope.assets.aim(self.head, self.label) if self.has_head else None
        target = self.target or (_sentiment_of(aim.label) if aim and self.threshold else None)
        if self.threshold and not target:
            said = f"the label {aim.label!r} does" if aim else "words do"
            raise RequestError("target", f"a threshold needs a target, positive or negative, which {said} not give")
        words, ids = tuple(self.words), tuple(self.token_ids)
        bag, left_out = _bag(scope.vocabulary, words, ids) if words or ids else (Counter[int](), ())
        paged = scope.backend == "triton"
        return PplmPlan(
            executor=PagedExecutor if paged else DenseExecutor,
            passes=2 + 2 * self.iterations * (1 + (self.horizon if aim else 0)),
            weight=max(1, self.iterations / USUAL_ITERATIONS),
            reserved_pages=0 if paged else COPY_BYTES // scope.number_bytes - 1,
            reserved_ahead=SPARE_COLUMNS,
            lent_pages=LENT_BYTES // scope.number_bytes if paged else 0,
            replays=True,
            uniforms=2 if self.threshold else 1,
            traces=traced,
            aim=aim,
            target=target,
            reach=self.horizon - 1 if aim else 0,
            warnings=left_out,
            control=self,
            bag=bag,
            valence=scope.assets.valences(self.lexicon) if self.threshold or traced else None,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PplmPlan(Plan):
    bag: Mapping[int, int]  # how often each token counts
    valence: Tensor | None  # of each token, if a threshold or a trace needs it


def _sentiment_of(label: str) -> str | None:
    said = {
        word[:3] for word in re.findall("[a-z]+", label.lower()) if word in ("pos", "neg", *DIRECTIONS, "not", "non")
    }
    return next((target for target in DIRECTIONS if said == {target[:3]}), None)


@lru_cache(4)
def _bag(vocabulary: Vocabulary, given: tuple[str, ...], ids: tuple[int, ...]) -> tuple[Counter[int], tuple[str, ...]]:
    """How often each token counts, and any warning."""
    if max(ids, default=0) >= (size := vocabulary.size):
        raise RequestError("token_ids", f"token_ids has {max(ids)}, but the ids end at {size - 1}")
    words = list(dict.fromkeys(unicodedata.normalize("NFC", word.strip()) for word in given))
    short = [word for word in words if 0 < len(word) <= LONGEST_TOKEN]
    # A few at a time, since a tokenizer takes hundreds of bytes for each character.
    encoded = (own for start in range(0, len(short), 256) for own in vocabulary.encode(short[start : start + 256]))
    single = {word: own[0] for word, own in zip(short, encoded, strict=True) if len(own) == 1 and own[0] < size}
    bag, left_out = Counter(ids) + Counter(set(single.values())), few([word for word in words if word not in single])
    if not bag:
        raise RequestError("words", f"a bag holds only words of one token, and none of these is: {left_out}")
    warning = f"these words are not one token each, and are left out of the bag: {left_out}"
    return bag, (warned(warning),) if left_out else ()
