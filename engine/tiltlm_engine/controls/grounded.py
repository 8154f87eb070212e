"""The `Grounded` control: allows only likely tokens, and those that continue copying a sentence of the prompt."""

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

CONTEXT_TOKENS = 3  # copying whole n-grams stops a strong bias from rearranging an article's words into new claims
Context = tuple[int, ...]
SENTENCE_START: Context = (-1,)  # a pseudo-token before each sentence
State = tuple[Vocabulary, Context]


@register_control("grounded")
@dataclass(frozen=True)
class Grounded(StepControl):
    """Allows only the tokens that the model finds likely, and those that continue copying a sentence of the prompt."""

    share: Annotated[Number, param("Tokens with this share of the likeliest's probability stay", gt=0, le=1)] = 0.2

    def start(self, scope: Scope) -> State:
        return scope.vocabulary, SENTENCE_START  # a new sequence's n-gram context is the start of a sentence

    def advance(self, state: State, token: int) -> State:
        return state[0], _next_context(*state, token)  # the vocabulary, and the n-gram context with this token

    def adjust(self, logits: Tensor, rows: Sequence[RowView]) -> Tensor:
        allowed = logits >= logits.amax(1, keepdim=True) + math.log(self.share)  # as in min-p sampling
        for row_allowed, row in zip(allowed, rows, strict=True):
            vocabulary, context = row.state
            row_allowed[_continuations(vocabulary, tuple(row.prompt_ids)).get(context, [])] = True
        return logits.masked_fill(~allowed, -math.inf)


def _next_context(vocabulary: Vocabulary, context: Context, token: int) -> Context:
    """Returns the last few tokens of the current sentence after `token`, starting afresh if that ends a sentence."""
    text = vocabulary.texts[token]
    if not text or (context == SENTENCE_START and text in ('"', "”")):  # a special token, or a quote after a full stop
        return context
    before = "".join(vocabulary.texts[earlier] for earlier in context if earlier not in SENTENCE_START)
    abbreviated = text == "." and re.search(r"( [A-Za-z]{1,2}|\.[A-Za-z])$", before)  # as in "U.S." and "vs."
    ends = re.search(r"[.!?][\"”)\]]*$", text) and not abbreviated
    return SENTENCE_START if ends else (*context, token)[-CONTEXT_TOKENS:]


@functools.lru_cache(64)
def _continuations(vocabulary: Vocabulary, prompt_ids: tuple[int, ...]) -> dict[Context, list[int]]:
    """Returns, for each n-gram context in the prompt, the tokens that follow it there."""
    continuations: dict[Context, list[int]] = {}
    context = SENTENCE_START
    for token in (token for token in prompt_ids if token < vocabulary.size):
        text = vocabulary.texts[token]
        may_open_sentence = text[:1].isspace() and not text.strip()[:1].islower()
        if text and (context != SENTENCE_START or may_open_sentence):  # else the full stop was an abbreviation's
            continuations.setdefault(context, []).append(token)
        context = _next_context(vocabulary, context, token)
    return continuations
