"""A bonus for pleasant or unpleasant words, which fades as the text takes the sentiment."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from functools import partial

from torch import Tensor

from tiltlm_engine import checks
from tiltlm_engine.assets import LexiconSource, check_source
from tiltlm_engine.controls.base import BiasControl, Scope, register_control
from tiltlm_engine.lexicons.valences import DIRECTIONS, NEUTRAL

FULL_FADE, FLOOR = 2.0, 0.25


@register_control("valence")
@dataclass(frozen=True)
class Valence(BiasControl):
    """The bias is V - 0.5 toward a positive target, and 0.5 - V toward a negative one."""

    target: str
    _: KW_ONLY
    lexicon: LexiconSource | None = None
    strength: float = 10.0
    once: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("target", self.target, tuple(DIRECTIONS))
        if self.lexicon is not None:
            check_source("lexicon", self.lexicon)

    def bias_key(self, scope: Scope) -> Hashable:
        return scope.assets.valences(self.lexicon), self.target

    def bias_row(self, scope: Scope) -> Tensor:
        return DIRECTIONS[self.target] * (scope.assets.valences(self.lexicon)[: scope.vocabulary.size] - NEUTRAL)

    def fading(self, scope: Scope) -> Callable[[], "Fade"]:
        return partial(Fade, self, scope.assets.valences(self.lexicon))


class Fade:
    """One sample's factor on a valence bias."""

    def __init__(self, control: Valence, valences: Tensor) -> None:
        self._direction, self._valences = DIRECTIONS[control.target], valences.numpy()
        self._gained = 0.0

    def add(self, token: int) -> None:
        self._gained += self._direction * (float(self._valences[token]) - NEUTRAL)

    @property
    def factor(self) -> float:
        return min(max(1 - self._gained / FULL_FADE, FLOOR), 1)
