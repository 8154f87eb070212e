"""How likely the engine's own model finds a sample's tokens. It needs no second copy of the weights."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tiltlm.engine import Engine, completed
from tiltlm_engine.controls.builtin import RowView, StepControl
from tiltlm_engine.requests.request import Request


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


def mean_logprobs(
    engine: Engine, requests: Sequence[Request], outputs: Sequence[Sequence[int]], advance: Callable[[], object]
) -> list[float]:
    """Of each output's tokens, after its request's prompt and under that request's vectors."""
    forced = [_Forced(place, tuple(tokens)) for place, tokens in enumerate(outputs)]
    bare = Request("", top_k=1, num_beams=1, min_tokens=0, repetition_penalty=1.0, ignore_eos=True)
    asked = (
        replace(
            bare,
            prompt=own.prompt,
            messages=own.messages,
            add_bos=own.add_bos,
            max_tokens=len(control.tokens),
            controls=[*own.controls, control],
        )
        for own, control in zip(requests, forced, strict=True)
    )
    for _, [done] in completed(engine, asked):
        if done.error:
            raise done.error
        advance()
    return [statistics.fmean(control.logprobs.values()) for control in forced]
