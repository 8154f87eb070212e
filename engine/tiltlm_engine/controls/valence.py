"""A bonus for pleasant or unpleasant words, which fades as the text takes the sentiment."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor

from tiltlm_engine.assets.lexicons.valences import DIRECTIONS, NEUTRAL
from tiltlm_engine.assets.registry import LexiconSource, check_source
from tiltlm_engine.base import checks
from tiltlm_engine.controls.base import BiasControl, Scope, register_control

FULL_LEAN = 0.3  # a word this far from neutral gets the whole bias
OPPOSED = 4.0  # avoiding a word costs the text less fluency than bringing one in
FULL_FADE, FLOOR = 3.0, 0.4
NEGATIONS = frozenset(("not", "never", "no", "'t", "n't", "without", "cannot", "nor", "hardly"))
NEGATION_VALENCE = 0.35  # VADER lists few of them, since its own program treats them by rule
CONTRASTS, CONTRAST_BIAS = ("but", "however", "though", "although", "yet", "despite"), -0.25
NEGATED_TOKENS, NEGATED_FACTOR = 3, -0.5


@register_control("valence")
@dataclass(frozen=True)
class Valence(BiasControl):
    """The bias grows with the square of a word's distance from neutral, so that mild words hardly move."""

    target: str
    _: KW_ONLY
    lexicon: LexiconSource | None = None
    negation: bool = True
    strength: float = 11.5
    once: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("target", self.target, tuple(DIRECTIONS))
        checks.flag("negation", self.negation)
        if self.lexicon is not None:
            check_source("lexicon", self.lexicon)

    def bias_key(self, scope: Scope) -> Hashable:
        return scope.assets.valences(self.lexicon), self.target, self.negation

    def bias_row(self, scope: Scope) -> Tensor:
        vocabulary = scope.vocabulary
        valences = scope.assets.valences(self.lexicon)[: vocabulary.size].clone()
        if self.negation and self.lexicon is None:
            tokens = (token for word in NEGATIONS for token in vocabulary.tokens_of_word.get(word, ()))
            valences[[x for x in tokens if vocabulary.texts[x][0] == " " or "'" in vocabulary.texts[x]]] = (
                NEGATION_VALENCE
            )
        lean = (DIRECTIONS[self.target] * (valences - NEUTRAL)).clamp(-FULL_LEAN, FULL_LEAN)
        bias = lean.square() / FULL_LEAN * torch.where(lean < 0, -OPPOSED, 1)
        if self.negation:
            bias[[token for word in CONTRASTS for token in vocabulary.tokens_of_word.get(word, ())]] = CONTRAST_BIAS
        return bias

    def fading(self, scope: Scope) -> Callable[[], "Fade"]:
        return partial(Fade, self, scope.assets.valences(self.lexicon), scope.vocabulary.words)


class Fade:
    """One sample's factor on a valence bias. Just after a negation it turns round, since "not good" is bad."""

    def __init__(self, control: Valence, valences: Tensor, words: list[str]) -> None:
        self._control, self._valences, self._words = control, valences.numpy(), words
        self._gained = 0.0
        self._negated = 0  # tokens for which the last negation still holds

    def add(self, token: int) -> None:
        if token >= len(self._words):  # a host's model may draw from its padding
            return
        gain, word = DIRECTIONS[self._control.target] * (float(self._valences[token]) - NEUTRAL), self._words[token]
        self._gained += -gain if self._negated else gain
        if self._control.negation and word in NEGATIONS:
            self._negated = NEGATED_TOKENS
        elif self._negated:
            self._negated = self._negated - 1 if word.isalpha() else 0

    @property
    def factor(self) -> float:
        return min(max(1 - self._gained / FULL_FADE, FLOOR), 1) * (NEGATED_FACTOR if self._negated else 1)
