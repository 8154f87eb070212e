"""What changes the logits before the fused draw: penalties, step controls, and when the text may or must end."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import RowView, StepControl, control_failure
from tiltlm_engine.models.output_head import Logits
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.sample import Row
from tiltlm_kernels.transfer import upload

Failures = dict[Job, RequestError]


def adjust_logits(logits: Logits, rows: Sequence[Row], eos: frozenset[int]) -> tuple[Tensor, Failures]:
    """The logits to draw from, and the jobs whose own control failed. A batch that asks for nothing costs nothing."""
    penalised = [(b, row) for b, row in enumerate(rows) if _has_penalty(row)]
    controlled = [(b, row) for b, row in enumerate(rows) if row.job.step_controls]
    values = logits.restored() if penalised or controlled else logits.values
    if beams := [b for b, row in penalised if row.job.is_search]:  # as in transformers, they take it on these
        at = upload(beams, values.device)
        values[at] = values[at].log_softmax(1)
    if penalised:
        _penalise(values, penalised)
    failures = _run_step_controls(values, controlled)
    early = [b for b, row in enumerate(rows) if len(row.drawn) < row.job.request.min_tokens]
    if early and eos:
        places = upload([(b, token) for b in early for token in eos], values.device)
        values[tuple(places.T)] = values.new_full((), -math.inf)
    for b, row in enumerate(rows):
        if len(row.drawn) == row.job.request.max_tokens - 1 and row.job.forced_last is not None:
            values[b].fill_(-math.inf)[row.job.forced_last].fill_(0)
    return values, failures


def _has_penalty(row: Row) -> bool:
    request = row.job.request
    return (request.repetition_penalty, request.presence_penalty, request.frequency_penalty) != (1, 0, 0)


def _penalise(values: Tensor, rows: list[tuple[int, Row]]) -> None:
    """Repetition counts prompt and output, as in transformers; presence and frequency the output, as in OpenAI."""
    places, penalties = [], []
    for b, row in rows:
        request = row.job.request
        for token in set(row.tokens) if request.repetition_penalty != 1 else row.counts:
            if token < values.shape[1]:
                count = row.counts[token]
                places.append((b, token))
                cost = request.presence_penalty * (count > 0) + request.frequency_penalty * count
                penalties.append((request.repetition_penalty, cost))
    if places:
        at = tuple(upload(places, values.device).T)
        factor, costs = upload(penalties, values.device, values.dtype).T
        seen = values[at]
        values[at] = torch.where(seen < 0, seen * factor, seen / factor) - costs


def _run_step_controls(values: Tensor, rows: list[tuple[int, Row]]) -> Failures:
    failures: Failures = {}
    for place in range(max((len(row.job.step_controls) for _, row in rows), default=0)):
        groups: list[tuple[StepControl, list[tuple[int, Row]]]] = []  # a list, since a control need not be hashable
        for b, row in rows:
            if place < len(row.job.step_controls) and row.job not in failures:
                control = row.job.step_controls[place]
                members = next((members for other, members in groups if _equal(other, control)), None)
                if members is None:
                    groups.append((control, members := []))
                members.append((b, row))
        for control, members in groups:
            failures |= _run_step_control(control, place, values, members)
    return failures


def _equal(one: StepControl, other: StepControl) -> bool:
    try:  # an inherited __eq__ would not see the class's own fields
        return one is other or ("__eq__" in vars(type(one)) and one == other)
    except (RuntimeError, ValueError):  # fields that are tensors or arrays
        return False


def _run_step_control(control: StepControl, place: int, values: Tensor, rows: list[tuple[int, Row]]) -> Failures:
    try:
        views = []
        for _, row in rows:
            if len(row.states) == place:
                row.states.append(control.start(row.job.scope))
            cut = len(row.job.prompt_ids)
            views.append(RowView(row.job.given_ids.copy(), row.tokens[cut:], row.states[place]))
        at = upload([b for b, _ in rows], values.device), slice(rows[0][1].job.scope.vocabulary.size)
        given = values[at]
        adjusted = control.adjust(given, views)
        if not isinstance(adjusted, Tensor) or adjusted.shape != given.shape:
            raise ValueError(f"adjust must return a tensor of shape {list(given.shape)}")
        values[at] = adjusted.to(given)
        return {}
    except Exception as error:
        jobs = dict.fromkeys(row.job for _, row in rows)
        if len(jobs) == 1:
            return dict.fromkeys(jobs, control_failure(control, error))
    failures: Failures = {}
    for job in jobs:  # try each request alone, to find whose fault it was
        failures |= _run_step_control(control, place, values, [(b, row) for b, row in rows if row.job is job])
    return failures
