"""Runs a steered sequence's tokens again with no vector, in an auxiliary context, for `lift` to compare with."""

from torch import Tensor

from tiltlm_engine.controls.executor import ControlBatch, ControlExecutor, ControlPlan


class BaselineExecutor(ControlExecutor):
    def after_forward(self, batch: ControlBatch, logits: Tensor) -> None:
        assert batch.aux_hidden_states is not None
        batch.unsteered_logits = self.model.lm_head(batch.aux_hidden_states).values


def baseline_plan(prompt_ids: list[int]) -> ControlPlan:
    return ControlPlan(executor=BaselineExecutor, passes=2, aux_prompt_ids=prompt_ids)
