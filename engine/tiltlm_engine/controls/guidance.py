"""Classifier-free guidance: contrasts the logits (p) with those after a negative prompt, `against` (q, or "aux")."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from pydantic import Discriminator, Field, Tag
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Items, Number, Text, Turn, param
from tiltlm_engine.controls.base import ModelControl, PlanScope, register_control, warn_once
from tiltlm_engine.controls.executor import ControlBatch, ControlExecutor, ControlPlan
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.torch_scores import biased_scores, replace_nan_
from tiltlm_kernels.transfer import upload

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

    def plan(self, scope: PlanScope) -> ControlPlan:
        try:
            token_ids = (self.against == "" and scope.vocabulary.with_bos([])) or scope.encode(self.against)
        except RequestError as error:
            raise RequestError("against", f"against cannot stand as a prompt: {error.message}", error.code) from None
        is_prompt = token_ids == scope.prompt_ids
        return ControlPlan(
            executor=GuidanceExecutor,
            control=self,
            passes=2,
            aux_prompt_ids=token_ids,
            extra_positions=max(len(token_ids) - len(scope.prompt_ids), 0),
            extra_positions_field="against",
            warnings=(warn_once("Guidance has no effect: against is the prompt itself"),) if is_prompt else (),
        )


class GuidanceExecutor(ControlExecutor):
    def after_forward(self, batch: ControlBatch, logits: Tensor) -> None:
        """Keeps log p - log q, up to a constant in each row, before the logits processors change the logits."""
        assert batch.aux_hidden_states is not None
        self._contrast = logits.float() - self.model.lm_head(batch.aux_hidden_states).values
        self._contrast[:, self.model.lm_head.vocab_size :].zero_()  # the padding's -inf less itself is NaN

    def rescore(self, batch: ControlBatch, logits: Tensor, bias: BiasRows) -> Tensor:
        """Adds strength * (log p - log q), and drops tokens that, with the bias added, are far below the best."""
        (strength, log_plausibility), logits = self.settings_for(_settings, batch.slots), logits.float()
        scores = replace_nan_(biased_scores(logits, bias, torch.empty_like(logits)))
        implausible = scores < scores.amax(1, keepdim=True) + log_plausibility
        return logits.addcmul(self._contrast, strength).masked_fill_(implausible, -math.inf)


def _settings(plans: list[ControlPlan], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each row's strength and log plausibility, as [B, 1]."""
    settings = upload([(plan.control.strength, plan.control.plausibility) for plan in plans], device, torch.float32)
    return settings[:, :1], settings[:, 1:].log()
