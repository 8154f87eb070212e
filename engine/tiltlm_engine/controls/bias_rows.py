"""Computes, checks and shares the vectors of bias controls, on the host."""

import dataclasses
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import BiasControl, Scope, control_failure
from tiltlm_engine.controls.valence import Fade, Valence

REMEMBERED_ROWS = 256


@dataclass(frozen=True, eq=False)
class BiasRow:
    """Held without its zeros where they are most of it, so that a long queue of distinct biases stays small."""

    tokens: Tensor | slice
    values: Tensor
    banned: Tensor  # token ids


@dataclass(frozen=True)
class BiasTerm:
    row: BiasRow
    scale: float
    once: bool
    fading: Callable[[], Fade] | None = None  # makes a sample's own factor on the scale


@dataclass
class _Slot:
    computing: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    row: BiasRow | None = None


class BiasMaker:
    """Several threads may use it. One that needs a row which another is computing waits for that row alone."""

    def __init__(self) -> None:
        self._recent: OrderedDict[Hashable, _Slot] = OrderedDict()
        self._lock = threading.Lock()

    def terms(self, controls: Sequence[BiasControl], scope: Scope) -> list[BiasTerm]:
        terms = []
        for control in controls:
            try:
                BiasControl.__post_init__(control)  # a subclass's own may not have called it
                row = self._row(control, scope if control.reads_prompt else dataclasses.replace(scope, prompt=None))
            except Exception as error:
                raise control_failure(control, error)  # noqa: B904 (it sets the cause)
            if control.strength < 0 and len(row.banned):
                raise RequestError("strength", "strength cannot be negative for a bias that bans tokens")
            if control.strength:
                fading = control.fading(scope) if isinstance(control, Valence) else None
                terms.append(BiasTerm(row, control.strength, control.once, fading))
        bans = [term.row.banned for term in terms if len(term.row.banned)]
        if bans and len(torch.cat(bans).unique()) == scope.vocabulary.size:
            raise RequestError("bias", "the bias bans every token")
        return terms

    def _row(self, control: BiasControl, scope: Scope) -> BiasRow:
        key = type(control), control.bias_key(scope)
        with self._lock:
            slot = self._recent.setdefault(key, _Slot())
            self._recent.move_to_end(key)
            if len(self._recent) > REMEMBERED_ROWS:
                self._recent.popitem(last=False)
        with slot.computing:
            slot.row = slot.row or _compact(control.bias_row(scope), scope.vocabulary.size)
            return slot.row


def _compact(vector: Tensor, size: int) -> BiasRow:
    values = torch.as_tensor(vector).detach().to("cpu", torch.float32, copy=True)
    if values.shape != (size,):
        raise ValueError(f"bias_row must give {size} values, not shape {list(values.shape)}")
    if not (values < math.inf).all():
        raise ValueError("bias_row gave NaN or +inf")
    held = values.nonzero()[:, 0]
    tokens = held if len(held) < size // 4 else slice(size)
    return BiasRow(tokens, values[tokens], (values == -math.inf).nonzero()[:, 0])
