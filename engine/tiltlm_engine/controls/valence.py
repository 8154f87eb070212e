"""A bonus for pleasant or unpleasant words, which fades as the text takes the sentiment."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.lexicons.valences import DIRECTIONS, NEUTRAL
from tiltlm_engine.assets.registry import LexiconSource
from tiltlm_engine.base.fields import Flag, param
from tiltlm_engine.controls.base import BiasControl, DecayRule, Scope, register_control
from tiltlm_kernels.bias_state import ENDS_A_TURN, KEEPS_A_TURN, TURNS

FULL_LEAN = 0.3  # a word this far from neutral gets the whole bias
OPPOSED = 4.0  # avoiding a word costs the text less fluency than bringing one in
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
    _favours_words = True

    def bias_key(self, scope: Scope) -> Hashable:
        return scope.assets.valences(self.lexicon), self.target, self.negation

    def bias_row(self, scope: Scope) -> Tensor:
        vocabulary = scope.vocabulary
        valences = scope.assets.valences(self.lexicon)[: vocabulary.size].clone()
        if self.negation and self.lexicon is None:
            tokens = (token for word in NEGATIONS for token in vocabulary.tokens_of_word.get(word, ()))
            negations = [x for x in tokens if vocabulary.texts[x][0] == " " or "'" in vocabulary.texts[x]]
            valences[negations] = NEGATION_VALENCE
        lean = (DIRECTIONS[self.target] * (valences - NEUTRAL)).clamp(-FULL_LEAN, FULL_LEAN)
        bias = lean.square() / FULL_LEAN * torch.where(lean < 0, -OPPOSED, 1)
        if self.negation:
            bias[[token for word in CONTRASTS for token in vocabulary.tokens_of_word.get(word, ())]] = CONTRAST_BIAS
        return bias

    def _cautions(self, scope: Scope, moves: bool) -> list[str]:
        leans = (scope.assets.valences(self.lexicon) != NEUTRAL).any()
        return [] if leans else ["Valence has little effect: every word of its lexicon that is a token is neutral"]

    def _decay(self, scope: Scope) -> DecayRule:
        """Just after a negation the bias turns round, since "not good" is bad."""
        words = scope.vocabulary.words
        gains = DIRECTIONS[self.target] * (scope.assets.valences(self.lexicon)[: len(words)] - NEUTRAL)
        turning = NEGATIONS if self.negation else ()
        kinds = [TURNS if word in turning else KEEPS_A_TURN if word.isalpha() else ENDS_A_TURN for word in words]
        return DecayRule(gains.numpy(), np.array(kinds, np.float32))
