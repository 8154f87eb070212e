"""Runs step controls, which are their authors' code with a state for each row."""

import functools
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tiltlm_engine.controls.base import RowView, StepControl, control_failure
from tiltlm_engine.requests.batch import Failures
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.text.vocabulary import Vocabulary
from tiltlm_kernels.transfer import upload

SMALL_STATE = 32  # items
_UNSTARTED = object()


@dataclass
class _Row:
    prepared: PreparedRequest
    output: list[int]
    states: list[Any]  # one for each control
    seconds: dict[str, float]

    def state(self, place: int) -> Any:
        if self.states[place] is _UNSTARTED:
            control, started = self.prepared.step_controls[place], time.perf_counter()
            self.states[place] = functools.reduce(control.advance, self.output, control.start(self.prepared.scope))
            self.seconds["start"] += time.perf_counter() - started
        return self.states[place]


class _LazyView(RowView):
    """A control gets lists of its own, but pays for them only if it reads them."""

    @classmethod
    def of(cls, row: _Row, place: int) -> RowView:
        view = cls.__new__(cls)  # the constructor stays RowView's, which `dataclasses.replace` calls
        vars(view).update(state=row.state(place), _row=row, _length=len(row.output))
        return view

    def __getattr__(self, name: str) -> list[int]:
        if name not in ("prompt_ids", "output_ids"):
            raise AttributeError(name)
        row, length = vars(self)["_row"], vars(self)["_length"]
        return vars(self).setdefault(
            name, row.output[:length] if name == "output_ids" else row.prepared.given_ids.copy()
        )


class StepControls:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._rows: dict[int, _Row] = {}
        self.seconds: dict[str, float] = defaultdict(float)  # that `start` and `advance` have taken

    def join(self, joined: np.ndarray) -> None:
        for slot in joined[self._slots.controlled[joined] > 0].tolist():
            prepared = self._slots.samples[slot].prepared
            self._rows[slot] = _Row(
                prepared, self._slots.output(slot), [_UNSTARTED] * len(prepared.step_controls), self.seconds
            )

    def release(self, slots: list[int]) -> None:
        for slot in slots if self._rows else ():
            self._rows.pop(slot, None)

    def fork(self, parent: int, child: int) -> None:
        if row := self._rows.get(parent):
            self._rows[child] = _Row(row.prepared, row.output.copy(), list(map(_forked, row.states)), self.seconds)

    def apply_(self, logits: Tensor, owners: np.ndarray, failures: Failures) -> None:
        """`owners` has the slot of each row of the float32 logits."""
        rows = [(b, self._rows[owners[b]]) for b in np.flatnonzero(self._slots.controlled[owners]).tolist()]
        for place in range(max(len(row.states) for _, row in rows)):
            groups: list[tuple[StepControl, list[tuple[int, _Row]]]] = []  # a list, as a control need not be hashable
            for b, row in rows:
                if place < len(row.states) and row.prepared not in failures:
                    control = row.prepared.step_controls[place]
                    alike = next((alike for other, alike in groups if _equal(other, control)), None)
                    if alike is None:
                        groups.append((control, alike := []))
                    alike.append((b, row))
            for control, alike in groups:
                failures |= _run(control, place, logits, alike)

    def advance(self, slots: np.ndarray, tokens: np.ndarray, failures: Failures) -> None:
        if not self._rows:
            return
        started = time.perf_counter()
        for b in np.flatnonzero(self._slots.controlled[slots] * (tokens >= 0)):
            row, token = self._rows[slots[b]], int(tokens[b])
            for place, control in enumerate(() if row.prepared in failures else row.prepared.step_controls):
                try:
                    row.states[place] = control.advance(row.state(place), token)
                except BaseException as error:
                    failures.setdefault(row.prepared, control_failure(type(control), error))
            row.output.append(token)
        self.seconds["advance"] += time.perf_counter() - started


def _forked(state: Any) -> Any:
    """A state that is more than a little plain data may not bear copying, so the child builds its own anew."""
    if type(state) in (list, set, dict) and _are_immutable(state.items() if type(state) is dict else state):
        return state.copy()
    return state if _is_immutable(state) else _UNSTARTED


def _is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return _are_immutable(value)
    return value is None or type(value) in (bool, int, float, str, bytes, Vocabulary)


def _are_immutable(values: Collection[Any]) -> bool:
    return len(values) <= SMALL_STATE and all(map(_is_immutable, values))


def _equal(one: StepControl, other: StepControl) -> bool:
    try:  # an inherited __eq__ would not see the class's own fields
        return one is other or ("__eq__" in vars(type(one)) and bool(one == other))
    except BaseException as error:  # as from fields that are tensors. Each then runs alone
        control_failure(type(one), error)
        return False


def _run(control: StepControl, place: int, logits: Tensor, rows: list[tuple[int, _Row]]) -> Failures:
    try:
        at = upload([b for b, _ in rows], logits.device), slice(rows[0][1].prepared.scope.vocabulary.size)
        given = logits[at]
        adjusted = control.adjust(given, [_LazyView.of(row, place) for _, row in rows])
        if not isinstance(adjusted, Tensor) or adjusted.shape != given.shape:
            raise ValueError(f"adjust must return a tensor of shape {list(given.shape)}")
        logits[at] = adjusted.to(given)
        return {}
    except BaseException as error:
        requests, failure = dict.fromkeys(row.prepared for _, row in rows), control_failure(type(control), error)
        if len(requests) == 1:
            return dict.fromkeys(requests, failure)
    failures: Failures = {}
    for prepared in requests:  # try each alone, to find whose fault it was
        failures |= _run(control, place, logits, [(b, row) for b, row in rows if row.prepared is prepared])
    return failures
