"""The rows of a step that draw in one way, and what they ask for. It is worked out anew only when the rows change."""

import numpy as np
from torch import Tensor

from tiltlm_engine.requests.slots import SEARCHES, Slots
from tiltlm_kernels.sampling.settings import Sampling
from tiltlm_kernels.transfer import upload


class Needs:
    """What some rows ask of the sampler, besides the draw itself."""

    def __init__(self, rows: np.ndarray, slots: Slots) -> None:
        self.penalised, self.controlled = bool(slots.penalised[rows].any()), slots.controlled[rows].any()
        self.masked = slots.masked[rows].any()
        self.bias_terms = int(slots.bias_terms[rows].max())
        lengths = slots.length[rows]
        self.has_end_rules = ((lengths < slots.min_length[rows]) | (slots.forced_last[rows] >= 0)).any()
        self.has_given_tokens = (lengths < slots.known[rows]).any()  # rows that replay
        self.has_unique_tokens = ((lengths <= slots.unique_at[rows]) & (slots.unique_at[rows] > 0)).any()


class Group(Needs):
    def __init__(
        self, number: int, stretch: slice, rows: np.ndarray, at: Tensor, slots: Slots, settings: Sampling
    ) -> None:
        super().__init__(rows, slots)
        self.number, self.stretch, self.slots, self.at = number, stretch, rows, at
        self.sampling = Sampling(*(setting.index_select(0, at) for setting in settings))
        self.opens_replies = slots.waiting_terms[rows][slots.generated(rows) == 0].any()
        self._rationed = slots.rationed[rows].any()
        asking = np.flatnonzero(slots.reports[rows])
        self.asking: list[int] = rows[asking].tolist()  # the slots that want a report of each token
        self.asking_at = upload(asking, at.device) if self.asking else None
        self.requests = [slots.samples[slot].prepared.request for slot in self.asking]
        self.lifts = any(request.lift for request in self.requests)

    @property
    def urgent(self) -> bool:
        """Whether the host needs this step's tokens before the next. Rationed rows are timed by the wait for them."""
        on_the_host = self.number == SEARCHES or self.controlled or self.masked or self.has_unique_tokens
        return bool(on_the_host or self._rationed)
