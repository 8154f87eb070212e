"""Samples the same prompts and seeds at each strength in one batch, and scores the samples by teacher forcing."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tiltlm.engine import Engine, generate_all
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.controls.builtin import PPLM, Control, RowView, StepControl
from tiltlm_engine.requests.request import Request, without_controls

PROMPT_FIELDS = "prompt", "messages", "add_bos", "chat_template_kwargs", "continue_final_message"
ProgressCounter = Callable[[str, int], Callable[..., object]]  # (stage, total) -> its progress callback


def strength_field(control: Control) -> str | None:
    """Returns the name of the field that sets the control's strength, or None if it has none."""
    name = "step_size" if isinstance(control, PPLM) else "strength"
    return name if name in {x.name for x in fields(control)} else None


def tunable_controls(controls: Sequence[Control]) -> list[Any]:
    if not (with_strength := [control for control in controls if strength_field(control)]):
        raise TiltError("tuning needs a control that has a strength, such as --niwf, --sentiment or --vector")
    return with_strength


def scaled_strengths(controls: Sequence[Control], scale: float) -> list[float]:
    # Adding 0.0 turns -0.0, from a negative strength at scale 0, into 0.0.
    return [scale * getattr(control, name) + 0.0 for control in controls if (name := strength_field(control))]


def scale_controls(request: Request, scale: float) -> Request:
    """Returns the request with its controls' strengths multiplied by `scale`, or unsteered if that is 0."""
    controls = [
        replace(x, **{name: scale * getattr(x, name)}) if (name := strength_field(x)) else x for x in request.controls
    ]
    return replace(request, controls=controls) if scale else without_controls(request)


@dataclass(frozen=True)
class _TeacherForcing(StepControl):
    """Forces a row to output these tokens, and records the model's logprob of each."""

    index: int  # so that no two are equal
    tokens: tuple[int, ...]
    logprobs: dict[int, float] = field(default_factory=dict, compare=False)

    def adjust(self, logits: Tensor, rows: Sequence[RowView]) -> Tensor:
        """Teacher forcing: records the logprob of the next of `self.tokens`, and returns logits that allow only it."""
        step = len(rows[0].output_ids)
        self.logprobs[step] = float(logits[0].log_softmax(0)[self.tokens[step]])
        forced = torch.full_like(logits, -torch.inf)
        forced[:, self.tokens[step]] = 0
        return forced


class Trials:
    """`samples` are in the order of the scales. `requests` holds each sample's request, before scaling."""

    def __init__(
        self, engine: Engine, requests: Sequence[Request], scales: Sequence[float], counter: ProgressCounter
    ) -> None:
        """Generates every request at every scale of its controls' strengths. `requests[i]` gave `samples[i]`."""
        self.engine, self.counter = engine, counter
        self.requests = [request for _ in scales for request in requests for _ in range(request.n)]
        scaled = [scale_controls(request, scale) for scale in scales for request in requests]
        self.samples = generate_all(engine, scaled, counter("writing", len(scaled)))

    @cached_property
    def unsteered_logprobs(self) -> list[float]:
        """Each sample's mean token logprob under the model with no controls."""
        return self.mean_logprobs()

    def mean_logprobs(self, *controls: Control, **prompt_fields: Any) -> list[float]:
        """Returns each sample's mean token logprob under `controls`. `prompt_fields` replace its prompt."""
        forced = [_TeacherForcing(i, tuple(sample.token_ids)) for i, sample in enumerate(self.samples)]
        greedy = Request("", top_k=1, num_beams=1, min_tokens=0, repetition_penalty=1.0, ignore_eos=True)
        requests = []
        for request, control in zip(map(without_controls, self.requests), forced, strict=True):
            prompt = {name: getattr(request, name) for name in PROMPT_FIELDS} | prompt_fields
            requests.append(replace(greedy, **prompt, max_tokens=len(control.tokens), controls=[*controls, control]))
        generate_all(self.engine, requests, self.counter("scoring", len(requests)))
        return [statistics.fmean(control.logprobs.values()) for control in forced]
