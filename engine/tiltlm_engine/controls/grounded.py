"""Keeps a strong bias from rearranging an article's words into claims that it does not make."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from tiltlm_engine.base.fields import Number, param
from tiltlm_engine.controls.base import RowView, Scope, StepControl, register_control
from tiltlm_engine.text.vocabulary import Vocabulary

CONTEXT = 3  # tokens
START = -1  # stands before each sentence
Context = tuple[int, ...]
State = tuple[Vocabulary, Context]


@register_control("grounded")
@dataclass(frozen=True)
class Grounded(StepControl):
    """Leaves the tokens that the model likes by itself, and those that go on copying a sentence of the prompt."""

    share: Annotated[Number, param("Tokens with this share of the likeliest's probability stay", gt=0, le=1)] = 0.2

    def start(self, scope: Scope) -> State:
        return scope.vocabulary, (START,)

    def advance(self, state: State, token: int) -> State:
        return state[0], _after(*state, token)

    def adjust(self, logits: Tensor, rows: Sequence[RowView]) -> Tensor:
        allowed = logits >= logits.amax(1, keepdim=True) + math.log(self.share)
        for own, row in zip(allowed, rows, strict=True):
            vocabulary, context = row.state
            own[_followers(vocabulary, tuple(row.prompt_ids)).get(context, [])] = True
        return logits.masked_fill(~allowed, -math.inf)


def _after(vocabulary: Vocabulary, context: Context, token: int) -> Context:
    text = vocabulary.texts[token]
    if not text or (context == (START,) and text in ('"', "”")):  # a special token, or the quote after a full stop
        return context
    before = "".join(vocabulary.texts[earlier] for earlier in context if earlier != START)
    abbreviated = text == "." and re.search(r"( [A-Za-z]{1,2}|\.[A-Za-z])$", before)  # as in "U.S." and "vs."
    ends = re.search(r"[.!?][\"”)\]]*$", text) and not abbreviated
    return (START,) if ends else (*context, token)[-CONTEXT:]


@functools.lru_cache(64)
def _followers(vocabulary: Vocabulary, source: tuple[int, ...]) -> dict[Context, list[int]]:
    followers: dict[Context, list[int]] = {}
    context: Context = (START,)
    for token in (token for token in source if token < vocabulary.size):
        text = vocabulary.texts[token]
        opens = text[:1].isspace() and not text.strip()[:1].islower()  # as the rest of "U.S. gallons" does not
        if text and (context != (START,) or opens):
            followers.setdefault(context, []).append(token)
        context = _after(vocabulary, context, token)
    return followers
