"""The `Valence` control: a bonus for pleasant or unpleasant words, which decays as the text takes on the sentiment."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.lexicon import DIRECTIONS, NEUTRAL
from tiltlm_engine.assets.registry import LexiconSource
from tiltlm_engine.base.fields import Flag, param
from tiltlm_engine.controls.base import BiasControl, DecayRule, Scope, register_control
from tiltlm_kernels.bias_state import ENDS_NEGATION, KEEPS_NEGATION, STARTS_NEGATION

MAX_OFFSET = 0.3  # a word this far from neutral gets the whole bias
OPPOSITE_WEIGHT = 4.0  # avoiding a word costs the text less fluency than bringing one in
NEGATIONS = frozenset(("not", "never", "no", "'t", "n't", "without", "cannot", "nor", "hardly"))
NEGATION_VALENCE = 0.35  # VADER lists few of them, since its own program treats them by rule
CONTRASTS, CONTRAST_BIAS = ("but", "however", "though", "although", "yet", "despite"), -0.25


@register_control("valence")
@dataclass(frozen=True)
class Valence(BiasControl):
    """The bias grows with the square of a word's distance from neutral, so that mild words hardly move."""

    target: Annotated[Literal["positive", "negative"], param("The sentiment to steer toward")]
    _: KW_ONLY
    lexicon: Annotated[LexiconSource | None, param("A path, a name or a `Lexicon`. Left out: the embedded one")] = None
    negation: Annotated[Flag, param("Apply the rules for English negations and contrasts")] = True
    strength: float = 11.5
    once: bool = True
    _skips_reply_start = True

    def bias_key(self, scope: Scope) -> Hashable:  # controls with equal keys share one cached bias vector
        return scope.assets.valences(self.lexicon), self.target, self.negation

    def bias_row(self, scope: Scope) -> Tensor:
        vocabulary = scope.vocabulary
        valences = scope.assets.valences(self.lexicon)[: vocabulary.size].clone()
        if self.negation and self.lexicon is None:
            tokens = (token for word in NEGATIONS for token in vocabulary.tokens_of_word.get(word, ()))
            negations = [x for x in tokens if vocabulary.texts[x][0] == " " or "'" in vocabulary.texts[x]]
            valences[negations] = NEGATION_VALENCE
        offset = (DIRECTIONS[self.target] * (valences - NEUTRAL)).clamp(-MAX_OFFSET, MAX_OFFSET)  # > 0 on target
        bias = offset.square() / MAX_OFFSET * torch.where(offset < 0, -OPPOSITE_WEIGHT, 1)  # opposite words weigh more
        if self.negation:  # discourages "but" and "however", which would turn the sentiment around
            bias[[token for word in CONTRASTS for token in vocabulary.tokens_of_word.get(word, ())]] = CONTRAST_BIAS
        return bias

    def _warnings(self, scope: Scope, has_effect: bool) -> list[str]:
        any_rated = (scope.assets.valences(self.lexicon) != NEUTRAL).any()
        return [] if any_rated else ["Valence has little effect: every word of its lexicon that is a token is neutral"]

    def _decay_rule(self, scope: Scope) -> DecayRule:
        """Words of the target sentiment decay the bias. A negation flips its sign for a while, as "not good" is bad."""
        words = scope.vocabulary.words
        gains = DIRECTIONS[self.target] * (scope.assets.valences(self.lexicon)[: len(words)] - NEUTRAL)
        negations = NEGATIONS if self.negation else ()
        kinds = [
            STARTS_NEGATION if word in negations else KEEPS_NEGATION if word.isalpha() else ENDS_NEGATION
            for word in words
        ]
        return DecayRule(gains.numpy(), np.array(kinds, np.float32))
