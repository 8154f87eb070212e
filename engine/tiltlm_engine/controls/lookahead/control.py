"""Look-ahead's settings."""

from dataclasses import dataclass

from tiltlm_engine.assets.heads.head import Aim
from tiltlm_engine.assets.registry import HeadSource, check_source
from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Asked, ModelControl, Scope, register_control
from tiltlm_engine.controls.executor import Plan
from tiltlm_engine.controls.lookahead.executor import LookaheadExecutor

MAX_CANDIDATES = 64


@register_control("lookahead")
@dataclass(frozen=True, kw_only=True)
class Lookahead(ModelControl):
    """Adds strength * tokens * softness * log head(label | the text with that candidate) to each candidate's logit.

    Several in one request add up, over the candidates that the first one's settings choose.
    """

    combines = True

    head: HeadSource | None = None
    label: str | int | None = None
    strength: float = 5.0
    candidates: int = 10
    cutoff: float = 0.06  # a candidate less likely than this share of the likeliest is dropped
    softness: float = 1.8  # divides the head's logits, so that it is not satisfied too soon
    pair_penalty: float = 3.0  # for each time that a token has followed the newest one before

    def __post_init__(self) -> None:
        if self.head is not None:
            check_source("head", self.head)
        elif self.label is None:
            raise RequestError("label", "Lookahead needs a label, such as 'positive'")
        checks.settle(
            self,
            label=checks.label(self.label),
            strength=checks.number("strength", self.strength),
            candidates=checks.integer("candidates", self.candidates, 1, MAX_CANDIDATES),
            cutoff=checks.number("cutoff", self.cutoff, 0, 1),
            softness=checks.number("softness", self.softness, 0.01, 100),
            pair_penalty=checks.number("pair_penalty", self.pair_penalty, 0, 100),
        )

    @property
    def top_k(self) -> int:
        return self.candidates

    def plan(self, scope: Scope, traced: bool) -> "LookaheadPlan":
        others = scope.others if isinstance(scope, Asked) else ()
        judges = tuple((scope.assets.aim(own.head, own.label), own) for own in (self, *others))
        return LookaheadPlan(
            executor=LookaheadExecutor, passes=self.candidates, aim=judges[0][0], control=self, judges=judges
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class LookaheadPlan(Plan):
    control: Lookahead
    judges: tuple[tuple[Aim, Lookahead], ...]
