"""What the core asks of a way to run a model."""

from typing import Protocol

from torch import Tensor

from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.controls.executor import ModelAccess
from tiltlm_engine.requests.batch import Batch
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.runners.replayed import ReplayedSteps
from tiltlm_engine.scheduler.base import Context, Schedule, Scheduler


class Runner(Protocol):
    @property
    def model(self) -> ModelAccess | None:
        """What model controls and heads need, if it has that."""

    @property
    def replayed(self) -> ReplayedSteps | None:
        """If it can run a whole step as one graph. It then needs no token on the host to run the next step."""

    def identity(self, name: str) -> ModelIdentity | None:
        """None if the model has no blocks that a vector could steer."""

    def restart(self, context: Context) -> Scheduler:
        """Forget every row and all that is cached. Gives an empty scheduler for its kind of cache."""

    def run(self, schedule: Schedule, slots: Slots, newest: Tensor) -> Batch | None:
        """The logits of the rows that are due a token, if any is. `newest` has each slot's last token."""

    def release(self, sample: Sample) -> None: ...
