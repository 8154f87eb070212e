"""The same prompts and seeds at each strength, in one batch."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tiltlm.engine import Engine, completed
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.controls.builtin import PPLM, Control
from tiltlm_engine.requests.request import Request, unsteered
from tiltlm_engine.requests.results import Completion

SCALES = 0.25, 0.5, 0.75, 1.0, 1.5, 2.0
Counter = Callable[[str, int], Callable[[], object]]  # for a stage and its size: what to call as each part is done


@dataclass(frozen=True)
class Trial:
    scale: float
    request: Request  # as it was given, at the scale 1
    sample: Completion


def knob(control: Control) -> str | None:
    """The field that is its strength."""
    name = "step_size" if isinstance(control, PPLM) else "strength"
    return name if name in {field.name for field in dataclasses.fields(control)} else None


def tunable(controls: Sequence[Control]) -> list[Any]:
    if not (found := [control for control in controls if knob(control)]):
        raise TiltError("tuning needs a control that has a strength, such as --niwf, --sentiment or --vector")
    return found


def strengths(controls: Sequence[Control], scale: float) -> list[float]:
    return [scale * getattr(control, name) + 0.0 for control in controls if (name := knob(control))]


def scaled(request: Request, scale: float) -> Request:
    controls = [
        dataclasses.replace(own, **{name: scale * getattr(own, name)}) if (name := knob(own)) else own
        for own in request.controls
    ]
    return dataclasses.replace(request, controls=controls) if scale else unsteered(request)


def run_trials(engine: Engine, requests: Sequence[Request], scales: Sequence[float], counter: Counter) -> list[Trial]:
    asked, ended = [(scale, request) for scale in scales for request in requests], {}
    advance = counter("writing", len(asked))
    for place, samples in completed(engine, (scaled(request, scale) for scale, request in asked)):
        if samples[0].error:
            raise samples[0].error
        ended[place] = [Trial(*asked[place], sample) for sample in samples]
        advance()
    return [trial for place in sorted(ended) for trial in ended[place]]
