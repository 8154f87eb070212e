"""PPLM's draw: a candidate from the clean logits, one from their fusion with the steered, and the threshold."""

import dataclasses
import math

import torch
from torch import Tensor

from tiltlm_engine.assets.lexicons.valences import DIRECTIONS, NEUTRAL
from tiltlm_engine.base.drawn import Choice, Drawn
from tiltlm_engine.controls.draw import Draw, Outcome, tempered
from tiltlm_engine.controls.executor import RowSpec
from tiltlm_engine.controls.pplm.losses import row_valences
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


def draw_pair(draw: Draw, settings: PairSettings) -> Outcome:
    """Its notes are the two candidates."""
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


def annotated(spec: RowSpec, drawn: Drawn, unsteered: int, steered: int) -> Drawn:
    choice = None
    if spec.plan.traces:
        valences = (round(valence, 6) for valence in spec.plan.valence[[unsteered, steered]].tolist())
        choice = Choice("unsteered" if drawn.token == unsteered else "steered", unsteered, steered, *valences)
    overruled = drawn.token != steered  # a threshold kept the unsteered candidate
    return dataclasses.replace(drawn, choice=choice, lift=0.0 if overruled else drawn.lift)
