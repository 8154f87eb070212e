"""An internal control that makes a request report a head's score of its prompt.

The text thereby runs as any prefill does: unsteered, in chunks, beside other sequences, and from the prefix cache.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.heads import HeadTarget
from tiltlm_engine.controls.base import ModelControl, PlanScope
from tiltlm_engine.controls.executor import ControlBatch, ControlExecutor, ControlPlan
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_kernels.transfer import start_download, upload


@dataclass
class PendingScore:
    wait: Callable[[], list[np.ndarray]] | None = None  # for the logprobs of the step that finished the prompt
    row: int = 0

    def probability(self) -> float:
        assert self.wait
        return math.exp(self.wait()[0][self.row])


@dataclass(frozen=True)
class HeadScore(ModelControl):
    target: HeadTarget
    result: PendingScore
    adds_bos = False

    def plan(self, scope: PlanScope) -> ControlPlan:
        return ControlPlan(executor=HeadScoreExecutor, control=self, passes=1, head_target=self.target)


class HeadScoreExecutor(ControlExecutor):
    def after_forward(self, batch: ControlBatch, logits: Tensor) -> None:
        means = self.hidden_state_sums[batch.slot_indices] / upload(batch.seq_lens[:, None], self.device)
        heads, rows = self.settings_for(_heads, batch.slots), torch.arange(len(means), device=self.device)
        wait = start_download([heads.label_logprobs(means, rows, means.new_ones(len(means)))])
        for row, slot in enumerate(batch.slots.tolist()):
            result = self.plans[slot].control.result
            result.wait, result.row = wait, row


def _heads(plans: list[Any], device: torch.device) -> HeadBatch:
    return HeadBatch([plan.head_target for plan in plans], device)
