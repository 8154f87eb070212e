"""Guidance's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Asked, ModelControl, register_control, warned
from tiltlm_engine.controls.executor import Plan
from tiltlm_engine.controls.guidance.executor import GuidanceExecutor

STRONGEST = 1e6


@register_control("guidance")
@dataclass(frozen=True)
class Guidance(ModelControl):
    """Adds strength * (log p - log q) to the logits, where q has `against` in place of the prompt."""

    adds_bos = False

    against: str | Sequence[Mapping[str, Any]] = ""  # text, or chat turns. Empty text is BOS alone
    strength: float = 0.5
    _: KW_ONLY
    plausibility: float = 0.1  # a token less likely than this share of the likeliest is dropped

    def __post_init__(self) -> None:
        checks.settle(
            self,
            against=(checks.turns if isinstance(self.against, list | tuple) else checks.text)("against", self.against),
            strength=checks.number("strength", self.strength, -STRONGEST, STRONGEST),
            plausibility=checks.number("plausibility", self.plausibility, 0, 1),
        )

    def plan(self, scope: Asked, traced: bool) -> "GuidancePlan":
        try:
            ids = (self.against == "" and scope.vocabulary.after_bos([])) or scope.encode(self.against)
        except RequestError as error:
            raise RequestError("against", f"against cannot stand as a prompt: {error.message}", error.code) from None
        is_prompt = ids == scope.prompt_ids
        return GuidancePlan(
            executor=GuidanceExecutor,
            passes=2,
            lent_bytes=scope.number_bytes,
            second_prompt=ids,
            warnings=(warned("Guidance has no effect: against is the prompt itself"),) if is_prompt else (),
            reach=max(len(ids) - len(scope.prompt_ids), 0),
            reach_field="against",
            control=self,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class GuidancePlan(Plan):
    control: Guidance
