"""Runs step controls, which are users' logits processors with a state for each sequence."""

import functools
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from tiltlm_engine.controls.base import RowView, StepControl, control_failure
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.step_outputs import Failures
from tiltlm_engine.text.vocabulary import Vocabulary
from tiltlm_kernels.transfer import upload

MAX_CHECKED_ITEMS = 32  # in a state that a fork copies
_UNSTARTED = object()


@dataclass
class _SequenceState:
    request: PreparedRequest
    output_ids: list[int]
    states: list[Any]  # one for each of the request's step controls
    seconds: dict[str, float]

    def state(self, index: int) -> Any:
        """The state of the control at this index. On first use, it is started and advanced over the output so far."""
        if self.states[index] is _UNSTARTED:
            control, started = self.request.step_controls[index], time.perf_counter()
            self.states[index] = functools.reduce(control.advance, self.output_ids, control.start(self.request.scope))
            self.seconds["start"] += time.perf_counter() - started
        return self.states[index]


class _LazyRowView(RowView):
    @classmethod
    def of(cls, sequence: _SequenceState, index: int) -> RowView:
        """Makes the view of a sequence that its control at `index` gets, which copies token ids only when read."""
        view = cls.__new__(cls)  # the constructor stays RowView's, which `dataclasses.replace` calls
        vars(view).update(state=sequence.state(index), _sequence=sequence, _length=len(sequence.output_ids))
        return view

    def __getattr__(self, name: str) -> list[int]:
        if name not in ("prompt_ids", "output_ids"):
            raise AttributeError(name)
        sequence, length = vars(self)["_sequence"], vars(self)["_length"]
        token_ids = sequence.output_ids[:length] if name == "output_ids" else sequence.request.input_ids.copy()
        return vars(self).setdefault(name, token_ids)


class StepControls:
    def __init__(self, batch: InputBatch) -> None:
        self._batch, self.states = batch, dict[int, _SequenceState]()  # by slot
        self.seconds: dict[str, float] = defaultdict(float)  # spent in the controls' `start` and `advance`

    def add(self, slots: np.ndarray) -> None:
        for slot in slots[self._batch.has_step_controls[slots] > 0].tolist():
            request, output_ids = self._batch.sequences[slot].request, self._batch.phase_ids(slot)
            unstarted = [_UNSTARTED] * len(request.step_controls)
            self.states[slot] = _SequenceState(request, output_ids, unstarted, self.seconds)

    def fork(self, parents: list[int], children: list[int]) -> None:
        for parent, child in zip(parents, children, strict=True):
            if old := self.states.get(parent):
                self.states[child] = replace(old, output_ids=[*old.output_ids], states=[*map(_fork_state, old.states)])

    def remove(self, slots: list[int]) -> None:
        for slot in self.states.keys() & slots:
            del self.states[slot]

    def apply_(self, logits: Tensor, slots: np.ndarray, failures: Failures) -> None:
        """Applies each row's controls in order. Rows with equal controls share one call of `adjust`."""
        rows = [(row, self.states[slots[row]]) for row in np.flatnonzero(self._batch.has_step_controls[slots]).tolist()]
        for index in range(max(len(sequence.states) for _, sequence in rows)):
            groups: list[tuple[StepControl, list[tuple[int, _SequenceState]]]] = []  # a control need not be hashable
            for row, sequence in rows:
                if index < len(sequence.states) and sequence.request not in failures:
                    control = sequence.request.step_controls[index]
                    if (members := next((x for other, x in groups if _are_equal(other, control)), None)) is None:
                        groups.append((control, members := []))
                    members.append((row, sequence))
            for control, members in groups:
                failures |= _adjust_(control, index, logits, members)

    def advance(self, slots: np.ndarray, token_ids: np.ndarray, failures: Failures) -> None:
        """Passes each slot's new token to its controls."""
        started = time.perf_counter()
        for row in np.flatnonzero(self._batch.has_step_controls[slots] * (token_ids >= 0)):
            sequence, token_id = self.states[slots[row]], int(token_ids[row])
            for index, control in enumerate(() if sequence.request in failures else sequence.request.step_controls):
                try:
                    sequence.states[index] = control.advance(sequence.state(index), token_id)
                except BaseException as error:
                    failures.setdefault(sequence.request, control_failure(type(control), error))
            sequence.output_ids.append(token_id)
        self.seconds["advance"] += time.perf_counter() - started


def _fork_state(state: Any) -> Any:
    """A copy of a small, plain state. Any other may not be safe to copy, so the child rebuilds it from its tokens."""
    if type(state) in (list, set, dict) and _are_immutable(state.items() if type(state) is dict else state):
        return state.copy()
    return state if _is_immutable(state) else _UNSTARTED


def _is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return _are_immutable(value)
    return value is None or type(value) in (bool, int, float, str, bytes, Vocabulary)


def _are_immutable(values: Collection[Any]) -> bool:  # a long collection is too slow to check, so it counts as mutable
    return len(values) <= MAX_CHECKED_ITEMS and all(map(_is_immutable, values))


def _are_equal(first: StepControl, second: StepControl) -> bool:
    try:  # an inherited __eq__ would not compare the subclass's fields
        return first is second or ("__eq__" in vars(type(first)) and bool(first == second))
    except BaseException as error:  # for example from fields that are tensors
        control_failure(type(first), error)  # which re-raises Ctrl-C
        return False


def _adjust_(control: StepControl, index: int, logits: Tensor, members: list[tuple[int, _SequenceState]]) -> Failures:
    """Runs one control on these rows of the logits. If it raises, each request is retried alone to find the culprit."""
    try:
        where = upload([row for row, _ in members], logits.device), slice(members[0][1].request.scope.vocabulary.size)
        given = logits[where]
        adjusted = control.adjust(given, [_LazyRowView.of(sequence, index) for _, sequence in members])
        if not isinstance(adjusted, Tensor) or adjusted.shape != given.shape:
            raise ValueError(f"adjust must return a tensor of shape {list(given.shape)}")
        logits[where] = adjusted.to(given)
        return {}
    except BaseException as error:
        requests, failure = dict.fromkeys(x.request for _, x in members), control_failure(type(control), error)
        if len(requests) == 1:
            return dict.fromkeys(requests, failure)
    failures: Failures = {}
    for request in requests:
        failures |= _adjust_(control, index, logits, [(row, x) for row, x in members if x.request is request])
    return failures
