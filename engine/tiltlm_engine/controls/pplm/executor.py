"""One token's PPLM work: move the steered caches down the gradient, run the token on them, and draw from both."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tiltlm_engine.assets.lexicons.valences import DIRECTIONS, NEUTRAL
from tiltlm_engine.base.drawn import Choice, Drawn
from tiltlm_engine.controls.executor import Draw, Executor, Outcome, Rows, RowSpec, tempered
from tiltlm_engine.controls.pplm.losses import HeadLoss, Losses, LossSettings, row_valences
from tiltlm_engine.controls.pplm.rows import PplmRows
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.decoder import TracedAttend, traced_states
from tiltlm_kernels import sample_pair
from tiltlm_kernels.transfer import upload


class PairSettings:
    def __init__(self, specs: list[RowSpec], device: torch.device) -> None:
        plans = [spec.plan for spec in specs]
        # A row with no threshold always keeps its steered candidate.
        rules = [
            (DIRECTIONS[x.target], x.control.min_valence_change) if x.control.threshold else (1, -math.inf)
            for x in plans
        ]
        self.direction, self.min_change = (upload(own, device, torch.float32) for own in zip(*rules, strict=True))
        self.gm_scale = upload([x.control.gm_scale for x in plans], device, torch.float32)
        # The unsteered candidate takes the number that a plain row would. A threshold needs an independent one too.
        self.uniforms = upload([(0, x.uniforms - 1) for x in plans], device)
        self.valences = row_valences(specs, device) if any(x.valence is not None for x in plans) else None


class PplmExecutor(Executor):
    """All but where the steered caches lie. A subclass says that, and its `after` gives the steered logits."""

    def __init__(self, model: ModelAccess) -> None:
        super().__init__(model)
        self._valence_sums = torch.zeros(len(model.pooled), dtype=torch.float64, device=self.device)  # of the output

    def join(self, slot: int, spec: RowSpec, output: Sequence[int]) -> None:
        super().join(slot, spec, output)
        self._valence_sums[slot].zero_()

    def draw(self, rows: Rows, draw: Draw) -> Outcome:
        """A candidate from the clean logits, one from their fusion with the steered, and the threshold between them."""
        settings = self.constant(PairSettings, rows.slots)
        clean, steered, valences = draw.logits, draw.second, settings.valences
        assert steered is not None
        candidates = torch.empty(len(clean), 2, dtype=torch.int64, device=clean.device)
        ids = sample_pair(
            clean.float(),  # as they are under penalties, so that one compiled form serves
            steered.float(),
            draw.uniforms.gather(1, settings.uniforms),
            gm_scale=settings.gm_scale,
            valence=torch.full((clean.shape[1],), NEUTRAL, device=clean.device) if valences is None else valences,
            direction=settings.direction,
            min_change=settings.min_change,
            bias=draw.bias,
            **draw.sampling._asdict(),
            candidates=candidates,
            backend=draw.backend,
        )

        def fused(at: Tensor) -> Tensor:
            bias, share = draw.bias.select(at), settings.gm_scale[at, None]
            moved, plain = tempered(steered[at], bias, draw.sampling.temperature[at]), tempered(clean[at], bias, None)
            return (moved * share).where(share > 0, 0) + (plain * (1 - share)).where(share < 1, 0)

        return Outcome(ids, fused, candidates)

    def commit(self, rows: Rows, tokens: Tensor) -> None:
        if (valences := self.constant(PairSettings, rows.slots).valences) is not None:
            self._valence_sums[rows.at] += valences.gather(1, tokens[:, None])[:, 0]

    def annotate(self, slot: int, drawn: Drawn, notes: list[int]) -> Drawn:
        plan, (unsteered, steered), choice = self.specs[slot].plan, notes, None
        if plan.traces:
            valences = (round(valence, 6) for valence in plan.valence[notes].tolist())
            choice = Choice("unsteered" if drawn.token == unsteered else "steered", unsteered, steered, *valences)
        overruled = drawn.token != steered  # a threshold kept the unsteered candidate
        return dataclasses.replace(drawn, choice=choice, lift=0.0 if overruled else drawn.lift)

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
