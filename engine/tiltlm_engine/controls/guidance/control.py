"""Guidance's settings."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from pydantic import Discriminator, Field, Tag

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Items, Number, Text, Turn, param
from tiltlm_engine.controls.base import Asked, ModelControl, register_control, warned
from tiltlm_engine.controls.executor import Plan
from tiltlm_engine.controls.guidance.executor import GuidanceExecutor

STRONGEST = 1e6
TextOrTurns = Annotated[  # discriminated, so that a bad turn is not told to be text
    Annotated[Text, Tag("text")] | Annotated[Items[Turn], Field(min_length=1), Tag("turns")],
    Discriminator(lambda value: "turns" if isinstance(value, list | tuple) else "text"),
]


@register_control("guidance")
@dataclass(frozen=True)
class Guidance(ModelControl):
    """Adds strength * (log p - log q) to the logits, where q has `against` in place of the prompt."""

    adds_bos = False

    against: Annotated[TextOrTurns, param("The second prompt, as text or chat turns. Empty text is BOS alone")] = ""
    strength: Annotated[Number, param("A negative one steers toward `against`", ge=-STRONGEST, le=STRONGEST)] = 0.5
    _: KW_ONLY
    plausibility: Annotated[Number, param("Drops tokens below this share of the likeliest", ge=0, le=1)] = 0.1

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
