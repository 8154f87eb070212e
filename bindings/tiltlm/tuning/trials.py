"""Samples the same prompts and seeds at each strength in one batch, and scores the samples by teacher forcing."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiltlm.engine import Engine, core_of, generate_all
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.controls.base import resolve_layers
from tiltlm_engine.controls.builtin import PPLM, Control, RowView, Steer, StepControl
from tiltlm_engine.requests.request import Request, without_controls

PROMPT_FIELDS = "prompt", "messages", "add_bos", "chat_template_kwargs", "continue_final_message"
ProgressCounter = Callable[[str, int], Callable[..., object]]  # (stage, total) -> its progress callback
GREEDY = Request("", top_k=1, num_beams=1, min_tokens=0, repetition_penalty=1.0, ignore_eos=True)
MAX_TRIALS = 1_000_000  # settings times prompts, all of whose results are held in memory


class Setting(NamedTuple):
    scale: float  # of the controls' strengths. 0 is unsteered
    layer: int | None = None  # the one block at which every vector acts. None leaves each its own


def grid(scales: Sequence[float], layers: Sequence[int] | None, num_prompts: int) -> list[Setting]:
    """Returns unsteered text's setting, and then each scale in order, at each block."""
    blocks: Sequence[int | None] = layers or [None]
    settings = [Setting(0.0), *(Setting(scale, layer) for scale in sorted({*scales} - {0}) for layer in blocks)]
    if len(settings) * num_prompts > MAX_TRIALS:
        size = f"{len(settings):,} settings for {num_prompts:,} prompts"
        raise TiltError(f"{size} are over the limit of {MAX_TRIALS:,} trials; give fewer --layers, --scales or prompts")
    return settings


def swept_layers(engine: Engine, controls: Sequence[Control], chosen: Sequence[int]) -> list[int]:
    """Returns the `chosen` blocks, or if there are none, all those for which every vector has a direction."""
    assets = core_of(engine).assets
    vectors = [assets.vector(control.vector) for control in controls if isinstance(control, Steer)]
    assert assets.identity  # or there would be no vector
    every = set(range(assets.identity.layers))
    usable = every.intersection(*(x.layers for x in vectors if x.layers[1:]))  # a lone direction may act anywhere
    layers = set(resolve_layers(chosen, len(every), "--layers")) or usable
    if not layers or layers - usable:
        raise TiltError(f"--layers needs blocks for which every vector has a direction, and those are {sorted(usable)}")
    return sorted(layers)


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


def apply_setting(request: Request, setting: Setting) -> Request:
    """Returns the request with its controls' strengths scaled and its vectors moved, or unsteered at the scale 0."""
    scale, layer = setting
    controls = [
        replace(x, **{name: scale * getattr(x, name)}) if (name := strength_field(x)) else x for x in request.controls
    ]
    if layer is not None:
        controls = [replace(x, layers=[layer]) if isinstance(x, Steer) else x for x in controls]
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
    """`samples` are in the order of the settings. `requests` holds each sample's request, before scaling."""

    def __init__(
        self, engine: Engine, requests: Sequence[Request], settings: Sequence[Setting], counter: ProgressCounter
    ) -> None:
        """Generates every request at every setting. `requests[i]` gave `samples[i]`."""
        self.engine, self.counter = engine, counter
        self.requests = [request for _ in settings for request in requests for _ in range(request.n)]
        scaled = [apply_setting(request, setting) for setting in settings for request in requests]
        self.samples = generate_all(engine, scaled, counter("writing", len(scaled)))

    @cached_property
    def unsteered_logprobs(self) -> list[float]:
        """Each sample's mean token logprob under the model with no controls."""
        return self.mean_logprobs()

    def mean_logprobs(self, *controls: Control, **prompt_fields: Any) -> list[float]:
        """Returns each sample's mean token logprob under `controls`. `prompt_fields` replace its prompt."""
        forced = [_TeacherForcing(i, tuple(sample.token_ids)) for i, sample in enumerate(self.samples)]
        requests = []
        for request, control in zip(map(without_controls, self.requests), forced, strict=True):
            prompt = {name: getattr(request, name) for name in PROMPT_FIELDS} | prompt_fields
            requests.append(replace(GREEDY, **prompt, max_tokens=len(control.tokens), controls=[*controls, control]))
        generate_all(self.engine, requests, self.counter("scoring", len(requests)))
        return [statistics.fmean(control.logprobs.values()) for control in forced]
