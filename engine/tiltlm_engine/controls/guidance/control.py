"""Guidance: keep each row's second context in lent pages, run it with the first, and contrast their logits."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Discriminator, Field, Tag
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Items, Number, Text, Turn, param
from tiltlm_engine.controls.base import Asked, ModelControl, register_control, warned
from tiltlm_engine.controls.executor import Executor, Plan, Rows, RowSpec
from tiltlm_engine.kv_cache.pages import PAGE
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.attention import Spans
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.torch_scores import biased_scores, drop_nan_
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

    def plan(self, scope: Asked, traced: bool) -> Plan:
        try:
            ids = (self.against == "" and scope.vocabulary.after_bos([])) or scope.encode(self.against)
        except RequestError as error:
            raise RequestError("against", f"against cannot stand as a prompt: {error.message}", error.code) from None
        is_prompt = ids == scope.prompt_ids
        return Plan(
            executor=GuidanceExecutor,
            passes=2,
            lent_pages=1,
            second_prompt=ids,
            warnings=(warned("Guidance has no effect: against is the prompt itself"),) if is_prompt else (),
            reach=max(len(ids) - len(scope.prompt_ids), 0),
            reach_field="against",
            control=self,
        )


class _Settings:
    """By row."""

    def __init__(self, specs: list[RowSpec], device: torch.device) -> None:
        self.longer = np.array([len(x.plan.second_prompt) - x.prompt_length for x in specs])  # than the prompt
        numbers = [(x.plan.control.strength, x.plan.control.plausibility) for x in specs]
        self.strengths, plausibilities = upload(numbers, device, torch.float32).T[:, :, None]
        self.margins = plausibilities.log()


class GuidanceExecutor(Executor):
    def __init__(self, model: ModelAccess) -> None:
        super().__init__(model)
        self._unrun: dict[int, int] = {}  # by slot: the last token of a second context that has no final state yet
        self._states = model.cache.keys.new_empty(model.pooled.shape)  # by slot: that context's final one
        self._newest = torch.zeros(
            2, len(model.pooled) + 1, dtype=torch.int64, device=self.device
        )  # by context and slot
        self._contrast = torch.empty(0)  # from `after` to `rescore`

    def join(self, slot: int, spec: RowSpec, output: Sequence[int]) -> None:
        super().join(slot, spec, output)
        self._unrun[slot] = (output or spec.plan.second_prompt)[-1]

    def before(self, rows: Rows) -> tuple[np.ndarray, Tensor]:
        """Both contexts take the newest token in one pass."""
        model, count, first = self.model, len(rows.slots), rows.lengths - 1
        second, second_rows = first + self.constant(_Settings, rows.slots).longer, model.second_rows(rows.slots)
        model.cache.clear(rows.lent[np.arange(count), second // PAGE][second % PAGE == 0].tolist())
        if model.table:
            model.table.set(second_rows, rows.lent[:, : second.max() // PAGE + 1])
        ones = np.ones(count, np.int64)
        spans = Spans(rows.pages, first, ones).followed_by(Spans(rows.lent, second, ones))
        self._newest[:, rows.at] = rows.tokens
        states = model.decode(
            "guidance's pass", self._newest.view(-1), np.concatenate([rows.slots, second_rows]), spans
        )
        self._states[rows.at] = states[count:]
        return np.arange(count), states[:count]

    def after(self, rows: Rows, states: Tensor, logits: Tensor) -> None:
        if fresh := [place for place, slot in enumerate(rows.slots.tolist()) if slot in self._unrun]:
            tokens = upload([self._unrun.pop(slot) for slot in rows.slots[fresh].tolist()], self.device)
            lasts = rows.lengths - 1 + self.constant(_Settings, rows.slots).longer
            spans = Spans(rows.lent, lasts, np.ones_like(lasts))[np.array(fresh)]
            states = self.model.extend(tokens, self.model.second_rows(rows.slots[fresh]), spans)
            self._states[upload(rows.slots[fresh], self.device)] = states
        # log p - log q, but for a constant in each row. The padding's -inf less itself would be NaN.
        self._contrast = logits.float() - self.model.head(self._states[rows.at]).values
        self._contrast[:, self.model.head.vocab :].zero_()

    def rescore(self, rows: Rows, logits: Tensor, bias: BiasRows) -> Tensor:
        """What is plausible is judged with the penalties and the bias, so that a ban cannot leave nothing."""
        settings, logits = self.constant(_Settings, rows.slots), logits.float()
        scores = drop_nan_(biased_scores(logits, bias, torch.empty_like(logits)))
        dropped = scores < scores.amax(1, keepdim=True) + settings.margins
        return logits.addcmul(self._contrast, settings.strengths).masked_fill_(dropped, -math.inf)
