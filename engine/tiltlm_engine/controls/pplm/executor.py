"""One token's PPLM work: move the steered caches down the gradient, run the token on them, and draw from both."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.controls.draw import Draw, Outcome
from tiltlm_engine.controls.executor import Executor, Rows, RowSpec
from tiltlm_engine.controls.pplm.losses import HeadLoss, Losses, LossSettings
from tiltlm_engine.controls.pplm.pair import PairSettings, annotated, draw_pair
from tiltlm_engine.controls.pplm.rows import PplmRows
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.gradients import TracedAttend, traced_states


class PplmExecutor(Executor):
    """All but where the steered caches lie. A subclass says that, and its `after` gives the steered logits."""

    def __init__(self, model: ModelAccess) -> None:
        super().__init__(model)
        self._valence_sums = torch.zeros(len(model.pooled), dtype=torch.float64, device=self.device)  # of the output

    def join(self, slot: int, spec: RowSpec, output: Sequence[int]) -> None:
        super().join(slot, spec, output)
        self._valence_sums[slot].zero_()

    def draw(self, rows: Rows, draw: Draw) -> Outcome:
        return draw_pair(draw, self.constant(PairSettings, rows.slots))

    def commit(self, rows: Rows, tokens: Tensor) -> None:
        if (valences := self.constant(PairSettings, rows.slots).valences) is not None:
            self._valence_sums[rows.at] += valences.gather(1, tokens[:, None])[:, 0]

    def annotate(self, slot: int, drawn: Drawn, notes: list[int]) -> Drawn:
        return annotated(self.spec(slot), drawn, *notes)

    def _losses(self, own: PplmRows, settings: LossSettings, clean: Tensor, at: Tensor) -> Losses:
        return Losses(own, settings, clean, self._valence_sums[at], self.model.head.vocab)

    def _iterate(
        self,
        inputs: Tensor,
        at: Tensor,
        attention: TracedAttend,
        losses: Losses,
        head: tuple[HeadLoss, TracedAttend] | None,
    ) -> None:
        """`inputs` are the newest tokens of the slots `at`, embedded. Nothing here passes between host and device."""
        model = self.model
        states, back = traced_states(model.decoder, inputs, attention, model.vectors.steering(at))
        logits = model.head(states).values.float()
        logprobs = logits.log_softmax(1)
        shares, judged = logprobs.exp(), None
        if head:
            loss, clean = head
            judged = loss.gradient(model, at, clean, shares[: loss.rows], states[: loss.rows])
        back(model.head.back(losses.gradient(logprobs, shares, judged), logits))


def stages(rows: PplmRows) -> Iterator[tuple[int, int]]:
    """Rows leave as their iterations run out. For each stage: the fewest that a row in it has, and its own number."""
    for done, until in itertools.pairwise(sorted({0, *rows.iterations.tolist()})):
        yield until, until - done
