"""Look-ahead's settings."""

from dataclasses import dataclass
from typing import Annotated

from tiltlm_engine.assets.heads.head import Aim
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Number, param
from tiltlm_engine.controls.base import Asked, HeadControl, register_control
from tiltlm_engine.controls.executor import Plan
from tiltlm_engine.controls.lookahead.executor import LookaheadExecutor
from tiltlm_engine.controls.lookahead.params import LookaheadParams


@register_control("lookahead")
@dataclass(frozen=True, kw_only=True)
class Lookahead(LookaheadParams, HeadControl):
    """Adds strength * tokens * softness * log head(label | the text with that candidate) to each candidate's logit.

    Several in one request add up, over the candidates that the first one's settings choose.
    """

    combines = True

    strength: Annotated[Number, param("Lower it if the text is all praise. A negative one steers away")] = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head is None and self.label is None:
            raise RequestError("label", "Lookahead needs a label, such as 'positive'")

    @property
    def top_k(self) -> int:
        return self.candidates

    def plan(self, scope: Asked, traced: bool) -> "LookaheadPlan":
        judges = tuple((scope.assets.aim(own.head, own.label), own) for own in (self, *scope.others))
        return LookaheadPlan(
            executor=LookaheadExecutor, passes=self.candidates, aim=judges[0][0], control=self, judges=judges
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class LookaheadPlan(Plan):
    judges: tuple[tuple[Aim, Lookahead], ...]
