"""The same prompts and seeds at each strength, in one batch."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tiltlm.engine import Engine, all_samples
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.controls.builtin import PPLM, Control, RowView, StepControl
from tiltlm_engine.requests.request import Request, unsteered

PROMPT_FIELDS = "prompt", "messages", "add_bos", "chat_template_kwargs", "continue_final_message"
Counter = Callable[[str, int], Callable[..., object]]  # for a stage and its size: what to call as parts are done


def knob(control: Control) -> str | None:
    """The field that is its strength."""
    name = "step_size" if isinstance(control, PPLM) else "strength"
    return name if name in {own.name for own in fields(control)} else None


def tunable(controls: Sequence[Control]) -> list[Any]:
    if not (found := [control for control in controls if knob(control)]):
        raise TiltError("tuning needs a control that has a strength, such as --niwf, --sentiment or --vector")
    return found


def strengths(controls: Sequence[Control], scale: float) -> list[float]:
    return [scale * getattr(control, name) + 0.0 for control in controls if (name := knob(control))]


def scaled(request: Request, scale: float) -> Request:
    controls = [
        replace(own, **{name: scale * getattr(own, name)}) if (name := knob(own)) else own for own in request.controls
    ]
    return replace(request, controls=controls) if scale else unsteered(request)


@dataclass(frozen=True)
class _Forced(StepControl):
    """Makes a row write these tokens, and notes what the model thought of each."""

    place: int  # so that no two are equal
    tokens: tuple[int, ...]
    logprobs: dict[int, float] = field(default_factory=dict, compare=False)

    def adjust(self, logits: Tensor, rows: Sequence[RowView]) -> Tensor:
        step = len(rows[0].output_ids)
        self.logprobs[step] = float(logits[0].log_softmax(0)[self.tokens[step]])
        forced = torch.full_like(logits, -torch.inf)
        forced[:, self.tokens[step]] = 0
        return forced


class Trials:
    """`samples` are in the order of the scales. `requests` has each one's, as it was given."""

    def __init__(self, engine: Engine, requests: Sequence[Request], scales: Sequence[float], counter: Counter) -> None:
        self.engine, self.counter = engine, counter
        self.requests = [request for _ in scales for request in requests for _ in range(request.n)]
        asked = [scaled(request, scale) for scale in scales for request in requests]
        self.samples = all_samples(engine, asked, counter("writing", len(asked)))

    @cached_property
    def unsteered_logprobs(self) -> list[float]:
        return self.mean_logprobs()

    def mean_logprobs(self, *controls: Control, **changes: Any) -> list[float]:
        """Of each sample's tokens, by the engine's own model under `controls`. `changes` give another prompt."""
        forced = [_Forced(place, tuple(sample.token_ids)) for place, sample in enumerate(self.samples)]
        greedy = Request("", top_k=1, num_beams=1, min_tokens=0, repetition_penalty=1.0, ignore_eos=True)
        requests = []
        for request, control in zip(map(unsteered, self.requests), forced, strict=True):
            prompt = {name: getattr(request, name) for name in PROMPT_FIELDS} | changes
            requests.append(replace(greedy, **prompt, max_tokens=len(control.tokens), controls=[*controls, control]))
        all_samples(self.engine, requests, self.counter("scoring", len(requests)))
        return [statistics.fmean(control.logprobs.values()) for control in forced]
