"""The vectors of bias controls: computed, checked and shared on the host, and then held on the device."""

import copy
import dataclasses
import functools
import math
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.shared_table import SharedTable
from tiltlm_engine.controls.base import BiasControl, Scope, blaming, warned
from tiltlm_engine.controls.fading import Fading
from tiltlm_engine.text.used_words import UsedWords
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.bias import mask_words
from tiltlm_kernels.transfer import upload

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


class BiasState:
    """One sequence's bias as it stands: the terms, the words that it has used, and how far each term has faded."""

    def __init__(self, terms: list[BiasTerm], vocabulary: Vocabulary, used: Iterable[int]) -> None:
        """`used` are the tokens before the output that the once rule counts."""
        self.terms, self.is_opening = terms, True
        once = any(term.once for term in terms)
        self.used_words = UsedWords(vocabulary, logit_width(vocabulary.size), used) if once else None
        self.fades = {place: term.row.fading() for place, term in enumerate(terms) if term.row.fading}

    def add(self, token: int) -> None:
        self.is_opening = False
        if self.used_words:
            self.used_words.add(token)
        for fade in self.fades.values():
            fade.add(token)

    def copy(self) -> "BiasState":
        other = copy.copy(self)
        other.used_words = self.used_words.copy() if self.used_words else None
        other.fades = {place: copy.copy(fade) for place, fade in self.fades.items()}
        return other


class BiasTable(SharedTable):
    """The rows on the device, where the draw reads them."""

    def __init__(self, width: int, device: torch.device, rows: int = 16) -> None:
        super().__init__((rows, width), device)

    def hold_row(self, row: BiasRow) -> int:
        return self.hold(row, partial(_write, row))

    def for_batch(self, rows: Sequence[BiasState]) -> BiasRows:
        """For a host that keeps each row's state itself. It lasts until the next call."""
        self.holders.clear()
        shape = (len(rows), max(len(row.terms) for row in rows))
        places, scale, once = np.full(shape, -1, np.int32), np.zeros(shape, np.float32), np.zeros(shape, bool)
        used = np.zeros((len(rows), mask_words(self.values.shape[1])), np.int32)
        for b, row in enumerate(rows):
            for at, term in enumerate(row.terms):
                places[b, at], scale[b, at], once[b, at] = self.hold_row(term.row), term.scale, term.once
                scale[b, at] *= not (term.waits and row.is_opening)
            for at, fade in row.fades.items():
                scale[b, at] *= fade.factor
            if row.used_words:
                used[b] = row.used_words.mask
        return BiasRows(self.values, *(upload(part, self.values.device) for part in (places, scale, once, used)))


def _write(row: BiasRow, entry: Tensor) -> None:
    tokens = row.tokens if isinstance(row.tokens, slice) else upload(row.tokens, entry.device)
    entry[tokens] = upload(row.values, entry.device)
