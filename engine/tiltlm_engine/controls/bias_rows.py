"""Computes, checks and shares the vectors of bias controls, on the host."""

import dataclasses
import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import BiasControl, Scope, blaming, warned
from tiltlm_engine.controls.fading import Fading

REMEMBERED_ROWS = 256


@dataclass(frozen=True, eq=False)
class BiasRow:
    """Held without its zeros where they are most of it, so that a long queue of distinct biases stays small."""

    tokens: Tensor | slice
    values: Tensor
    banned: Tensor  # token ids
    fading: Fading | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class BiasTerm:
    row: BiasRow
    scale: float
    once: bool
    waits: bool = False  # until a reply has its first token


@dataclass
class _Entry:
    computing: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    row: BiasRow | None = None


class BiasMaker:
    """Several threads may use it. One that needs a row which another is computing waits for that row alone."""

    def __init__(self) -> None:
        self._entry = functools.lru_cache(REMEMBERED_ROWS)(lambda key: _Entry())
        self._finding = threading.RLock()

    def terms(self, controls: Sequence[BiasControl], scope: Scope, is_reply: bool) -> list[BiasTerm]:
        terms = []
        for control in controls:
            with blaming(type(control)):
                BiasControl.__post_init__(control)  # a subclass's own may not have called it
                row = self._row(control, scope if control.reads_prompt else Scope(scope.vocabulary, scope.assets))
            if control.strength < 0 and len(row.banned):
                raise RequestError("strength", "strength cannot be negative for a bias that bans tokens")
            if control.strength:
                terms.append(BiasTerm(row, control.strength, control.once, is_reply and control._favours_words))
        bans = [term.row.banned for term in terms if len(term.row.banned)]
        if bans and len(torch.cat(bans).unique()) == scope.vocabulary.size:
            raise RequestError("bias", "the bias bans every token")
        return terms

    def _row(self, control: BiasControl, scope: Scope) -> BiasRow:
        key = type(control), control.bias_key(scope)
        with self._finding:
            entry = self._entry(key)
        with entry.computing:
            if not entry.row:
                entry.row = _computed(control, scope)
            return entry.row


def _computed(control: BiasControl, scope: Scope) -> BiasRow:
    size = scope.vocabulary.size
    values = torch.as_tensor(control.bias_row(scope)).detach().to("cpu", torch.float32, copy=True)
    if values.shape != (size,):
        raise ValueError(f"bias_row must give {size} values, not shape {list(values.shape)}")
    if not (values < math.inf).all():
        raise ValueError("bias_row gave NaN or +inf")
    held, banned = values.nonzero()[:, 0], (values == -math.inf).nonzero()[:, 0]
    tokens = held if len(held) < size // 4 else slice(size)
    moves = len(held) > 0 and (len(held) < size or bool(values.max() > values.min()))
    warnings = tuple(map(warned, control._cautions(scope, moves)))
    return BiasRow(tokens, values[tokens], banned, control._fading(scope), warnings)
