"""Plug and Play Language Models, with the fixed and the dynamic valence threshold."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch import Tensor

from tiltlm_engine.assets.lexicons.valences import DIRECTIONS
from tiltlm_engine.assets.registry import HeadSource, LexiconSource, check_source
from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError, few
from tiltlm_engine.controls.base import ModelControl, Scope, register_control, warned
from tiltlm_engine.controls.executor import Plan
from tiltlm_engine.controls.pplm.caches import COPY_BYTES, SPARE_COLUMNS
from tiltlm_engine.controls.pplm.paged import LENT_BYTES, PagedExecutor
from tiltlm_engine.controls.pplm.side_by_side import SideBySideExecutor
from tiltlm_engine.text.vocabulary import LONGEST_TOKEN, Vocabulary

MAX_ITERATIONS, MAX_HORIZON, MAX_BAG = 100, 8, 16_384
WITH_HEAD = {"iterations": 10, "step_size": 0.04, "gamma": 1.0, "gm_scale": 0.95, "window": 0}
BAG_ALONE = {"iterations": 3, "step_size": 0.03, "gamma": 1.5, "gm_scale": 0.99, "window": 5}
BY_LOSS: Any = None  # a default that the two tables above give


@register_control("pplm")
@dataclass(frozen=True, kw_only=True)
class PPLM(ModelControl):
    """Before each token, moves the row's cache down the gradient of a head's loss, a bag of words', or both."""

    head: HeadSource | None = None
    label: str | int | None = None
    words: str | Sequence[str] = ()
    token_ids: Sequence[int] = ()
    threshold: str | None = None
    target: str | None = None
    lexicon: LexiconSource | None = None
    iterations: int = BY_LOSS
    step_size: float = BY_LOSS
    gamma: float = BY_LOSS
    gm_scale: float = BY_LOSS
    kl_scale: float = 0.01
    window: int = BY_LOSS
    window_side: str = "recent"
    decay: bool = False
    horizon: int = 1
    grad_length: int | None = None
    min_valence_change: float = 0.01
    valence_weight: float = 2.0

    def __post_init__(self) -> None:
        defaults = WITH_HEAD if self.has_head else BAG_ALONE
        checks.settle(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})
        ids = checks.sequence("token_ids", () if self.token_ids is None else self.token_ids, MAX_BAG)
        checks.settle(
            self,
            label=checks.label(self.label),
            words=checks.texts("words", () if self.words is None else self.words, MAX_BAG),
            token_ids=tuple(checks.integer("token_ids", token, 0) for token in ids),
            iterations=checks.integer("iterations", self.iterations, 0, MAX_ITERATIONS),
            step_size=checks.number("step_size", self.step_size, 0),
            gamma=checks.number("gamma", self.gamma, 0),
            gm_scale=checks.number("gm_scale", self.gm_scale, 0, 1),
            kl_scale=checks.number("kl_scale", self.kl_scale, 0),
            window=checks.integer("window", self.window, 0),
            window_side=checks.choice("window_side", self.window_side, ("recent", "oldest")),
            decay=checks.flag("decay", self.decay),
            horizon=checks.integer("horizon", self.horizon, 1, MAX_HORIZON),
            grad_length=None if self.grad_length is None else checks.integer("grad_length", self.grad_length, 0),
            min_valence_change=checks.number("min_valence_change", self.min_valence_change),
            valence_weight=checks.number("valence_weight", self.valence_weight, 0),
            threshold=checks.choice("threshold", self.threshold, ("fixed", "dynamic", None)),
            target=checks.choice("target", self.target, (*DIRECTIONS, None)),
        )
        for kind, source in (("head", self.head), ("lexicon", self.lexicon)):
            if source is not None:
                check_source(kind, source)
        if not (self.has_head or self.words or self.token_ids):
            raise RequestError("label", "PPLM needs something to steer toward: a label, words or token_ids")

    @property
    def top_k(self) -> int:
        return 10

    @property
    def has_head(self) -> bool:
        return self.head is not None or self.label is not None

    def plan(self, scope: Scope, traced: bool) -> "PplmPlan":
        aim = scope.assets.aim(self.head, self.label) if self.has_head else None
        target = self.target or (_sentiment_of(aim.label) if aim and self.threshold else None)
        if self.threshold and not target:
            said = f"the label {aim.label!r} does" if aim else "words do"
            raise RequestError("target", f"a threshold needs a target, positive or negative, which {said} not give")
        bag, left_out = (
            _bag(scope.vocabulary, tuple(self.words), tuple(self.token_ids))
            if self.words or self.token_ids
            else (Counter[int](), ())
        )
        return PplmPlan(
            executor=SideBySideExecutor,
            passes=2 + 2 * self.iterations * (1 + (self.horizon if aim else 0)),
            weight=max(1, self.iterations / WITH_HEAD["iterations"]),
            copy_bytes=COPY_BYTES,
            copy_ahead=SPARE_COLUMNS,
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
    control: PPLM
    bag: Mapping[int, int]  # how often each token counts
    valence: Tensor | None  # of each token, if a threshold or a trace needs it

    def on(self, backend: str) -> Plan:
        paged = replace(self, executor=PagedExecutor, copy_bytes=0, copy_ahead=0, lent_bytes=LENT_BYTES)
        return paged if backend == "triton" else self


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
    return bag, (
        warned(f"these words are not one token each, and are left out of the bag: {left_out}"),
    ) if left_out else ()
