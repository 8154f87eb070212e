"""A PPLM row, as one step sees it."""

from dataclasses import dataclass

from torch import Tensor

from tiltlm_engine.controls.pplm.control import PplmPlan
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.requests.slots import Held


@dataclass(frozen=True, eq=False)
class Member:
    row: Row
    plan: PplmPlan
    held: Held
    state: Tensor  # [H], of the newest token on the clean cache

    @property
    def length(self) -> int:
        return len(self.row.tokens)

    @property
    def iterations(self) -> int:
        control = self.plan.control
        stopped = control.grad_length is not None and len(self.row.drawn) >= control.grad_length
        # A lone first token has no cache to move.
        return 0 if stopped or not control.step_size or self.length == 1 else control.iterations

    @property
    def horizon(self) -> int:
        """The soft tokens that this step runs."""
        return self.plan.control.horizon if self.plan.aim and self.iterations else 0
