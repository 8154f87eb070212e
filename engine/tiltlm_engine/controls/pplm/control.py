"""The `PPLM` control (Plug and Play Language Models), with the fixed and the dynamic valence threshold."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal

from tiltlm_engine.assets.lexicon import DIRECTIONS
from tiltlm_engine.assets.registry import LexiconSource
from tiltlm_engine.base.errors import RequestError, preview
from tiltlm_engine.base.fields import Index, Items, OneOrMore, Phrase, param
from tiltlm_engine.controls.base import HeadControl, PlanScope, register_control, warn_once
from tiltlm_engine.controls.pplm.executor import PPLMExecutor
from tiltlm_engine.controls.pplm.losses import PPLMPlan
from tiltlm_engine.controls.pplm.params import PPLMParams
from tiltlm_engine.text.vocabulary import LONGEST_TOKEN, Vocabulary

MAX_BAG = 16_384
DEFAULT_ITERATIONS = 10  # a row with more counts as several in the fair-share quota


@register_control("pplm")
@dataclass(frozen=True, kw_only=True)
class PPLM(PPLMParams, HeadControl):
    """Before each token, perturbs the KV cache by gradient descent on a head's loss, a bag of words', or both."""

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
        return 10  # the request's default top-k, as in the original PPLM program

    @property
    def has_head(self) -> bool:  # a label alone selects the packaged classifier head
        return self.head is not None or self.label is not None

    def plan(self, scope: PlanScope) -> PPLMPlan:
        """Resolves the head, the bag of words and the target sentiment, and tells the scheduler what a token costs."""
        if layer := scope.model.no_cache_gradient:
            message = (
                f"PPLM cannot run on this model, as it has no backward pass through {layer}; try Lookahead or Steer"
            )
            raise RequestError("controls", message)
        head = scope.assets.head_target(self.head, self.label) if self.has_head else None
        sentiment = self.target or (_sentiment_of(head.label) if head and self.threshold else None)
        if self.threshold and not sentiment:
            subject = f"the label {head.label!r} does" if head else "words do"
            raise RequestError("target", f"a threshold needs a target, positive or negative, which {subject} not give")
        words, token_ids = tuple(self.words), tuple(self.token_ids)
        bag, warnings = _bag(scope.vocabulary, words, token_ids) if words or token_ids else (Counter[int](), ())
        return PPLMPlan(
            executor=PPLMExecutor,
            control=self,
            passes=2 + 2 * self.iterations * (1 + (self.horizon if head else 0)),  # model passes for each token
            throttle_weight=max(1, self.iterations / DEFAULT_ITERATIONS),  # rows it counts as in a server's quota
            scratch_kv_multiplier=4 // scope.model.kv_cache_dtype.itemsize,  # the blocks of a block's float32 copy
            redoes_output=True,  # after a preemption, every step is repeated to rebuild the perturbed cache
            extra_positions=self.horizon - 1 if head else 0,
            num_uniforms=2 if self.threshold else 1,  # a threshold draws a steered and an unsteered token
            traces=scope.trace,
            head_target=head,  # the classifier, and the class to steer toward
            sentiment=sentiment,
            warnings=warnings,
            bag=bag,
            valences=scope.assets.valences(self.lexicon) if self.threshold or scope.trace else None,
        )


def _sentiment_of(label: str) -> str | None:
    """Returns "positive" or "negative" if the label names exactly one of them and has no negation."""
    words = re.findall("[a-z]+", label.lower())
    stems = {word[:3] for word in words if word in ("pos", "neg", *DIRECTIONS, "not", "non")}
    return next((target for target in DIRECTIONS if stems == {target[:3]}), None)


@lru_cache(4)
def _bag(vocabulary: Vocabulary, texts: tuple[str, ...], ids: tuple[int, ...]) -> tuple[Counter[int], tuple[str, ...]]:
    """Returns the bag's count of each token, and a warning for the words that are not single tokens."""
    if max(ids, default=0) >= (size := vocabulary.size):
        raise RequestError("token_ids", f"token_ids has {max(ids)}, but the ids end at {size - 1}")
    words = list(dict.fromkeys(unicodedata.normalize("NFC", word.strip()) for word in texts))
    short = [word for word in words if 0 < len(word) <= LONGEST_TOKEN]
    # A few at a time, since a tokenizer takes hundreds of bytes for each character.
    encoded = (tokens for i in range(0, len(short), 256) for tokens in vocabulary.encode(short[i : i + 256]))
    single = {word: x[0] for word, x in zip(short, encoded, strict=True) if len(x) == 1 and x[0] < size}
    bag = Counter(ids) + Counter(set(single.values()))
    left_out = preview([word for word in words if word not in single])
    if not bag:
        raise RequestError("words", f"a bag holds only words of one token, and none of these is: {left_out}")
    warning = f"these words are not one token each, and are left out of the bag: {left_out}"
    return bag, (warn_once(warning),) if left_out else ()
